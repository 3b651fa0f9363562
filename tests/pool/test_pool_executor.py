"""WorkerPool as a concurrent.futures.Executor."""

import asyncio
import functools
import gc
import itertools
import operator
import os
import sys
import threading
import weakref
from concurrent import futures

import numpy as np
import psutil
import pytest
from harness import PATIENCE, has_ended, path_of, wait_until
from pool_jobs import echo, fail, occupy, state, tally, wait_for, workers_of

import shmlock

MORE_THAN_FIT_IN_FLIGHT = 3000
prepared = []


def prepare(*values):
    prepared.extend(values)


def what_is_prepared():
    return prepared


def test_starts_at_the_first_submit(new_pool):
    before = psutil.Process().children()
    pool = new_pool()
    assert (pool.name, psutil.Process().children()) == (None, before)
    assert isinstance(pool, futures.Executor)
    future = pool.submit(dict, [(1, 2)], fn=3, self=4)
    assert isinstance(future, futures.Future)
    assert future.result() == {1: 2, "fn": 3, "self": 4}
    assert len(workers_of(pool)) == len(os.sched_getaffinity(0))


def test_one_worker_runs_tasks_in_order(new_pool, tmp_path):
    pool = new_pool(1)
    runs = [pool.submit(tally, tmp_path / "runs") for _ in range(MORE_THAN_FIT_IN_FLIGHT)]
    assert [run.result() for run in runs] == list(range(1, len(runs) + 1))


def test_threads_submit_and_cancel_at_once(pool, tmp_path):
    def submit_many(_):
        submitted = []
        for number in range(600):
            submitted.append((number, pool.submit(tally, tmp_path / "runs")))
            if number % 3 == 2:
                submitted[-1 - number % 2][1].cancel()
        return [future for _, future in submitted]

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with futures.ThreadPoolExecutor(4) as threads:
            everything = list(itertools.chain(*threads.map(submit_many, range(4))))
        assert not futures.wait(everything, PATIENCE).not_done
    finally:
        sys.setswitchinterval(interval)
    pool.shutdown()
    assert len((tmp_path / "runs").read_text()) == sum(not future.cancelled() for future in everything)
    assert not any(future.exception() for future in everything if not future.cancelled())


def test_wait_and_as_completed(pool, go):
    slow, quick = pool.submit(wait_for, go), pool.submit(echo)
    assert futures.wait([slow, quick], return_when=futures.FIRST_COMPLETED) == ({quick}, {slow})
    failed = pool.submit(fail, "raise")
    assert futures.wait([slow, failed], return_when=futures.FIRST_EXCEPTION) == ({failed}, {slow})
    in_turn = futures.as_completed([slow, quick])
    assert next(in_turn) is quick
    go.set()
    assert list(in_turn) == [slow]


def test_many_threads_wait_for_one_future(pool, go):
    future = pool.submit(wait_for, go, 7)
    for timeout in (0, -1, 0.01):
        with pytest.raises(TimeoutError):
            future.result(timeout)
    with futures.ThreadPoolExecutor(3) as threads:
        waits = [threads.submit(future.result, PATIENCE) for _ in range(3)]
        wait_until(lambda: len(future._condition._sleepers) == 3)
        go.set()
    assert [wait.result() for wait in waits] == [7, 7, 7]


def test_only_a_task_that_has_not_started_can_be_cancelled(pool, go, tmp_path):
    busy = occupy(pool, go)
    waiting = [pool.submit(tally, tmp_path / "runs") for _ in range(MORE_THAN_FIT_IN_FLIGHT)]
    called = []
    for future in waiting:
        future.add_done_callback(called.append)
    assert not any(future.running() for future in waiting)
    assert "running" in repr(busy[0])
    assert not any(future.cancel() for future in busy)
    assert all(future.cancel() and future.cancel() for future in waiting[:-1])
    assert len(futures.wait(waiting, 0).done) == len(waiting) - 1
    go.set()
    assert waiting[-1].result() == 1
    pool.shutdown()
    assert called == waiting
    assert [(future.result(), future.running(), future.cancel()) for future in busy] == [("done", False, False)] * 2


def test_a_started_task_cannot_be_cancelled_though_nobody_asked_whether_it_runs(pool, go):
    future = pool.submit(wait_for, go, 1)
    wait_until(lambda: any(waiter.alive for waiter in shmlock.inspect(go.name).waiters))
    assert not future.cancel()
    go.set()
    assert future.result() == 1


