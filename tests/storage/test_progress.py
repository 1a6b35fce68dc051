from tests.workers.helpers import output_of

CODE = """
    import io, multiprocessing, sys, threading, time
    import feedline as fl

    one_at_a_time = threading.Lock()

    def slow(n):
        with one_at_a_time:
            time.sleep(0.3)
        return True

    sys.stderr = io.StringIO()
    fl.from_sequence(range(8)).filter(bool)
    assert not sys.stderr.getvalue() and "tqdm" not in sys.modules
    fl.from_sequence(range(9)).filter(slow, backend="thread")
    multiprocessing.set_start_method("spawn")
    print(threading.active_count(), sys.stderr.getvalue().split("\\r")[-1])
"""


def test_only_long_work_shows_a_bar_and_it_leaves_nothing_behind(tmp_path):
    assert output_of(tmp_path, CODE).startswith("1 feedline: filter `slow`: 100%")
