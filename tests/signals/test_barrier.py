"""Barrier across processes, with parties that die, stop or are interrupted."""

import mmap
import os
import signal
import threading

import pytest
from harness import PATIENCE, wait_for_waiters, wait_until

import shmlock


@pytest.fixture
def barrier(name):
    return shmlock.Barrier(name, 3)


def attempt(barrier, timeout=None):
    try:
        return barrier.wait(timeout)
    except threading.BrokenBarrierError:
        return "broken"


@pytest.fixture
def arrive(barrier, children):
    def start(count):
        parties = []
        for _ in range(count):
            before = barrier.n_waiting
            parties.append(children.fork(attempt, barrier))
            wait_until(lambda: barrier.n_waiting > before)  # noqa: B023
        return parties

    return start


def assert_whole(barrier, arrive):
    assert (barrier.broken, barrier.n_waiting) == (False, 0)
    parties = arrive(2)
    assert [attempt(barrier, PATIENCE), *(party.result() for party in parties)] == [2, 0, 1]


def opening(barrier):
    return f"b = shmlock.Barrier({barrier.name!r})"


def test_no_process_runs_ahead(name, children):
    rounds = mmap.mmap(-1, 4)

    def take_part(number):
        barrier = shmlock.Barrier(name, 4)
        for done in range(1, 101):
            rounds[number] = done
            barrier.wait()
            assert min(rounds[:]) >= done

    for party in [children.fork(take_part, number) for number in range(4)]:
        party.result()


def test_bad_arguments(name):
    for parties, error in ((0, ValueError), (-1, ValueError), (2.5, TypeError)):
        with pytest.raises(error, match="parties"):
            shmlock.Barrier(name, parties)
    with pytest.raises(TypeError, match="action"):
        shmlock.Barrier(name, 2, "action")
    barrier = shmlock.Barrier(name, 2)
    with pytest.raises(TypeError, match="timeout"):
        barrier.wait("1")
    assert (barrier.broken, barrier.n_waiting) == (False, 0)


def test_a_party_that_dies_waiting_breaks_it_until_reset(barrier, arrive):
    victim, survivor = arrive(2)
    victim.kill()
    assert survivor.result() == "broken"
    with pytest.raises(threading.BrokenBarrierError, match=barrier.name) as caught:
        barrier.wait()
    assert isinstance(caught.value, shmlock.ShmLockError)
    barrier.reset()
    assert_whole(barrier, arrive)


def test_the_last_to_arrive_does_not_count_the_dead(barrier, arrive):
    victim, stopped = arrive(2)
    stopped.stop()  # so that nobody has noticed
    victim.kill()
    assert attempt(barrier) == "broken"
    stopped.resume()
    assert stopped.result() == "broken"


def test_a_death_before_a_reset_does_not_break_the_next_round(barrier, arrive):
    arrive(1)[0].kill()
    barrier.reset()
    assert_whole(barrier, arrive)


def test_a_stopped_party_has_arrived_and_learns_of_its_own_round(barrier, arrive):
    stopped, running = arrive(2)
    stopped.stop()
    assert (attempt(barrier), running.result()) == (2, 1)
    barrier.abort()
    barrier.reset()
    assert_whole(barrier, arrive)
    barrier.abort()
    stopped.resume()
    assert stopped.result() == 0


def test_a_stopped_party_learns_of_a_reset_rounds_later(barrier, arrive):
    [stopped] = arrive(1)
    stopped.stop()
    barrier.reset()
    assert_whole(barrier, arrive)
    stopped.resume()
    assert stopped.result() == "broken"


def test_a_death_after_the_round_has_passed_breaks_nothing(barrier, arrive):
    stopped, running = arrive(2)
    stopped.stop()
    assert (attempt(barrier), running.result()) == (2, 1)
    stopped.kill()
    assert_whole(barrier, arrive)


def wait_to_be_interrupted(barrier):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        barrier.wait()


def interrupt(party):
    party.send_signal(signal.SIGINT)
    party.result()


def test_an_interrupted_party_withdraws(barrier, arrive, children):
    party = children.fork(wait_to_be_interrupted, barrier)
    wait_for_waiters(barrier.name)
    interrupt(party)
    assert_whole(barrier, arrive)


def test_a_party_that_is_interrupted_during_the_action_still_counts(barrier, arrive, children):
    party = children.fork(wait_to_be_interrupted, barrier)
    wait_for_waiters(barrier.name)
    [other] = arrive(1)
    last = shmlock.Barrier(barrier.name, action=lambda: interrupt(party))
    assert (attempt(last), other.result()) == (2, 1)
    assert_whole(barrier, arrive)


def test_a_death_in_the_action_breaks_it(barrier, arrive, children):
    parties = arrive(2)
    children.fork(shmlock.Barrier(barrier.name, action=lambda: os._exit(0)).wait)
    assert [party.result() for party in parties] == ["broken"] * 2


def test_a_timeout_ends_while_the_action_is_stopped(name, children):
    barrier = shmlock.Barrier(name, 2, lambda: signal.raise_signal(signal.SIGSTOP))
    first = children.fork(attempt, barrier)
    wait_for_waiters(name)
    last = children.fork(attempt, barrier)
    wait_until(last.is_stopped)
    assert attempt(barrier, 0.02) == first.result() == "broken"
    last.resume()
    assert last.result() == "broken"


@pytest.mark.parametrize("step", ["barrier.arriving", "barrier.arrived"])
@pytest.mark.parametrize("before", [1, 2], ids=["second", "last"])
def test_a_fault_on_arrival(barrier, arrive, children, fault, step, before):
    parties = arrive(before)
    victim = fault.strike(step, opening(barrier), "print(b.wait())")
    if fault.kills:
        assert [party.result() for party in parties] == ["broken"] * before
        barrier.reset()
    else:
        parties += [children.fork(attempt, barrier) for _ in range(2 - before)]
        assert sorted([int(fault.last_words(victim)), *(party.result() for party in parties)]) == [0, 1, 2]
    assert_whole(barrier, arrive)


def test_a_fault_between_opening_and_waking(barrier, arrive, fault):
    parties = arrive(2)
    fault.strike("barrier.changed", opening(barrier), "b.wait()")
    assert [party.result() for party in parties] == [0, 1]
    assert_whole(barrier, arrive)


@pytest.mark.parametrize(("step", "call"), [("changed", "abort"), ("changed", "reset"), ("resetting", "reset")])
def test_a_fault_in_abort_or_reset(barrier, arrive, fault, step, call):
    parties = arrive(2)
    victim = fault.strike(f"barrier.{step}", opening(barrier), f"b.{call}()")
    assert [party.result() for party in parties] == ["broken"] * 2
    barrier.reset()
    assert_whole(barrier, arrive)
    victim.resume()
    victim.wait()
    assert_whole(barrier, arrive)
