"""Writes small datasets in the layouts that the recipes read."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.video.clips import picture, write_video

FPS = 25  # as `write_video` has it
CAMERAS = ("observation.images.top", "observation.images.wrist")
TASKS = ["pick up the cube", "open the drawer"]


def _write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def write_lerobot(root, lengths=(12, 9, 15)):
    """LeRobot's v3.0. Row i has i in its action, and its frames spell i and 100 + i.

    The last episode starts a new data file, and the cameras start new files at different episodes.
    """
    edges, count = np.cumsum([0, *lengths]), sum(lengths)
    episode = np.arange(len(lengths)).repeat(lengths)
    step = np.arange(count) - edges[episode]
    values = pa.FixedSizeListArray.from_arrays(np.arange(count, dtype=np.float32).repeat(6), 6)
    rows = {"action": values, "observation.state": values, "timestamp": (step / FPS).astype(np.float32)}
    rows |= {"frame_index": step, "episode_index": episode, "index": np.arange(count), "task_index": episode % 2}
    for file, part in enumerate((slice(0, edges[-2]), slice(edges[-2], count))):
        _write_table(root / f"data/chunk-000/file-{file:03d}.parquet", pa.table(rows)[part])
    numbers = np.arange(len(lengths))
    episodes = {"episode_index": numbers, "length": lengths, "tasks": [[TASKS[number % 2]] for number in numbers]}
    episodes |= {"dataset_from_index": edges[:-1], "dataset_to_index": edges[1:]}
    episodes |= {"data/chunk_index": 0 * numbers, "data/file_index": (numbers == numbers[-1]).astype(int)}
    for place, camera in enumerate(CAMERAS):
        (folder := root / "videos" / camera / "chunk-000").mkdir(parents=True)
        cuts, files = np.array([0, edges[place + 1], count]), (numbers > place).astype(int)
        for file in range(2):
            write_video(
                folder / f"file-{file:03d}.mp4",
                cuts[file + 1] - cuts[file],
                codec="libsvtav1",
                options={"g": "2", "crf": "30", "preset": "12"},
                draw=lambda number, first=100 * place + cuts[file]: picture(first + number),
            )
        columns = {"chunk_index": 0 * files, "file_index": files}
        columns |= {"from_timestamp": (edges[:-1] - cuts[files]) / FPS, "to_timestamp": (edges[1:] - cuts[files]) / FPS}
        episodes |= {f"videos/{camera}/{name}": column for name, column in columns.items()}
    _write_table(root / "meta/episodes/chunk-000/file-000.parquet", pa.table(episodes))
    _write_table(root / "meta/tasks.parquet", pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}))
    features = {camera: {"dtype": "video", "shape": [48, 64, 3]} for camera in CAMERAS}
    info = {
        "codebase_version": "v3.0",
        "fps": FPS,
        "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "features": features | {name: {"dtype": "float32", "shape": [6]} for name in ("action", "observation.state")},
    }
    (root / "meta/info.json").write_text(json.dumps(info))


def write_kinetics(root):
    """Kinetics' annotations, and the whole videos that they point into. As in a real download, one has gone."""
    (root / "videos").mkdir(parents=True)
    rows = [("juggling", "-aaaaaaaaaa", 0), ("abseiling", "bbbbbbbbbbb", 2), ("juggling", "ccccccccccc", 1)]
    rows.append(("abseiling", "ddddddddddd", 5))
    for _, name, _ in rows[:-1]:
        write_video(root / "videos" / f"{name}.mp4", times=range(0, 12 * FPS, 5))
    lines = [f"{label},{name},{start},{start + 10},train,0\n" for label, name, start in rows]
    (root / "train.csv").write_text("label,youtube_id,time_start,time_end,split,is_cc\n" + "".join(lines))