@pytest.mark.parametrize("cancel_futures", [False, True])
def test_shutdown(pool, go, cancel_futures):
    busy, pids = occupy(pool, go), workers_of(pool)
    waiting = [pool.submit(echo, 1) for _ in range(MORE_THAN_FIT_IN_FLIGHT)]
    pool.shutdown(wait=False, cancel_futures=cancel_futures)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(echo)
    go.set()
    pool.shutdown()
    assert [future.result(0) for future in busy] == ["done", "done"]
    assert {future.cancelled() or str(future.result(0)) for future in waiting} == {cancel_futures or "1"}
    assert all(map(has_ended, pids))


def test_shutdown_before_the_first_submit(pool):
    with pool:
        pass
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(echo)


def test_kill_workers(pool, go):
    busy = occupy(pool, go)
    waiting = [pool.submit(echo) for _ in range(MORE_THAN_FIT_IN_FLIGHT)]
    pool.kill_workers()
    assert [future.exception(0).exitcode for future in busy] == [-9, -9]
    assert all(future.cancelled() for future in waiting)
    assert not futures.wait(waiting, 0).not_done


def test_shutdown_after_an_interrupted_wait_has_left_a_future_locked(pool, go):
    future = pool.submit(wait_for, go, 1)
    future._condition.acquire()
    go.set()
    pool.shutdown()
    assert future.result(0) == 1


def test_a_dropped_pool_finishes_its_tasks_and_ends(new_pool, go):
    pool = shmlock.WorkerPool(1)
    future, path = pool.submit(wait_for, go, 1), path_of(pool.name)
    (collector,) = (thread for thread in threading.enumerate() if "collector" in thread.name)
    del pool
    go.set()
    assert future.result() == 1
    collector.join(PATIENCE)
    assert not path.exists()


def test_callbacks_may_submit_raise_and_shut_down(pool, go, caplog):
    later = []
    future = pool.submit(wait_for, go)
    future.add_done_callback(lambda _: later.append(pool.submit(echo, 2)))
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda _: later.append(pool.shutdown()))
    go.set()
    wait_until(lambda: len(later) == 2)
    assert later[0].result() == 2
    assert "ZeroDivisionError" in caplog.text


def test_nothing_keeps_an_argument_or_a_result(pool):
    argument = np.zeros(3)
    future = pool.submit(echo, argument)
    references = [weakref.ref(argument), weakref.ref(future.result())]
    del argument
    wait_until(lambda: references[0]() is None)
    del future
    wait_until(lambda: references[1]() is None)


def test_asyncio(pool, go):
    async def main():
        loop = asyncio.get_running_loop()
        with pytest.raises(KeyError):
            await loop.run_in_executor(pool, fail, "raise")
        return await asyncio.gather(*(loop.run_in_executor(pool, pow, 2, power) for power in range(5)))

    assert asyncio.run(main()) == [1, 2, 4, 8, 16]


@pytest.mark.parametrize("chunksize", [1, 7])
@pytest.mark.parametrize(("method", "arrange"), [("map", list), ("imap", list), ("imap_unordered", sorted)])
def test_maps(pool, method, arrange, chunksize):
    apply = getattr(pool, method)
    results = apply(operator.mul, range(100), itertools.count(), chunksize=chunksize)
    assert arrange(results) == [number**2 for number in range(100)]
    assert list(apply(echo, [], chunksize=chunksize)) == []
    with pytest.raises(ZeroDivisionError):
        list(apply(divmod, [1, 2, 3], [1, 0, 1], chunksize=chunksize))


@pytest.mark.parametrize("chunksize", [1, 2])
def test_map_times_out_and_cancels_the_rest(pool, go, tmp_path, chunksize):
    occupy(pool, go)
    with pytest.raises(TimeoutError):
        list(pool.map(tally, [tmp_path / "runs"] * 6, timeout=0.01, chunksize=chunksize))
    go.set()
    pool.shutdown()
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("method", ["imap", "imap_unordered"])
def test_lazy_maps_read_no_further_than_their_window(pool, method):
    numbers, read = itertools.count(), []
    results = getattr(pool, method)(echo, (read.append(number) for number in numbers), window=5)
    assert not read
    for taken in range(200):
        next(results)
        assert len(read) <= taken + 5


