"""Lock and RLock beside threading's."""

import threading

import pytest
from company import BRIEFLY, Thread
from harness import PATIENCE, wait_for_waiters, wait_until

import shmlock

both = pytest.mark.parametrize("library", [shmlock, threading], ids=["shmlock", "threading"])


@both
def test_a_lock_has_no_owner_and_does_not_nest(library):
    lock = library.Lock()
    with lock as entered:
        assert entered is True
        assert lock.locked()
        assert lock.acquire(False) is False
        assert lock.acquire(timeout=BRIEFLY) is False
    assert Thread(lock.acquire).result() is True
    assert lock.release() is None
    assert not lock.locked()
    with pytest.raises(RuntimeError):
        lock.release()


@both
def test_a_block_releases_a_lock_that_changed_threads_meanwhile(library):
    lock = library.Lock()
    with lock:
        Thread(lambda: (lock.release(), lock.acquire())).result()
    assert not lock.locked()


@both
def test_an_rlock_is_free_after_as_many_releases_as_acquires(library):
    lock = library.RLock()
    assert all(lock.acquire(False) for _ in range(1000))
    for _ in range(999):
        lock.release()
    assert Thread(lock.acquire, False).result() is False
    with pytest.raises(RuntimeError):
        Thread(lock.release).result()
    lock.release()
    with pytest.raises(RuntimeError):
        lock.release()
    assert Thread(lambda: lock.acquire(False) and lock.release()).result() is None


@both
@pytest.mark.parametrize(("kind", "depth"), [("Lock", 1), ("RLock", 1), ("RLock", 3)])
def test_under_a_threading_condition(library, kind, depth):
    lock = getattr(library, kind)()
    condition, waiting = threading.Condition(lock), []

    def wait():
        for _ in range(depth):
            condition.acquire()
        assert condition.wait(0) is False
        waiting.append(True)
        notified = condition.wait(PATIENCE)
        for _ in range(depth):
            assert Thread(lock.acquire, False).result() is False
            condition.release()
        return notified

    for misuse in (condition.wait, condition.notify):
        with pytest.raises(RuntimeError):
            misuse()
    waiter = Thread(wait)
    wait_until(lambda: waiting)
    with condition:
        condition.notify()
    assert waiter.result() is True
    with lock:
        assert Thread(lock.acquire, False).result() is False


def test_a_threading_condition_is_not_entitled_by_another_threads_hold():
    with (condition := threading.Condition(shmlock.RLock())), pytest.raises(RuntimeError, match="un-acquired"):
        Thread(condition.notify).result()


def test_a_threading_condition_frees_an_rlock_for_other_processes(name, children):
    lock = shmlock.RLock(name)
    condition = threading.Condition(lock)
    with condition, condition:
        other = children.fork(lambda: lock.acquire() and lock.release())
        wait_for_waiters(name)
        wait_until(lambda: condition.wait(0.005) or other.has_ended())
        assert not children.fork(lock.acquire, False).result()
    assert other.result() is None
    assert not lock.locked() and not lock.abandoned
