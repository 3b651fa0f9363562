"""The same scenarios on our Condition, Event and Barrier and on threading's."""

import functools
import threading
import time
from multiprocessing.pool import ThreadPool

import pytest
from harness import PATIENCE, wait_until

import shmlock

BRIEFLY = 0.02


@pytest.fixture(params=[shmlock, threading], ids=["shmlock", "threading"])
def library(request):
    return request.param


@pytest.fixture
def start():
    """Runs a function in a daemon thread, and returns a function that waits for its result."""
    with ThreadPool(6) as pool:
        yield lambda function, *args: functools.partial(pool.apply_async(function, args).get, PATIENCE)


@pytest.fixture(params=["own", "Lock", "RLock"])
def condition(request, library):
    return library.Condition() if request.param == "own" else library.Condition(getattr(library, request.param)())


def line_up(start, condition, count):
    """Waiters, oldest first, and the list to which each adds its number when it has woken."""
    waiting, woken, results = [], [], []

    def wait(number):
        with condition:
            waiting.append(number)
            notified = condition.wait(PATIENCE)
            woken.append(number)
        return notified

    for number in range(count):
        results.append(start(wait, number))
        wait_until(lambda: len(waiting) == len(results))
    return results, woken


def test_a_condition_must_be_held(condition):
    for misuse in (condition.wait, condition.notify, condition.notify_all, condition.release):
        with pytest.raises(RuntimeError):
            misuse()


def test_notify_wakes_the_oldest_and_no_more_than_asked(condition, start):
    results, woken = line_up(start, condition, 5)
    for count, expected in ((0, []), (-1, []), (1, [0]), (2, [0, 1, 2]), (10**30, [0, 1, 2, 3, 4])):
        with condition:
            condition.notify(count)
        assert all(results[number]() is True for number in expected)
        time.sleep(0.005)  # time for one too many to show itself
        assert sorted(woken) == expected


def test_notify_all_wakes_all_but_only_once_the_lock_is_free(condition, start):
    results, woken = line_up(start, condition, 4)
    with condition:
        condition.notify_all()
        time.sleep(BRIEFLY)
        assert not woken
    assert [result() for result in results] == [True] * 4


def test_a_notice_is_not_kept_for_a_later_waiter(condition, start):
    with condition:
        condition.notify()
        condition.notify_all()
        began = time.monotonic()
        assert condition.wait(BRIEFLY) is False
        assert time.monotonic() - began >= BRIEFLY
        assert condition.wait(0) is condition.wait(-1) is False
        assert start(condition.acquire, False)() is False


def test_a_waiter_that_timed_out_does_not_use_up_a_notice(condition, start):
    with condition:
        condition.wait(0.001)
    [result], _ = line_up(start, condition, 1)
    with condition:
        condition.notify()
    assert result() is True


def test_wait_for_returns_the_predicates_last_value(condition, start):
    items = []

    def produce():
        for item in range(3):
            with condition:
                items.append(item)
                condition.notify()

    with condition:
        assert condition.wait_for(lambda: "now", 0) == "now"
        assert condition.wait_for(list, BRIEFLY) == condition.wait_for(list, -1) == []
        start(produce)
        assert condition.wait_for(lambda: items[2:]) == [2]


def test_wait_for_with_no_time_still_looks_twice(condition):
    answers = iter([False, True])
    with condition:
        assert condition.wait_for(lambda: next(answers), 0) is True


def test_wait_releases_and_restores_every_level(library, start):
    lock = library.RLock()
    condition = library.Condition(lock)

    def notify():
        with condition:
            condition.notify()

    with lock:
        with condition, condition:
            start(notify)
            assert condition.wait(PATIENCE)
        assert start(lock.acquire, False)() is False
    with pytest.raises(RuntimeError):
        lock.release()


def test_two_conditions_on_one_lock_make_a_bounded_buffer(library, start):
    lock, buffer = library.Lock(), []
    has_room, has_item = library.Condition(lock), library.Condition(lock)

    def produce(items):
        for item in items:
            with has_room:
                has_room.wait_for(lambda: len(buffer) < 2)
                buffer.append(item)
                has_item.notify()

    def consume():
        with has_item:
            has_item.wait_for(lambda: buffer)
            has_room.notify()
            return buffer.pop()

    for first in range(2):
        start(produce, range(first, 200, 2))
    consumers = [start(lambda: [consume() for _ in range(100)]) for _ in range(2)]
    assert sorted(item for consumer in consumers for item in consumer()) == list(range(200))


