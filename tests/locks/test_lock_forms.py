"""`with`, decorators, ExitStack and the special methods called by hand."""

import asyncio
import contextlib
import inspect
import time

import pytest
from company import BRIEFLY, Thread, only, run_async
from doors import NESTING, UNOWNED

import shmlock


def test_an_exception_leaves_a_block_as_an_ordinary_release(door, others):
    with pytest.raises(KeyError), door.plain:
        raise KeyError
    assert others.can_enter(door.rival)
    assert shmlock.inspect(door.name).abandoned is None


def test_a_hold_can_be_reused_and_shared_between_threads(door):
    hold = door.hold()

    def use():
        for _ in range(30):
            with hold:
                time.sleep(0)

    for thread in [Thread(use) for _ in range(3)]:
        thread.result()
    assert door.is_unused()
    assert shmlock.inspect(door.name).stats.acquisitions == 90


@pytest.mark.parametrize("form", ["plain", "timed"])
def test_a_decorated_function_runs_locked(door, others, form):
    @(door.plain if form == "plain" else door.hold(timeout=5))
    def divide(top, *, by):
        """Divides."""
        assert not others.can_enter(door.rival)
        return top / by

    assert door.is_unused()
    assert (divide.__name__, divide.__doc__, str(inspect.signature(divide))) == ("divide", "Divides.", "(top, *, by)")
    assert divide(6, by=3) == 2
    with pytest.raises(ZeroDivisionError):
        divide(1, by=0)
    assert door.is_unused()


def test_a_decorated_method_gets_its_instance(door):
    class Account:
        @door.plain
        def itself(self):
            return self

    account = Account()
    assert account.itself() is account


def test_a_decorated_coroutine_runs_locked_across_its_awaits(door, others):
    @door.plain
    async def double(number):
        await asyncio.sleep(0)
        assert not others.can_enter(door.rival)
        return 2 * number

    assert inspect.iscoroutinefunction(double)
    call = double(4)
    assert door.is_unused()
    assert run_async(call) == 8
    assert door.is_unused()


def test_a_decorated_object_with_an_async_call_runs_locked():
    class Handler:
        async def __call__(self):
            return lock.locked()

    lock = shmlock.Lock()
    assert run_async(lock(Handler())()) is True


def test_decorated_bodies_do_not_run_past_the_timeout(door, others):
    async def body():
        pytest.fail("ran unlocked")

    others.holder(door.rival)
    with pytest.raises(shmlock.LockTimeout):
        door.hold(timeout=0)(pytest.fail)("ran unlocked")
    with pytest.raises(shmlock.LockTimeout):
        run_async(door.hold(timeout=BRIEFLY)(body)())


def test_what_would_run_unlocked_is_not_decorated(door):
    def generator():
        yield

    async def async_generator():
        yield

    for mistake in (generator, async_generator, 5):
        with pytest.raises(TypeError):
            door.plain(mistake)


def test_exit_stack(door, others):
    with contextlib.ExitStack() as stack:
        stack.enter_context(door.plain)
        later = stack.pop_all()
    assert not others.can_enter(door.rival)
    later.close()
    with pytest.raises(KeyError), contextlib.ExitStack() as stack:
        stack.enter_context(door.plain)
        raise KeyError
    with contextlib.ExitStack() as stack:
        door.acquire()
        stack.push(door.plain)
    assert door.is_unused()


def test_async_exit_stack(door, others):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(door.plain)
            assert not others.can_enter(door.rival)

    run_async(main())
    assert door.is_unused()


def test_special_methods_called_by_hand(door, others):
    subject = door.plain
    for _ in range(2):
        subject.__enter__()
        assert not others.can_enter(door.rival)
        assert not subject.__exit__(None, None, None)
        assert door.is_unused()
    with pytest.raises(shmlock.NotHeldError):
        subject.__exit__(None, None, None)


def test_special_methods_that_are_kept_and_reused(door):
    subject = door.plain
    enter, leave = subject.__enter__, subject.__exit__
    for _ in range(3):
        enter()
        assert not door.is_unused()
        leave(None, None, None)
        assert door.is_unused()


def test_merely_looking_at_exit_releases_nothing(door, others):
    subject = door.plain
    assert hasattr(subject, "__exit__")
    subject.__enter__()
    with pytest.raises(ZeroDivisionError):
        print(subject.__exit__, 1 / 0)
    assert not others.can_enter(door.rival)
    door.release()


def test_a_block_may_release_and_acquire_again(door, others):
    with door.plain:
        door.release()
        assert others.can_enter(door.rival)
        door.acquire()
    assert door.is_unused()


def test_a_block_that_was_released_early_says_so(door):
    with pytest.raises(shmlock.NotHeldError), door.plain:
        door.release()
    assert door.visit()


def test_a_suspended_generator_holds_until_it_is_closed(door, others):
    def generator():
        with door.plain:
            yield

    suspended = generator()
    next(suspended)
    assert not others.can_enter(door.rival)
    Thread(suspended.close).result()
    assert door.is_unused()


@only(*NESTING)
def test_an_exception_leaves_only_the_inner_of_two_blocks(door, others):
    with door.plain:
        with pytest.raises(KeyError), door.plain:
            raise KeyError
        assert not others.can_enter(door.rival)
    assert door.is_unused()


@only(*UNOWNED)
def test_a_block_can_be_entered_by_hand_in_one_thread_and_left_in_another(door):
    subject = door.plain
    Thread(subject.__enter__).result()
    subject.__exit__(None, None, None)
    assert door.is_unused()


def test_every_statement_lets_go_of_its_lock(children):
    """From 3.12 on, an object made in memory that the debug allocator has filled may be immortal."""
    program = children.python(
        """
        lock = shmlock.Lock()
        before = sys.getrefcount(lock)
        exits = [lock.__exit__ for _ in range(1000)]
        del exits
        print(sys.getrefcount(lock) - before)
        """,
        env={"PYTHONMALLOC": "debug"},
    )
    assert program.read_line() == "0"


def test_a_plain_subclass_hides_no_override_of_a_later_base():
    calls = []

    class Plain(shmlock.Lock):
        pass

    class Traced(shmlock.Lock):
        def __enter__(self):
            calls.append("enter")
            return super().__enter__()

        def acquire(self):
            calls.append("acquire")
            return super().acquire()

    class Both(Plain, Traced):
        pass

    lock = Both()
    with lock:
        pass
    lock.acquire()
    lock.release()
    assert calls == ["enter", "acquire"]
