"""Each kind of failure at each stage of a task."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import threading
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool

import pytest
from harness import PATIENCE, has_ended, wait_for_waiters, wait_until
from pool_jobs import (
    FailsToDump,
    FailsToLoad,
    echo,
    fail,
    fail_at_first,
    occupy,
    state,
    tally,
    wait_for,
    workers_of,
)

import shmlock
from shmlock.workers.processes import Child

ERRORS = {"raise": KeyError, "sys.exit": SystemExit, "hang": shmlock.TaskTimeout}
EXIT_CODES = {"os._exit": 0, "kill": -signal.SIGKILL, "segfault": -signal.SIGSEGV}


def fail_inside(lock, how):
    with lock.group(0):
        fail(how)


def announce_and_wait(began, go):
    began.set()
    wait_for(go)


def raise_unpicklable():
    raise ValueError("it holds a lock", threading.Lock())


def fork_and_wait(exits):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return fail("sys.exit") if exits else "the fork's result"


def assert_heals(pool):
    assert list(pool.map(echo, range(20), timeout=PATIENCE)) == list(range(20))
    wait_until(lambda: not any(map(has_ended, workers_of(pool))))


STAGES = {
    "unpickling": lambda how, lock: {"fn": echo, "args": [FailsToLoad(how)]},
    "running": lambda how, lock: {"fn": fail, "args": [how]},
    "returning": lambda how, lock: {"fn": FailsToDump, "args": [how]},
    "in its group": lambda how, lock: {"fn": fail, "args": [how], "group": lock.group(0)},
    "holding a lock": lambda how, lock: {"fn": fail_inside, "args": [lock, how]},
}


@pytest.mark.parametrize("how", [*ERRORS, *EXIT_CODES])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_ends_its_own_future_alone(pool, go, name, stage, how):
    lock, ended = shmlock.GroupLock(name), []
    bystander = pool.submit(wait_for, go, "unharmed")
    pids = workers_of(pool)
    doomed = pool.schedule(**STAGES[stage](how, lock), timeout=0.2 if how == "hang" else None)
    behind = pool.submit(echo, "next")
    for future in (doomed, behind, bystander):
        future.add_done_callback(ended.append)
    error = doomed.exception(PATIENCE)
    assert type(error) is ERRORS.get(how, shmlock.WorkerDied)
    if how in EXIT_CODES:
        assert (error.exitcode, error.pid in pids) == (EXIT_CODES[how], True)
        assert str(pickle.loads(pickle.dumps(error))) == str(error)
    elif how != "hang":
        assert "in fail" in str(error.__cause__)
    assert behind.result(PATIENCE) == "next"
    with lock.group(1, timeout=PATIENCE):
        died_inside = stage in ("in its group", "holding a lock") and how not in ("raise", "sys.exit")
        assert how == "hang" or (lock.abandoned is not None) == died_inside
    go.set()
    assert bystander.result(PATIENCE) == "unharmed"
    assert_heals(pool)
    assert (state(pool)["deaths"], state(pool)["timeouts"]) == (how in EXIT_CODES, how == "hang")
    pool.shutdown()
    assert sorted(ended, key=id) == sorted([doomed, behind, bystander], key=id)


@pytest.mark.parametrize(
    ("call", "error", "remote"),
    [
        ((echo, threading.Lock()), TypeError, None),
        ((lambda: None,), (pickle.PicklingError, AttributeError), None),
        ((threading.Lock,), TypeError, "cannot pickle"),
        ((FailsToLoad, "raise"), KeyError, None),
        ((raise_unpicklable,), shmlock.RemoteError, "in raise_unpicklable"),
    ],
    ids=["argument", "function", "result", "result in the parent", "exception"],
)
def test_what_cannot_be_pickled_fails_its_own_task(pool, call, error, remote):
    raised = pool.submit(*call).exception(PATIENCE)
    assert isinstance(raised, error)
    assert remote is None or remote in str(raised.__cause__)
    assert_heals(pool)
    assert state(pool)["deaths"] == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_killing_idle_workers_fails_nothing(pool, go, number):
    for _ in range(4):
        go.clear()
        busy = occupy(pool, go)
        go.set()
        futures.wait(busy)
        wait_for_waiters(pool.name, 2)
        pids = workers_of(pool)
        for pid in pids:
            os.kill(pid, number)
        wait_until(lambda pids=pids: all(map(has_ended, pids)))
        assert_heals(pool)


def test_a_stopped_idle_worker_holds_nobody_up(pool):
    pool.submit(echo).result()
    wait_for_waiters(pool.name, 2)
    os.kill(stopped := shmlock.inspect(pool.name).waiters[0].pid, signal.SIGSTOP)
    assert stopped not in [pool.submit(os.getpid).result(PATIENCE) for _ in range(20)]


STEPPING_POOL = """
    import pathlib
    step, size, deaths, runs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), pathlib.Path(sys.argv[4])
    starts = runs.with_name("starts")

    def tally(path):
        with open(path, "a") as file:
            file.write("x")
        return len(path.read_text())

    def arm_the_first_workers():
        if tally(starts) <= deaths:
            arm(step, signal.SIGKILL)

    def task(payload):
        tally(runs)
        return payload

    with shmlock.WorkerPool(1, arm_the_first_workers) as pool:
        doomed, behind = pool.submit(task, bytes(size)), pool.submit(int, "7")
        outcome = type(doomed.exception() or doomed.result()).__name__
        assert behind.result() == 7
        while not (died := shmlock.inspect(pool.name).state["deaths"]):
            time.sleep(0.001)
    print(outcome, tally(runs) - 1, died)