def test_an_event_is_set_and_cleared(library):
    event = library.Event()
    for _ in range(2):
        assert event.is_set() is event.wait(0) is event.wait(-1) is False
        began = time.monotonic()
        assert event.wait(timeout=BRIEFLY) is False
        assert time.monotonic() - began >= BRIEFLY
        assert event.set() is event.set() is None
        assert event.is_set() is event.wait() is event.wait(0) is event.wait(-1) is True
        assert event.clear() is event.clear() is None


def test_an_event_wakes_every_waiter(library, start):
    event = library.Event()
    results = [start(event.wait) for _ in range(5)]
    event.set()
    assert [result() for result in results] == [True] * 5


def arrive(start, barrier, count):
    results = [start(barrier.wait) for _ in range(count)]
    wait_until(lambda: barrier.n_waiting == count)
    return results


def assert_broken(*waits):
    for wait in waits:
        with pytest.raises(threading.BrokenBarrierError):
            wait()


def test_a_barrier_gives_each_party_an_index_round_after_round(library, start):
    arrivals, actions = [], []
    barrier = library.Barrier(3, lambda: actions.append(len(arrivals)))

    def take_part():
        for done in range(50):
            arrivals.append(done)
            yield barrier.wait()
            assert len(actions) == done + 1

    results = [start(list, take_part()) for _ in range(3)]
    assert all(sorted(indexes) == [0, 1, 2] for indexes in zip(*(result() for result in results), strict=True))
    assert actions == list(range(3, 151, 3))
    assert (barrier.parties, barrier.n_waiting, barrier.broken) == (3, 0, False)


def test_more_threads_than_parties_pass_in_batches(library, start):
    barrier = library.Barrier(2, action=lambda: time.sleep(0.002))
    results = [start(barrier.wait) for _ in range(6)]
    assert sorted(result() for result in results) == [0, 0, 0, 1, 1, 1]


def test_a_barrier_of_one_never_waits(library):
    barrier = library.Barrier(parties=1)
    assert barrier.wait() == barrier.wait(0) == 0


def test_abort_breaks_a_barrier_until_reset(library, start):
    barrier = library.Barrier(3)
    results = arrive(start, barrier, 2)
    barrier.abort()
    assert_broken(*results, barrier.wait)
    assert (barrier.broken, barrier.n_waiting) == (True, 0)
    barrier.reset()
    results = arrive(start, barrier, 2)
    assert sorted([barrier.wait(), *(result() for result in results)]) == [0, 1, 2]


def test_reset_fails_those_who_wait_and_leaves_the_barrier_whole(library, start):
    barrier = library.Barrier(3)
    barrier.reset()
    results = arrive(start, barrier, 2)
    barrier.reset()
    assert_broken(*results)
    assert (barrier.broken, barrier.n_waiting) == (False, 0)


def test_one_timeout_breaks_the_barrier_for_all(library, start):
    barrier = library.Barrier(3)
    [result] = arrive(start, barrier, 1)
    assert_broken(lambda: barrier.wait(BRIEFLY), result)
    assert barrier.broken


def test_a_barriers_default_timeout(library, start):
    assert_broken(library.Barrier(2, None, BRIEFLY).wait, library.Barrier(2, timeout=0).wait)
    assert_broken(library.Barrier(2, list, BRIEFLY).wait, library.Barrier(2, action=list, timeout=BRIEFLY).wait)
    with pytest.raises(threading.BrokenBarrierError):
        start(library.Barrier(2, timeout=10 * PATIENCE).wait, 0)()
    barrier = library.Barrier(2, timeout=0)
    result = start(barrier.wait, PATIENCE)
    wait_until(lambda: barrier.n_waiting)
    assert (barrier.wait(), result()) == (1, 0)


def test_a_failing_action_raises_in_one_party_and_breaks_the_rest(library, start):
    barrier = library.Barrier(2, lambda: 1 / 0)
    [result] = arrive(start, barrier, 1)
    with pytest.raises(ZeroDivisionError):
        barrier.wait()
    assert_broken(result, barrier.wait)
