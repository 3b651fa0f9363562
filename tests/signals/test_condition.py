"""Condition across processes, with waiters and signallers that die, stop or are interrupted."""

import mmap
import pickle
import signal
import threading

import pytest
from harness import PATIENCE, wait_for_waiters, wait_until

import shmlock


@pytest.fixture(params=[None, shmlock.Lock, shmlock.RLock], ids=["own", "Lock", "RLock"])
def any_condition(request, new_name):
    return shmlock.Condition(new_name(), request.param and request.param(new_name()))


@pytest.fixture
def lock(new_name):
    return shmlock.RLock(new_name())


@pytest.fixture
def condition(name, lock):
    return shmlock.Condition(name, lock)


def wait(condition, timeout=PATIENCE):
    with condition:
        return condition.wait(timeout)


def notify(condition, count=1):
    with condition:
        condition.notify(count)


def is_waiting(name, child):
    return child.pid in [one.pid for one in shmlock.inspect(name).waiters]


@pytest.fixture
def waiter(children):
    def start(condition, function=wait):
        child = children.fork(function, condition)
        wait_until(lambda: is_waiting(condition.name, child))
        with condition:  # so it has let go of the lock
            return child

    return start


def test_processes_take_strict_turns(any_condition, children):
    turn = mmap.mmap(-1, 1)

    def play(number):
        condition = shmlock.Condition(any_condition.name)  # the lock comes with the name
        for _ in range(40):
            with condition:
                assert condition.wait_for(lambda: turn[0] % 3 == number, PATIENCE)
                turn[0] += 1
                condition.notify_all()

    for player in [children.fork(play, number) for number in range(3)]:
        player.result()
    assert turn[0] == 120


def test_holding_the_condition_is_holding_its_lock(condition, lock, children):
    with condition:
        assert lock.locked()
    with lock:
        condition.notify()
        assert not children.fork(condition.acquire, False).result()


def test_a_pickled_condition_has_the_same_lock(condition, lock):
    with pickle.loads(pickle.dumps(condition)):
        assert lock.locked()


def test_a_condition_takes_over_its_locks_repair(name, children):
    records = []
    lock = shmlock.Lock(name, repair=records.append)
    victim = children.fork(lock.acquire)
    victim.result()
    with shmlock.Condition(lock):
        assert [record.pid for record in records] == [victim.pid]


def test_wait_for_gives_each_wait_only_the_time_that_is_left():
    timeouts = []

    class Restless(shmlock.Condition):
        def wait(self, timeout):
            timeouts.append(timeout)
            return super().wait(0.001)

    with (condition := Restless()):
        condition.wait_for(lambda: len(timeouts) == 3, PATIENCE)
    assert PATIENCE >= timeouts[0] > timeouts[1] > timeouts[2]


def test_the_lock_is_ours_and_the_same_for_all(condition, new_name):
    for other in (shmlock.RLock(new_name()), shmlock.Lock()):
        with pytest.raises(shmlock.MismatchError):
            shmlock.Condition(condition.name, other)
    for wrong in (threading.Lock(), shmlock.Semaphore(), shmlock.RWLock(), shmlock.CriticalSection(), "lock"):
        with pytest.raises(TypeError, match="Lock or RLock"):
            shmlock.Condition(new_name(), wrong)
    with pytest.raises(TypeError, match="Lock or RLock"):
        shmlock.Condition(threading.RLock())


def test_another_process_holding_the_lock_does_not_entitle_us(any_condition, children):
    def misuse():
        for method in (any_condition.wait, any_condition.notify, any_condition.notify_all):
            with pytest.raises(shmlock.NotHeldError):
                method()

    with any_condition:
        children.fork(misuse).result()


def test_a_bad_timeout_keeps_the_lock(condition):
    with condition:
        for timeout, error in (("1", TypeError), (float("nan"), ValueError), (1e100, OverflowError)):
            with pytest.raises(error):
                condition.wait(timeout)
            assert condition.locked()
    assert not shmlock.inspect(condition.name).waiters


def test_a_notice_skips_the_dead(any_condition, waiter):
    *dead, living = (waiter(any_condition) for _ in range(4))
    for victim in dead:
        victim.kill()
    notify(any_condition)
    assert living.result() is True
    assert any_condition.abandoned is None


def test_a_notice_is_not_kept_from_others_by_a_stopped_waiter(condition, waiter):
    stopped, living, third = (waiter(condition) for _ in range(3))
    stopped.stop()
    notify(condition)
    assert living.result() is True
    assert wait(condition, 0.05) is False
    assert is_waiting(condition.name, third)
    stopped.resume()
    assert stopped.result() is True


def test_notify_all_reaches_the_living(condition, waiter, fault):
    victim, *living = (waiter(condition) for _ in range(3))
    fault.inflict(victim)
    with condition:
        condition.notify_all()
    assert [one.result() for one in living] == [True, True]


