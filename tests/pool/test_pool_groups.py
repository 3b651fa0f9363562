"""Tasks that run inside a lock's group."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import PATIENCE, wait_for_holders, wait_for_waiters, wait_until
from pool_jobs import echo, wait_for

import shmlock


def members(lock):
    return lock.member_counts()


@pytest.fixture
def lock(name):
    return shmlock.GroupLock(name, groups=["build", "run"])


def test_a_task_sees_only_its_own_group(new_pool, lock):
    pool = new_pool(3)
    groups = [number // 3 % 2 for number in range(120)]
    tasks = [pool.schedule(members, [lock], group=lock.group(group)) for group in groups]
    assert all(task.result()[group] and not task.result()[1 - group] for group, task in zip(groups, tasks, strict=True))
    assert lock.member_counts() == [0, 0]


def build_past_a_rival(pool, lock):
    rival = pool.schedule(members, [lock], group=lock.group("run"))
    wait_for_waiters(lock.name)
    while lock_is_open_to_newcomers(pool, lock):
        pass
    assert pool.schedule(members, [lock], group=lock.group("build")).result(PATIENCE) == [2, 0]
    return rival


def test_a_task_barges_while_its_submitter_is_inside(pool, lock):
    with lock.group("build"):
        rival = build_past_a_rival(pool, lock)
    assert rival.result(PATIENCE) == [0, 1]


def test_a_task_barges_while_its_submitter_shares_the_hold_with_a_job(pool, lock):
    pool.submit(echo).result()  # so that no worker inherits the pipe
    reader, writer = os.pipe()
    with ThreadPoolExecutor() as threads, open(reader) as stdin, open(writer, "w"):
        threads.submit(shmlock.run, lock.group("build"), ["cat"], stdin=stdin)
        wait_until(lambda: {one.pid for one in shmlock.inspect(lock.name).holders} - {os.getpid()})
        rival = build_past_a_rival(pool, lock)
    assert rival.result(PATIENCE) == [0, 1]


def try_to_build(lock):
    if entered := lock.acquire("build", blocking=False):
        lock.release("build")
    return entered


def lock_is_open_to_newcomers(pool, lock):
    return pool.submit(try_to_build, lock).result()


def test_a_task_waits_its_turn_when_the_submitter_is_outside(new_pool, lock, go):
    pool = new_pool(3)
    pool.schedule(wait_for, [go], group=lock.group("build"))
    wait_for_holders(lock.name)
    pool.schedule(echo, group=lock.group("run"))
    wait_for_waiters(lock.name)
    while lock_is_open_to_newcomers(pool, lock):
        pass
    late = pool.schedule(members, [lock], group=lock.group("build"))
    wait_for_waiters(lock.name, 2)
    go.set()
    assert late.result(PATIENCE) == [1, 0]


def test_the_wait_for_the_group_has_its_own_timeout(pool, lock):
    with lock.group("run"):
        task = pool.schedule(echo, timeout=0.3, group=lock.group("build", timeout=0.5))
        with pytest.raises(shmlock.LockTimeout, match=str(os.getpid())):
            task.result(PATIENCE)


def test_a_private_lock_made_after_the_workers(pool):
    pool.submit(echo).result()
    lock = shmlock.GroupLock(2)
    assert pool.schedule(members, [lock], group=lock.group(1)).result() == [0, 1]
