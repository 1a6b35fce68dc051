"""Trains ResNet-50 on photos, and prints how long the GPU waited for feedline and for torch's DataLoader."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator

import torch
import torchvision
from torchvision.transforms import v2

import feedline as fl
from benchmarks.harness import OFFLINE, Options, Side, isolated
from benchmarks.photos import photo_folder
from feedline.topology._machine import cpu_share

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def from_feedline(folder: str, device: str, batch: int, side: int, workers: int) -> Batches:
    data = fl.read_images(folder).shuffle().map(fl.image.Decode(side, crop="random_resized", flip=True), field="image")
    with fl.Loader(data.repeat(), batch, workers=workers, output="torch", device=device) as loader:
        yield from ((rows["image"], rows["label"]) for rows in loader)


def from_torch(folder: str, device: str, batch: int, side: int, workers: int) -> Batches:
    transform = v2.Compose([v2.RandomResizedCrop(side), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    data = torchvision.datasets.ImageFolder(folder, transform)
    # One long pass, so that the ends of this small folder's epochs cost neither loader anything.
    sampler = torch.utils.data.RandomSampler(data, num_samples=2**40)
    loader = torch.utils.data.DataLoader(data, batch, sampler=sampler, num_workers=workers, pin_memory=device != "cpu")
    for images, labels in loader:
        yield images.to(device, non_blocking=True), labels.to(device, non_blocking=True)


def from_the_device(folder: str, device: str, batch: int, side: int, workers: int) -> Batches:
    images = torch.randint(256, (batch, 3, side, side), dtype=torch.uint8, device=device)
    return itertools.repeat((images, torch.zeros(batch, dtype=torch.int64, device=device)))


SOURCES = {"feedline": from_feedline, "torch DataLoader": from_torch, "one batch, kept on the device": from_the_device}


class HostEvent:
    """`torch.cuda.Event` for the CPU, whose work is done when its calls return."""

    def record(self) -> None:
        self.at = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: "HostEvent") -> float:
        return (later.at - self.at) * 1e3


def train(options: Options, source: str, steps: int, warm_up: int, **loading) -> dict[str, float]:
    """The wait is the time on the device's own stream from the end of one step to the start of the next."""
    device = torch.device(loading["device"])
    on_gpu = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    model = torchvision.models.resnet50().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    mean, std = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (MEAN, STD))
    half = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)

    def mark():
        event = torch.cuda.Event(enable_timing=True) if on_gpu else HostEvent()
        event.record()
        return event

    starts, ends = [], []
    for images, labels in itertools.islice(SOURCES[source](**loading), warm_up + steps):
        starts.append(mark())
        inputs = ((images - mean) / std).contiguous(memory_format=torch.channels_last)
        with torch.autocast(device.type, torch.bfloat16, enabled=half):
            loss = torch.nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        ends.append(mark())
    ends[-1].synchronize()
    total = ends[warm_up - 1].elapsed_time(ends[-1])
    waited = sum(end.elapsed_time(start) for end, start in zip(ends[warm_up - 1 : -1], starts[warm_up:], strict=True))
    return {"rate": steps * loading["batch"] / total * 1e3, "wait_ms": waited / steps, "wait_share": waited / total}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_wait", description=__doc__)
    parser.add_argument("--images", metavar="DIR", help="a folder of JPEG photos (default: generated ones)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the code")
    parser.add_argument("--batch", type=positive, default=128)
    parser.add_argument("--side", type=positive, default=224)
    parser.add_argument("--workers", type=positive, default=cpu_share(), help="for each loader (default: %(default)s)")
    parser.add_argument("--steps", type=positive, default=300, help="timed steps")
    parser.add_argument("--warm-up", type=positive, help="untimed steps (default: enough to use up what is prefetched)")
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; run `feedline doctor`, or try the code with --device cpu")
    from benchmarks import gpu_wait  # a side is found by its module's name, which here is `__main__`

    with tempfile.TemporaryDirectory(prefix="feedline-bench-") as scratch:
        os.environ.update(OFFLINE, FEEDLINE_CACHE=os.path.join(scratch, "cache"))
        options = Options(args.images and os.path.abspath(args.images), 0, args.rounds, scratch)
        arguments = {name: getattr(args, name) for name in ("device", "batch", "side", "workers", "steps")}
        arguments |= {"folder": photo_folder(options), "warm_up": args.warm_up or 20 + 2 * args.workers}
        runs = {source: [] for source in SOURCES}
        for _, source in itertools.product(range(args.rounds), SOURCES):
            runs[source].append(isolated(Side(gpu_wait.train, arguments | {"source": source}), options))
    name = torch.cuda.get_device_name() if args.device == "cuda" else "the CPU"
    print(f"\nResNet-50 on {name}: batches of {args.batch}, {args.workers} workers, median of {args.rounds}")
    for source, results in runs.items():
        rate, wait_ms, share = (statistics.median(result[figure] for result in results) for figure in results[0])
        print(f"  {source:<32}{rate:>10,.0f} images/s   waited {wait_ms:7.2f} ms a step, {share:6.1%} of the time")


if __name__ == "__main__":
    main()
