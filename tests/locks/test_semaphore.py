"""What only a Semaphore does."""

import asyncio
import contextlib
import logging
import mmap
import signal
import threading
import time

import pytest
from company import BRIEFLY, Thread, run_async
from doors import Door
from harness import wait_for_holders, wait_until

import shmlock


@pytest.fixture
def three(name):
    return Door.open("semaphore", name, value=3)


def take_all(semaphore):
    with contextlib.ExitStack() as stack:
        return [tuple(stack.enter_context(semaphore.hold(timeout=0))) for _ in range(semaphore.value)]


@pytest.mark.parametrize("library", [shmlock, threading], ids=["shmlock", "threading"])
def test_as_a_bounded_semaphore(library):
    semaphore = library.BoundedSemaphore(3)
    assert [semaphore.acquire(False) for _ in range(4)] == [True, True, True, False]
    assert semaphore.acquire(timeout=BRIEFLY) is False
    Thread(semaphore.release).result()
    for count in (3, 0, -1):
        with pytest.raises(ValueError):
            semaphore.release(count)
    semaphore.release(n=2)
    with pytest.raises(ValueError):
        semaphore.release()
    assert [semaphore.acquire(False) for _ in range(4)] == [True, True, True, False]
    semaphore.release(3)


def test_value_is_from_1_to_4096(name):
    assert shmlock.BoundedSemaphore is shmlock.Semaphore
    assert shmlock.Semaphore().value == 1
    for value, error in ((0, ValueError), (-1, ValueError), (4097, ValueError), (2.0, TypeError), ("2", TypeError)):
        with pytest.raises(error, match="value"):
            shmlock.Semaphore(name, value)
    largest = shmlock.Semaphore(name, 4096)
    assert take_all(largest) == [(index, False) for index in range(4096)]
    assert largest.get_value() == 4096


def test_the_lowest_free_permit_is_given(three, others):
    holders = [others.holder(three) for _ in range(2)]
    with three.lock as permit:
        assert (permit.index, permit.abandoned) == (2, False)
        assert three.lock.locked() and three.lock.get_value() == 0
    others.dismiss(holders[0])
    with three.lock as first, three.lock as second:
        assert (first.index, second.index) == (0, 2)


def test_a_block_gives_back_its_own_permit(three):
    def use():
        with three.lock as permit:
            yield permit.index

    blocks = [use() for _ in range(3)]
    assert [next(block) for block in blocks] == [0, 1, 2]
    blocks[1].close()
    assert next(use()) == 1


def test_a_release_from_another_thread_spares_the_permit_of_a_block(three):
    with three.lock as permit:
        three.acquire()
        Thread(three.release).result()
        assert [one.group for one in shmlock.inspect(three.name).holders] == [permit.index]


def test_a_release_inside_a_block_gives_back_the_permit_that_was_acquired(three):
    three.acquire()
    with three.lock as permit:
        three.release()
        assert [one.group for one in shmlock.inspect(three.name).holders] == [permit.index]


def test_a_process_releases_only_its_own(three, others):
    others.holder(three)
    three.acquire()
    with pytest.raises(shmlock.NotHeldError):
        three.lock.release(2)
    assert three.lock.get_value() == 1
    three.release()


def test_no_permit_is_held_twice(three, children):
    owners = mmap.mmap(-1, 3)

    def work(number):
        for _ in range(60):
            with three.lock as permit:
                owners[permit.index] = number
                time.sleep(0.0001)
                assert owners[permit.index] == number
                yield permit.index

    workers = [children.fork(lambda number: set(work(number)), number) for number in range(6)]
    assert set().union(*(worker.result() for worker in workers)) <= {0, 1, 2}
    assert three.lock.get_value() == 3


def test_tasks_get_numbered_permits(three):
    async def work():
        async with three.lock as permit:
            await asyncio.sleep(0.001)
            return permit.index

    async def main():
        return await asyncio.gather(*(work() for _ in range(9)))

    indexes = run_async(main())
    assert indexes[:3] == [0, 1, 2] and set(indexes) == {0, 1, 2}


def test_releasing_several_lets_as_many_in(three, others):
    assert all(three.acquire() for _ in range(3))
    for _ in range(3):
        others.next_holder(three)
    three.lock.release(2)
    wait_until(lambda: len(shmlock.inspect(three.name).waiters) == 1)
    wait_for_holders(three.name, 3)
    three.release()


def test_a_dead_process_gives_back_every_permit_marked_for_its_next_owner(three, others, children):
    survivor = others.holder(three)
    assert children.fork(lambda: three.acquire() and three.acquire()).result()
    assert three.lock.get_value() == 2
    others.dismiss(survivor)
    assert take_all(three.lock) == [(0, False), (1, True), (2, True)]
    assert take_all(three.lock) == [(0, False), (1, False), (2, False)]


def test_a_waiter_gets_a_dead_holders_permit_while_the_others_live(three, others):
    def enter(door):
        with door.lock as permit:
            return tuple(permit)

    holders = [others.holder(three) for _ in range(3)]
    waiter = others.waiter(three, enter)
    holders[2].kill()
    assert waiter.result() == (2, True)


@pytest.mark.parametrize("step", ["permit.taken", "permit.returning"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fault_while_a_permit_changes_hands_neither_loses_nor_doubles_it(three, stepping, step, number):
    code = """
    semaphore = shmlock.Semaphore(sys.argv[1])
    arm(*sys.argv[2:])
    with semaphore:
        pass
    """
    victim = stepping(code, three.name, step, int(number))
    if number == signal.SIGSTOP:
        wait_until(victim.is_stopped)
        with three.lock as first, three.lock as second:
            assert (first.index, second.index) == (1, 2)
            assert not three.visit(BRIEFLY)
        victim.resume()
    assert victim.wait() == (0 if number == signal.SIGSTOP else -number)
    assert sorted(take_all(three.lock)) == [(0, False), (1, False), (2, False)]


def test_a_permit_stays_abandoned_if_ctrl_c_lands_while_the_death_is_logged(name, children):
    def be_interrupted():
        logging.getLogger("shmlock").addFilter(lambda record: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt), semaphore:
            pytest.fail("no death was logged")

    semaphore = shmlock.Semaphore(name)
    assert children.fork(semaphore.acquire).result()
    children.fork(be_interrupted).result()
    with semaphore as permit:
        assert permit.abandoned


def test_a_bare_exit_leaves_the_permit_of_a_running_block():
    gpus = shmlock.Semaphore(3)
    with gpus:
        entered = gpus.__enter__()  # as a subclass's methods do
        with gpus:
            gpus.__exit__(None, None, None)
            with gpus as next_one:
                assert next_one == entered


@pytest.mark.parametrize("way", [lambda gpus: gpus, lambda gpus: gpus.hold()], ids=["itself", "hold"])
@pytest.mark.parametrize("is_async", [False, True])
def test_each_exit_stack_gives_back_its_own_permit(way, is_async):
    async def close_the_middle_one():
        subject, stacks = way(gpus), [contextlib.AsyncExitStack() for _ in range(3)]
        for stack in stacks:
            await stack.enter_async_context(subject) if is_async else stack.enter_context(subject)
        await stacks[1].aclose()
        with gpus as next_one:
            assert next_one.index == 1
        for stack in stacks:
            await stack.aclose()

    gpus = shmlock.Semaphore(3)
    asyncio.run(close_the_middle_one())
    assert gpus.get_value() == 3