def test_imap_unordered_passes_a_slow_task_and_closing_it_cancels(pool, go, name, tmp_path):
    calls = [go.wait, int, go.wait, functools.partial(tally, tmp_path / "runs")]
    occupy(pool, start := shmlock.Event(name))

    def read_all_before_any_runs():
        yield from calls
        start.set()

    results = pool.imap_unordered(operator.call, read_all_before_any_runs())
    assert next(results) == 0
    results.close()
    go.set()
    pool.shutdown()
    assert not (tmp_path / "runs").exists()


def test_imap_gives_its_results_before_the_error_of_its_input(pool):
    results = pool.imap(echo, (6 // number for number in (3, 2, 1, 0)))
    assert list(itertools.islice(results, 3)) == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_initializer_and_recycling(new_pool):
    pool = new_pool(1, prepare, ("a", "b"), max_tasks_per_child=3)
    pids = [future.result() for future in [pool.submit(os.getpid) for _ in range(10)]]
    assert [len(list(run)) for _, run in itertools.groupby(pids)] == [3, 3, 3, 1]
    assert pool.submit(what_is_prepared).result() == ["a", "b"]
    assert (prepared, state(pool)["deaths"]) == ([], 0)


def test_100_mb_there_and_back(pool):
    if psutil.disk_usage("/dev/shm").free < 300e6:
        pytest.skip("/dev/shm is too small")
    array = np.arange(12_500_000)
    assert np.array_equal(pool.submit(echo, array).result(), array)


def test_large_tasks_run_side_by_side(new_pool, go):
    pool = new_pool(2)
    large = [pool.submit(wait_for, go, bytes(17 * 2**20)) for _ in range(5)]
    wait_until(lambda: sum(future.running() for future in large) == 2 and state(pool)["queued"])
    assert state(pool)["queued"] == 1
    pool.kill_workers()


def test_inspection(pool, go):
    occupy(pool, go)
    pool.submit(echo)
    snapshot = shmlock.inspect(pool.name)
    assert snapshot.kind == "WorkerPool"
    assert (snapshot.state["max_workers"], snapshot.state["queued"]) == (2, 1)
    assert set(wait_until(lambda: len(busy := state(pool)["busy"]) == 2 and busy)) == set(workers_of(pool))
    assert pool.name in repr(pool)


def test_a_fork_gets_workers_of_its_own(pool, go, children):
    inherited = pool.submit(wait_for, go, 1)
    supervisor = pool.submit(os.getppid).result()

    def use_it():
        with pool:
            return pool.submit(os.getppid).result(), inherited.cancel()

    child = children.fork(use_it)
    its_supervisor, cancelled = child.result()
    child.reap()
    assert its_supervisor != supervisor
    assert not cancelled
    go.set()
    assert inherited.result() == 1


def test_one_pool_does_not_keep_the_segments_of_another(new_pool):
    first, second = new_pool(1), new_pool(1)
    assert first.submit(os.getpid).result() != second.submit(os.getpid).result()
    first.shutdown()
    gc.collect(1)
    wait_until(lambda: not path_of(first.name).exists(), 5)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda pool: shmlock.WorkerPool(0), ValueError),
        (lambda pool: shmlock.WorkerPool(1.5), TypeError),
        (lambda pool: shmlock.WorkerPool(initializer=3), TypeError),
        (lambda pool: shmlock.WorkerPool(max_tasks_per_child=0), ValueError),
        (lambda pool: shmlock.WorkerPool(mp_context="spawn"), TypeError),
        (lambda pool: pool.schedule(echo, 3), TypeError),
        (lambda pool: pool.schedule(echo, timeout=0), ValueError),
        (lambda pool: pool.schedule(echo, timeout=float("nan")), ValueError),
        (lambda pool: pool.schedule(echo, timeout="1"), TypeError),
        (lambda pool: pool.schedule(echo, retries=-1), ValueError),
        (lambda pool: pool.schedule(echo, group=0), TypeError),
        (lambda pool: pool.map(echo, [1], chunksize=0), ValueError),
        (lambda pool: pool.imap(echo, [1], window=0), ValueError),
        (lambda pool: pool.imap_unordered(echo, 3), TypeError),
    ],
)
def test_bad_arguments_are_refused_at_once(pool, call, error):
    with pytest.raises(error):
        call(pool)
    assert pool.name is None


def test_waiting_for_shutdown_from_inside_submit_raises():
    class ShutsDownWhilePickled:
        def __reduce__(self):
            with pytest.raises(shmlock.DeadlockError):
                pool.shutdown()
            return int, ()

    with shmlock.WorkerPool(1) as pool:
        assert pool.submit(echo, ShutsDownWhilePickled()).result(PATIENCE) == 0
