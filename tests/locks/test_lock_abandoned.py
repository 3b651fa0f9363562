"""The abandoned mark, and `repair=`."""

import signal
import time

import pytest
from company import Thread, only, run_async
from doors import MARKING, NESTING, REPAIRABLE, Door
from harness import PATIENCE, wait_for_waiters, wait_until

import shmlock


@only(*MARKING)
def test_the_mark_stays_for_everyone_until_a_holder_clears_it(door, others, children):
    assert door.lock.abandoned is None
    began = time.time()
    holder = others.dead_holder(door)
    record = door.lock.abandoned
    assert record.pid == holder.pid
    assert record.group == {"group": 0, "write": "write"}.get(door.kind)
    assert began - 1 < record.held_since < time.time() + 1
    assert door.visit()
    assert children.fork(lambda: door.lock.abandoned.pid).result() == holder.pid
    with pytest.raises(shmlock.NotHeldError):
        door.lock.mark_repaired()
    with door.plain:
        assert door.lock.abandoned.pid == holder.pid
        door.lock.mark_repaired()
        assert door.lock.abandoned is None
    assert children.fork(lambda: door.lock.abandoned).result() is None
    assert others.dead_holder(door).pid == door.lock.abandoned.pid


@only("group")
def test_marking_repaired_spares_a_death_that_the_holder_has_not_seen(door, others, children):
    others.dead_holder(door)
    with door.plain:
        assert door.lock.abandoned
        unseen = others.dead_holder(door)
        assert children.fork(lambda: door.lock.abandoned.pid).result() == unseen.pid
        door.lock.mark_repaired()
        assert door.lock.abandoned.pid == unseen.pid
        door.lock.mark_repaired()
        assert door.lock.abandoned is None


@only(*REPAIRABLE)
def test_repair_runs_once_alone_and_before_the_body(door, others):
    calls = []

    def repair(record):
        calls.append((record.pid, others.can_enter(door), others.can_enter(door.rival)))

    mending = door.reopened(repair=repair)
    assert mending.visit()
    assert not calls
    holder = others.dead_holder(door.writer)
    if door.kind == "group":  # a newcomer to the dead one's group does not look at each entry
        assert door.lock.abandoned
    with mending.plain:
        assert calls == [(holder.pid, False, False)]
        assert door.lock.abandoned is None
        assert others.can_enter(door) == (door.kind in ("read", "group"))
        assert not others.can_enter(door.rival)
    assert mending.visit()
    assert len(calls) == 1
    assert door.is_unused()


@only(*REPAIRABLE)
def test_a_repair_that_raises_leaves_the_mark_and_no_hold(door, others):
    holder = others.dead_holder(door.writer)
    failing = door.reopened(repair=lambda record: 1 / 0)
    with pytest.raises(ZeroDivisionError), failing.plain:
        pytest.fail("ran unrepaired")
    with pytest.raises(ZeroDivisionError):
        failing.acquire(False)
    with pytest.raises(ZeroDivisionError):
        run_async(failing.acquire_async())
    assert door.lock.abandoned.pid == holder.pid
    assert door.is_unused()


@only(*REPAIRABLE)
def test_a_death_in_repair_is_repaired_by_the_next(door, others, children):
    others.dead_holder(door.writer)
    repairer = children.fork(door.reopened(repair=lambda record: signal.raise_signal(signal.SIGKILL)).acquire)
    assert repairer.wait() == -signal.SIGKILL
    records = []
    assert door.reopened(repair=records.append).visit()
    assert [record.pid for record in records] == [repairer.pid]


@only(*REPAIRABLE)
def test_one_of_many_waiters_repairs_and_none_enters_before(door, others):
    repairs = []
    mending = door.reopened(repair=lambda record: (time.sleep(0.005), repairs.append(record)))

    def enter():
        with mending.plain:
            return len(repairs)

    holder = others.holder(door.writer if door.kind != "group" else door.rival)
    waiters = [Thread(enter) for _ in range(4)]
    wait_for_waiters(door.name, 4)
    holder.kill()
    assert [waiter.result() for waiter in waiters] == [1] * 4


@only(*REPAIRABLE)
def test_a_task_repairs_too(door, others):
    records = []

    async def main():
        async with door.reopened(repair=records.append).plain:
            return [record.pid for record in records]

    holder = others.dead_holder(door.writer)
    assert run_async(main()) == [holder.pid]
    assert door.is_unused()


@only(*NESTING)
def test_re_entry_never_repairs(door, others):
    others.dead_holder(door.writer)
    with door.plain, door.reopened(repair=pytest.fail).plain:
        assert door.lock.abandoned


@only(*NESTING)
def test_a_repair_may_enter_its_own_lock(door, others):
    entries = []
    mending = door.reopened(repair=lambda record: entries.append((mending.visit(), mending.writer.visit())))
    others.dead_holder(door.writer)
    assert mending.visit()
    assert entries == [(True, True)]
    assert door.is_unused()


@only("read", "group")
def test_a_repair_waits_for_those_who_are_inside(door, others):
    others.dead_holder(door.writer)
    member = others.holder(door)
    records = []
    mending = door.reopened(repair=records.append)
    assert not mending.visit()
    waiter = Thread(mending.visit, PATIENCE)
    wait_for_waiters(door.name)
    assert not records
    others.dismiss(member)
    assert waiter.result() and len(records) == 1


@only("group")
def test_a_newcomer_repairs_after_a_member_of_its_own_group(door, others):
    records = []
    mending = door.reopened(repair=records.append)
    assert mending.visit()
    holder = others.dead_holder(door)
    wait_until(lambda: mending.visit() and records)
    assert [record.pid for record in records] == [holder.pid]


@only("read")
def test_a_dead_reader_leaves_no_mark(door, others):
    others.dead_holder(door)
    assert door.lock.abandoned is None
    assert door.reopened(repair=pytest.fail).rival.visit()


@pytest.mark.parametrize("kind", REPAIRABLE)
def test_repair_must_be_a_plain_function(kind, name, others):
    async def repair(record):
        pass

    with pytest.raises(TypeError, match="repair"):
        Door.open(kind, name, repair="yes")
    door = Door.open(kind, name, repair=repair)
    others.dead_holder(door.reopened().writer)
    with pytest.raises(TypeError, match="plain function"):
        door.acquire()
    assert door.lock.abandoned and door.is_unused()
