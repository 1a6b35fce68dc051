from feedline.workers._tasks import Task


def test_a_task_can_be_cancelled_just_as_a_worker_starts_it():
    task = Task(None)

    def cancel_meanwhile():
        del task.future.done
        task.cancel()
        return False

    task.future.done = cancel_meanwhile
    assert not task.start()
    assert task.future.cancelled()
