"""A pool in a small /dev/shm: its own messages slow each other down, and never fail each other."""

import pytest
from harness import with_shm

import shmlock
from shmlock.workers.pool.channels import NUDGE, Channel


@pytest.fixture
def in_small_shm(children):
    def run(size, code):
        program = children.python(code, prefix=with_shm(f"size={size}"))
        lines = list(iter(program.read_line, ""))
        assert program.wait() == 0
        return lines

    return run


def test_a_small_dev_shm_slows_tasks_and_fails_only_what_can_never_fit(in_small_shm):
    code = """
        with shmlock.WorkerPool(3) as pool:
            print(type(pool.submit(len, bytes(30 << 20)).exception()).__name__)
            print(len(pool.submit(bytes, 30 << 20).result()))
            print(set(pool.map(len, [bytes(7 << 20)] * 8)), set(map(len, pool.map(bytes, [7 << 20] * 8))))
            print(set(map(len, pool.map(bytes, [bytes(7 << 20)] * 12))))
    """
    assert in_small_shm("24m", code) == ["NoRoomError", "31457280", "{7340032} {7340032}", "{7340032}"]


@pytest.mark.parametrize("task_size", [10_000, 40_000, 300_000])
@pytest.mark.parametrize("how", ["returns", "raises"])
def test_waiting_tasks_leave_room_for_any_reply(in_small_shm, task_size, how):
    code = f"""
        def answer():
            go.wait()
            if {how == "raises"}:
                raise KeyError(body)
            return body

        go, body = shmlock.Event(), os.urandom(3 << 20)
        with shmlock.WorkerPool(1) as pool:
            first = pool.submit(answer)
            rest = [pool.submit(len, bytes({task_size})) for _ in range((8 << 20) // {task_size})]
            go.set()
            print((first.exception().args[0] if first.exception() else first.result()) == body)
            print({{task.result() for task in rest}})
    """
    assert in_small_shm("10m", code) == ["True", f"{{{task_size}}}"]


def test_the_memory_kept_for_results_does_not_fail_a_task(in_small_shm):
    code = """
        with shmlock.WorkerPool(1) as pool:
            pool.submit(bytes, 2_000_000).result()
            print(pool.submit(len, bytes(10 << 20)).result())
    """
    assert in_small_shm("16m", code) == [str(10 << 20)]


def test_a_task_that_killed_its_fetchers_gives_its_room_back(in_small_shm):
    code = """
        from shmlock.workers.pool.board import FIRST_WORKER, Board

        def claim(board, ticket, state, claim=Board.claim):
            if state >= FIRST_WORKER and ticket == board.first_tickets()[0]:
                os.kill(os.getpid(), signal.SIGKILL)
            return claim(board, ticket, state)

        Board.claim = claim
        with shmlock.WorkerPool(1) as pool:
            first, second = (pool.submit(len, bytes(8 << 20)) for _ in range(2))
            print(type(first.exception()).__name__, second.result())
    """
    assert in_small_shm("16m", code) == [f"WorkerDied {8 << 20}"]


@pytest.mark.parametrize("how", ["os.kill(worker, signal.SIGKILL)", "dispatcher.kill()"])
def test_a_death_is_reported_though_replies_have_filled_dev_shm(in_small_shm, how):
    code = f"""
        import contextlib, psutil
        from shmlock.workers.pool.channels import DEATHS, NUDGE

        def stay():
            pids.put(os.getpid())
            signal.pause()

        def wait_for_go():
            go.wait()

        def fill_up_and_read_nothing(task):
            dispatcher, worker = pool._dispatcher, pids.get()
            with contextlib.suppress(shmlock.NoRoomError):
                while True:
                    dispatcher._replies.put(NUDGE)
            {how}
            supervisor = psutil.Process(dispatcher._supervisor.pid)
            while not dispatcher._tasks._load(DEATHS) or supervisor.status() == psutil.STATUS_RUNNING:
                time.sleep(0.001)  # until the report of that death has found no room
            while not dispatcher._closing and len(supervisor.children()) < 2:
                time.sleep(0.001)  # and the supervisor has gone on to replace the worker

        go, pids = shmlock.Event(), shmlock.Queue()
        with shmlock.WorkerPool(2) as pool:
            dying = pool.submit(stay)
            pool.submit(wait_for_go).add_done_callback(fill_up_and_read_nothing)
            go.set()
            print(type(dying.exception()).__name__)
    """
    assert in_small_shm("6m", code) == ["WorkerDied"]


@pytest.mark.parametrize(("has_replied", "error"), [(True, "NoRoomError"), (False, "BrokenPool")])
def test_room_that_something_else_took_is_not_waited_for(in_small_shm, has_replied, error):
    code = f"""
        def fill_up():
            with open("/dev/shm/filler", "wb") as filler:
                filler.write(bytes(13 << 20))
            return bytes(1 << 20)

        with shmlock.WorkerPool(1) as pool:
            if {has_replied}:  # which leaves room to send an error in
                pool.submit(bytes, 10_000).result()
            print(type(pool.submit(fill_up).exception()).__name__)
    """
    assert in_small_shm("16m", code) == [error]


def test_no_room_is_final_only_if_no_reply_took_any_meanwhile():
    def fail_after(step):
        def put():
            step()
            raise shmlock.NoRoomError(28, "No room")

        return put

    def come_and_go():
        replies.put(NUDGE)
        replies.get()

    def stage_and_give_up():
        with replies._errand() as errand:
            errand.stage(bytes(1 << 20), False)

    replies = Channel()
    assert replies.put_beside(lambda: None)
    assert not replies.put_beside(fail_after(come_and_go))
    assert not replies.put_beside(fail_after(stage_and_give_up))
    assert not replies.put_beside(fail_after(lambda: replies.put(NUDGE)))
    assert not replies.put_beside(fail_after(replies.get))
    with pytest.raises(shmlock.NoRoomError):
        replies.put_beside(fail_after(lambda: None))