def test_a_notice_passes_on_once_if_its_waiter_dies_before_it_has_the_lock(condition, lock, waiter):
    first, second, third = (waiter(condition) for _ in range(3))
    with condition:
        condition.notify()
        wait_until(lambda: is_waiting(lock.name, first))
        first.kill()
    assert second.result() is True
    assert wait(condition, 0.05) is False
    assert is_waiting(condition.name, third)


def test_a_notice_does_not_pass_to_one_who_came_after_it(condition, lock, waiter):
    first = waiter(condition)
    with condition:
        condition.notify()
        wait_until(lambda: is_waiting(lock.name, first))  # or its death would go unnoticed for too long
        first.kill()
        assert condition.wait(0.05) is False


def test_a_notice_passes_on_if_its_waiter_is_interrupted(condition, lock, waiter):
    def wait_to_be_interrupted(condition):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt), condition:
            try:
                condition.wait()
            finally:
                condition.notify(0)  # raises unless the lock is back

    first, second = waiter(condition, wait_to_be_interrupted), waiter(condition)
    with condition:
        condition.notify()
        wait_until(lambda: is_waiting(lock.name, first))
        first.send_signal(signal.SIGINT)
    first.result()
    assert second.result() is True
    assert condition.abandoned is None


def test_a_waiter_that_has_timed_out_retakes_the_lock_and_takes_no_notice(condition, lock, waiter, children):
    held = shmlock.Event()

    def wait_briefly():
        with condition:
            while not held.is_set():
                notified = condition.wait(0.001)
        return notified

    hasty = children.fork(wait_briefly)
    wait_until(lambda: is_waiting(condition.name, hasty))
    patient = waiter(condition)
    with condition:
        held.set()
        wait_until(lambda: is_waiting(lock.name, hasty))
        condition.notify()
    assert (hasty.result(), patient.result()) == (False, True)


def test_a_waiter_repairs_before_it_goes_on(name, waiter, children):
    records = []
    condition = shmlock.Condition(name, repair=records.append)

    def wait_two_deep(condition):
        with condition:
            return wait(condition), [record.pid for record in records]

    survivor = waiter(condition, wait_two_deep)
    victim = children.fork(lambda: (condition.acquire(), condition.notify()))
    assert survivor.result() == (True, [victim.pid])
    assert not condition.locked() and not condition.abandoned


def test_a_fault_in_the_signaller_once_it_has_chosen(condition, waiter, fault):
    chosen = waiter(condition)
    opening = f"c = shmlock.Condition({condition.name!r}); c.acquire()"
    victim = fault.strike("notify.called", opening, "c.notify(); c.release()")
    victim.resume()
    assert chosen.result() is True
    assert bool(condition.abandoned) == fault.kills


@pytest.mark.parametrize("step", ["condition.released", "notify.woken"])
def test_a_fault_in_a_waiter_does_not_swallow_the_notice(condition, waiter, fault, step):
    opening = f"c = shmlock.Condition({condition.name!r}); c.acquire()"
    victim = fault.start(step, opening, "print(c.wait()); c.release()")
    wait_until(lambda: is_waiting(condition.name, victim))
    living = waiter(condition)
    notify(condition)
    fault.wait(victim)
    if step == "notify.woken" and not fault.kills:  # it has woken and is alive, so that notice is its own
        notify(condition)
    assert living.result() is True
    assert fault.last_words(victim) == ("" if fault.kills else "True")
    assert condition.abandoned is None
    wait_for_waiters(condition.name, 0)


def test_a_lock_that_a_wait_could_not_retake_does_not_excuse_a_later_block_from_releasing(name, children):
    def repair(record):
        if not can_repair:
            raise OSError("not yet")

    can_repair = False
    condition = shmlock.Condition(name, repair=repair)
    condition.acquire()
    children.fork(lambda: (condition.acquire(), condition.notify()))
    with pytest.raises(OSError, match="not yet"):
        condition.wait(PATIENCE)
    can_repair = True
    assert wait(condition, 0.001) is False
    assert not condition.locked()


def test_a_slow_passing_on_does_not_undo_a_later_notice(condition, lock, waiter, stepping):
    first, second = waiter(condition), waiter(condition)
    first.stop()
    second.stop()
    notify(condition)
    code = """
        condition = shmlock.Condition(sys.argv[1], shmlock.RLock(sys.argv[2]))
        with condition:
            input("ready\\n")
            arm("notify.chosen", signal.SIGSTOP)
            print(condition.wait(20))
    """
    late = stepping(code, condition.name, lock.name)
    assert late.read_line() == "ready"
    first.kill()
    late.write_line()
    wait_until(late.is_stopped)  # as it hands the first one's notice to the second
    notify(condition)  # the second gets this one, which is meant for the late waiter too
    late.resume()
    wait_until(lambda: not late.is_stopped())
    second.kill()
    assert late.read_line() == "True"