"""


@pytest.mark.parametrize(
    ("step", "size", "deaths", "outcome"),
    [
        ("get.unlinked", 0, 1, "bytes 1 1"),
        ("get.taken", 0, 2, "bytes 1 2"),
        ("get.taken", 0, 3, "WorkerDied 0 3"),
        ("put.copied", 0, 1, "WorkerDied 1 1"),
        ("put.done", 0, 1, "bytes 1 1"),
        ("put.written", 10_000, 1, "WorkerDied 1 1"),
        ("put.published", 10_000, 1, "bytes 1 1"),
    ],
)
def test_killed_inside_the_queues(stepping, tmp_path, step, size, deaths, outcome):
    program = stepping(STEPPING_POOL, step.replace("taken", "done"), size, deaths, tmp_path / "runs")
    assert program.read_line() == outcome
    assert program.wait() == 0


def test_under_random_kills_no_task_is_lost_or_run_twice(new_pool, tmp_path):
    pool, ended, kills = new_pool(3), [], 0
    marks = map(chr, range(0x4E00, 0x9FFF))
    submitted = {}
    while kills < 30:
        for mark in itertools.islice(marks, 200):
            submitted[mark] = future = pool.submit(tally, tmp_path / f"runs{kills}", mark)
            future.add_done_callback(ended.append)
        ready = wait_until(lambda: (snapshot := shmlock.inspect(pool.name)).state["busy"] or snapshot.waiters)
        pid = getattr(victim := random.choice(ready), "pid", victim)
        if pid in state(pool)["workers"]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda pid=pid: has_ended(pid))
        kills += 1
    pool.shutdown()
    runs = "".join(path.read_text() for path in tmp_path.iterdir())
    failed = {mark for mark, future in submitted.items() if future.exception(0)}
    assert len(ended) == len(set(ended)) == len(submitted)
    assert len(runs) == len(set(runs))
    assert set(runs) | failed == set(submitted)
    assert len({submitted[mark].exception().pid for mark in failed}) == len(failed)


@pytest.mark.parametrize("how", ["raise", "kill", "hang"])
@pytest.mark.parametrize("retries", [1, 2])
def test_retries(pool, tmp_path, how, retries):
    runs = tmp_path / "runs"
    timeout = 0.5 if how == "hang" else None
    future = pool.schedule(fail_at_first, (runs, 2, how), retries=retries, timeout=timeout)
    error = future.exception(PATIENCE)
    assert future.result() == 3 if retries == 2 else type(error) is ERRORS.get(how, shmlock.WorkerDied)
    pool.shutdown()
    assert len(runs.read_text()) == retries + 1


def test_a_task_that_waits_to_be_retried_cannot_be_cancelled(new_pool, go, tmp_path, new_name):
    pool, start = new_pool(1), shmlock.Event(new_name())
    occupy(pool, start)
    retried = pool.schedule(fail_at_first, (tmp_path / "runs", 1, "raise"), retries=1)
    pool.submit(wait_for, go)
    start.set()
    wait_for_waiters(go.name)
    wait_until(lambda: state(pool)["queued"])
    pool.shutdown(wait=False, cancel_futures=True)
    go.set()
    assert retried.result(PATIENCE) == 2


def test_a_worker_killed_between_the_parts_of_a_result_is_retried(stepping):
    program = stepping("""
        once = shmlock.Event()

        def task():
            if not once.is_set():
                once.set()
                arm("put.published", signal.SIGKILL)
            return bytes(range(251)) * 20_000

        with shmlock.WorkerPool(1) as pool:
            print(pool.schedule(task, retries=1).result() == task(), shmlock.inspect(pool.name).state["deaths"])
    """)
    assert (program.read_line(), program.wait()) == ("True 1", 0)


def test_a_timeout_runs_from_the_start_of_the_task_to_its_end(new_pool, go):
    pool = new_pool(1)
    pool.schedule(fail, ["hang"], timeout=0.6)
    behind, endless = pool.schedule(os.getpid, timeout=0.5), pool.schedule(echo, timeout=float("inf"))
    untimed = pool.submit(go.wait, 0.6)
    assert (endless.result(), untimed.result()) == (None, False)
    assert (behind.result(),) == workers_of(pool)


def test_a_timeout_that_falls_as_the_task_ends_harms_no_other(new_pool, new_name, go, monkeypatch):
    expired, next_began, kill = shmlock.Event(new_name()), shmlock.Event(new_name()), Child.kill

    def kill_late(worker):
        if os.getpid() != test_pid and not expired.is_set():  # in the supervisor
            expired.set()
            next_began.wait(0.2)
        kill(worker)

    test_pid = os.getpid()
    monkeypatch.setattr(Child, "kill", kill_late)
    pool = new_pool(1, mp_context=multiprocessing.get_context("fork"))
    timed, untimed = pool.schedule(wait_for, [expired], timeout=0.01), pool.submit(announce_and_wait, next_began, go)
    assert isinstance(timed.exception(PATIENCE), shmlock.TaskTimeout)
    go.set()
    assert untimed.exception(PATIENCE) is None


@pytest.mark.parametrize(("how", "cause", "starts"), [("raise", KeyError, 1), ("kill", shmlock.WorkerDied, 3)])
def test_a_failing_initializer_breaks_the_pool_once(new_pool, tmp_path, how, cause, starts):
    pool = new_pool(1, fail_at_first, (tmp_path / "starts", 99, how))
    with pytest.raises(BrokenProcessPool) as raised:
        pool.submit(echo).result(PATIENCE)
    assert isinstance(raised.value.__cause__, cause)
    with pytest.raises(shmlock.BrokenPool, match=cause.__name__):
        pool.submit(echo)
    pool.shutdown()
    assert len((tmp_path / "starts").read_text()) == starts


def test_the_supervisors_death_ends_every_future_and_worker(pool, go):
    supervisor = pool.submit(os.getppid).result()
    pending = occupy(pool, go) + [pool.submit(echo) for _ in range(2000)]
    pids = workers_of(pool)
    os.kill(supervisor, signal.SIGKILL)
    assert {type(future.exception(PATIENCE)) for future in pending} == {shmlock.BrokenPool}
    cause = pending[0].exception().__cause__
    assert (cause.pid, cause.exitcode) == (supervisor, -signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, pids)))
    with pytest.raises(shmlock.BrokenPool):
        pool.submit(echo)


@pytest.mark.parametrize("timeout", [None, PATIENCE])
def test_a_fork_that_leaves_its_task_does_not_answer_for_it(pool, timeout):
    assert [pool.schedule(fork_and_wait, [exits], timeout=timeout).result(PATIENCE) for exits in (0, 1)] == [0, 4]


def test_an_exit_from_a_callback_hangs_nothing(new_pool, go, new_name):
    pool = new_pool(1)
    pool.submit(wait_for, go).add_done_callback(lambda _: fail("sys.exit"))
    behind = pool.submit(wait_for, shmlock.Event(new_name()))
    go.set()
    assert isinstance(behind.exception(PATIENCE).__cause__, SystemExit)
