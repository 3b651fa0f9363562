import ctypes
import faulthandler
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time

import pytest
from harness import PATIENCE, SHM, path_of, pause_for_ever, wait_for_waiters, wait_until
from line_signals import each_line, either_signal, let_finish

import shmlock


class Log:
    """What the tasks did, in a file."""

    def __init__(self, path):
        self.path = path
        self.clear()

    def clear(self):
        self.path.write_text("")

    def __call__(self, word):
        with self.path.open("a") as file:
            print(word, file=file)

    def words(self):
        return self.path.read_text().split()


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


@pytest.fixture
def executor(name):
    executor = shmlock.OrderedExecutor(name)
    yield executor
    assert executor.closed or executor.shutdown(timeout=PATIENCE)


def fail(error_type=KeyError):
    raise error_type("task failed")


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


class Unloadable:
    def __reduce__(self):
        return fail, (ImportError,)

    def __call__(self):
        pass


async def coroutine_function():
    pass


def outcome(wait, *args):
    try:
        return wait(*args)
    except Exception as error:
        return type(error)


def state(executor):
    return shmlock.inspect(executor.name).state


def wait_for_state(executor, **wanted):
    wait_until(lambda: wanted.items() <= state(executor).items())


def wait_for_watchers(executor, count):
    wait_until(lambda: sum(one.group == "wait" for one in shmlock.inspect(executor.name).waiters) == count)


def test_tasks_of_many_submitters_run_once_each_in_id_order(executor, children, log):
    def submit(who):
        return {executor.submit(log, word=f"{who}.{turn}"): f"{who}.{turn}" for turn in range(100)}

    executor.start()
    executor.start()
    submitted = [child.result() for child in [children.fork(submit, who) for who in range(4)]]
    assert all(list(one) == sorted(one) for one in submitted)
    words = {task: word for one in submitted for task, word in one.items()}
    assert executor.wait_all(PATIENCE) and all(executor.wait_for(task, 0) for task in words)
    assert log.words() == [words[task] for task in range(1, 401)]


def test_an_unrelated_program_serves_and_a_spawned_one_submits(executor, children):
    server = children.python("shmlock.OrderedExecutor(sys.argv[1]).serve(); print('served')", executor.name)
    submitter = multiprocessing.get_context("spawn").Process(target=executor.submit, args=(print, "hello"))
    submitter.start()
    submitter.join()
    assert server.read_line() == "hello"
    assert executor.shutdown(timeout=PATIENCE) and server.read_line() == "served"


def test_a_runner_stands_by_until_the_first_dies_idle_which_fails_nothing(executor, children, log):
    first = children.fork(executor.serve)
    assert executor.wait_for(executor.submit(log, "a"), PATIENCE)
    second = children.fork(executor.serve)
    wait_until(lambda: second.pid in [one.pid for one in shmlock.inspect(executor.name).waiters])
    first.stop()
    task = executor.submit(log, "b")
    assert not executor.wait_for(task, 0.1) and not executor.wait_all(0) and executor.error is None
    first.kill()
    assert executor.wait_for(task, PATIENCE) and log.words() == ["a", "b"] and executor.error is None


@pytest.mark.parametrize(
    ("task", "error_type", "exitcode"),
    [
        ((fail,), KeyError, None),
        ((Unloadable(),), ImportError, None),
        ((exec, "raise ValueError(lambda: 0)"), shmlock.RemoteError, None),
        ((coroutine_function,), TypeError, None),
        ((sys.exit, 0), RuntimeError, None),
        ((fail, KeyboardInterrupt), RuntimeError, None),
        ((os._exit, 0), shmlock.WorkerDied, 0),
        ((signal.raise_signal, signal.SIGKILL), shmlock.WorkerDied, -signal.SIGKILL),
        ((segfault,), shmlock.WorkerDied, -signal.SIGSEGV),
    ],
)
def test_the_first_failure_sticks_and_drops_all_pending_tasks(executor, children, log, task, error_type, exitcode):
    done, failed, dropped = executor.submit(log, "before"), executor.submit(*task), executor.submit(log, "dropped")
    executor.submit(fail, ZeroDivisionError)
    waits = [(executor.wait_for, failed), (executor.wait_for, dropped), (executor.wait_all,)]
    waiters = [children.fork(outcome, *wait) for wait in waits]
    wait_for_watchers(executor, 3)
    pid = executor.start()
    assert all(issubclass(waiter.result(), error_type) for waiter in waiters)
    assert children.fork(lambda: getattr(executor.error, "exitcode", None)).result() is None
    for call in [*waits, (executor.submit, log, "refused")]:
        with pytest.raises(error_type):
            call[0](*call[1:])
    assert isinstance(executor.error, error_type) and state(executor)["error"] and "failed" in repr(executor)
    if exitcode is not None:
        assert executor.error.pid == pid
        wait_until(lambda: executor.error.exitcode == exitcode)

    executor.start()
    executor.clear_error()
    assert executor.error is None and state(executor)["error"] is None and executor.wait_all(0)
    after = executor.submit(log, "after")
    assert after > dropped and executor.wait_for(after, PATIENCE) and executor.wait_for(done, 0)
    for wait in waits[:2]:
        assert issubclass(outcome(*wait), error_type)
    assert log.words() == ["before", "after"]


def test_the_error_has_the_tasks_traceback(executor):
    pid = executor.start()
    with pytest.raises(KeyError) as raised:
        executor.wait_for(executor.submit(fail))
    assert f"in process {pid}" in str(raised.value.__cause__) and "in fail" in str(raised.value.__cause__)


def test_a_standby_runner_runs_nothing_that_followed_a_death(executor, children, log):
    first = children.fork(executor.serve)
    executor.submit(pause_for_ever)
    executor.submit(log, "dropped")
    wait_for_state(executor, submitted=2, finished=0, pending=1, running=True, shut_down=False, error=None)
    children.fork(executor.serve)
    wait_for_waiters(executor.name)
    first.kill()
    wait_for_watchers(executor, 1)
    assert (type(executor.error), executor.error.pid) == (shmlock.WorkerDied, first.pid)
    executor.clear_error()
    assert executor.wait_for(executor.submit(log, "after"), PATIENCE) and log.words() == ["after"]


def test_a_waiter_that_slept_through_the_failure_and_its_clearing_raises_it(executor, children, log):
    executor.submit(fail)
    task = executor.submit(log, "dropped")
    waiters = [children.fork(outcome, executor.wait_for, task), children.fork(outcome, executor.wait_all)]
    wait_for_watchers(executor, 2)
    for waiter in waiters:
        waiter.stop()
    executor.start()
    wait_until(lambda: executor.error)
    executor.clear_error()
    assert executor.wait_for(executor.submit(log, "after"), PATIENCE)
    assert [let_finish(waiter) for waiter in waiters] == [KeyError, KeyError]


def test_no_wake_up_but_its_tasks_end_ends_a_wait(executor, children):
    may_end = shmlock.Event()
    for _ in range(20):
        executor.submit(time.sleep, 0.001)
    last = executor.submit(may_end.wait)
    signal.signal(signal.SIGWINCH, lambda *_: None)
    waiters = [children.fork(executor.wait_for, last), children.fork(executor.wait_all)]
    signal.signal(signal.SIGWINCH, signal.SIG_DFL)
    wait_for_watchers(executor, 2)
    executor.start()
    while not executor.wait_for(last - 1, 0.002):
        for waiter in waiters:
            waiter.send_signal(signal.SIGWINCH)
    executor.clear_error()
    assert not executor.shutdown(wait=False)
    assert not executor.wait_for(last, 1.1) and not any(waiter.has_ended() for waiter in waiters)
    may_end.set()
    assert [waiter.result() for waiter in waiters] == [True, True]


def test_old_dropped_ids_never_read_as_done(executor):
    executor.start()
    pairs = []
    for _ in range(20):
        pairs.append((executor.submit(int), executor.submit(fail)))
        assert outcome(executor.wait_all) is KeyError
        executor.clear_error()
    assert all(executor.wait_for(done, 0) for done, _ in pairs)
    assert [outcome(executor.wait_for, failed) is KeyError for _, failed in pairs] == [False] * 4 + [True] * 16
    with pytest.raises(shmlock.ShmLockError, match="dropped"):
        executor.wait_for(pairs[0][1])


def test_bad_input_changes_nothing(executor):
    task = executor.submit(int)
    assert [outcome(executor.wait_for, one) for one in (0, -1, task + 1, 2**80)] == [ValueError] * 4
    assert outcome(executor.wait_for, "1") is outcome(executor.submit, 3) is TypeError
    assert outcome(executor.submit, print, threading.Lock()) is outcome(executor.shutdown, True, "1") is TypeError
    assert executor.submit(int) == task + 1
    executor.close()
    assert outcome(executor.start) is outcome(executor.submit, int) is shmlock.ClosedError


def test_shutdown_runs_what_is_pending_and_ends_every_runner(executor, children, log):
    for word in "abc":
        executor.submit(log, word)
    assert executor.shutdown(wait=False)
    assert children.fork(outcome, executor.submit, int).result() is shmlock.ShutDown
    pids = [executor.start(), executor.start()]
    assert executor.shutdown() and log.words() == list("abc")
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_a_task_may_submit_and_shut_down_but_not_wait_for_its_successor(executor, log):
    executor.submit(executor.submit, log, "nested")
    executor.submit(executor.wait_for, 1)
    executor.submit(executor.shutdown)
    executor.serve()
    assert log.words() == ["nested"] and executor.error is None
    for method in ("wait_all", "serve"):
        private = shmlock.OrderedExecutor()
        private.submit(getattr(private, method))
        private.shutdown()
        private.serve()
        assert isinstance(private.error, shmlock.DeadlockError)


def test_a_started_runner_ends_with_its_parent(executor, children):
    parent = children.fork(lambda: (executor.start(), pause_for_ever()))
    task = executor.submit(pause_for_ever)
    wait_for_state(executor, running=True)
    parent.kill()
    assert outcome(executor.wait_for, task, PATIENCE) is shmlock.WorkerDied


def test_an_exit_without_shutdown_leaves_no_runner_and_no_segment(children):
    program = children.python("e = shmlock.OrderedExecutor(); print(e.start()); e.wait_for(e.submit(int))")
    pid = int(program.read_line())
    assert program.wait() == 0
    assert not os.path.exists(f"/proc/{pid}") and not list(SHM.glob(f"shmlock.private-{program.pid}-*"))


def test_timeouts_end_while_a_submitter_is_stopped_inside_the_guard(executor, stepping):
    task = executor.submit(int)
    code = "e = shmlock.OrderedExecutor(sys.argv[1]); arm('put.copied', signal.SIGSTOP); e.submit(int)"
    submitter = stepping(code, executor.name)
    wait_until(submitter.is_stopped)
    executor.start()
    assert not executor.wait_for(task, 0.05) and not executor.wait_all(0.05) and executor.error is None
    assert submitter.pid in [one.pid for one in shmlock.inspect(executor.name).holders]
    submitter.kill()
    assert executor.wait_for(executor.submit(int), PATIENCE) and executor.wait_for(task, 0)
    with pytest.raises(shmlock.ShmLockError, match="did not finish"):
        executor.wait_for(task + 1)


@pytest.mark.parametrize(("task", "error_type"), [((fail,), KeyError), ((os._exit, 1), shmlock.WorkerDied)])
def test_tasks_and_the_error_outlast_their_users_but_a_shutdown_does_not(name, children, task, error_type):
    def first_run():
        executor = shmlock.OrderedExecutor(name)
        executor.submit(*task)
        executor.shutdown()

    def second_run():
        executor = shmlock.OrderedExecutor(name)
        executor.shutdown()
        executor.serve()

    children.fork(first_run).result()
    children.fork(second_run).wait()
    executor = shmlock.OrderedExecutor(name)
    assert type(executor.error) is error_type
    executor.clear_error()
    assert executor.submit(int) == 2
    executor.shutdown()
    executor.serve()
    executor.close()
    assert not path_of(name).exists()


@either_signal
def test_a_submitter_halted_anywhere_leaves_its_task_whole_or_absent(executor, children, log, number):
    executor.start()
    for halt_in in each_line(children, number, at_least=10):
        before = executor.submit(log, "before")
        submitter = halt_in(executor.submit, log, "halted")
        assert executor.wait_all(PATIENCE)
        returned = let_finish(submitter)
        after = executor.submit(log, "after")
        assert executor.wait_all(PATIENCE)
        ran = [task for task in range(before + 1, after) if outcome(executor.wait_for, task, 0) is True]
        assert log.words() == ["before", *["halted"] * len(ran), "after"] and returned in (None, *ran)
        log.clear()


def test_a_submit_that_overlaps_a_failure_and_its_clearing_runs_only_if_it_says_so(executor, children, log):
    executor.start()
    may_fail = shmlock.Event()
    for halt_in in each_line(children, signal.SIGSTOP, at_least=10):
        may_fail.clear()
        executor.submit(may_fail.wait)
        failed = executor.submit(fail)
        submitter = halt_in(outcome, executor.submit, log, "late")
        may_fail.set()
        assert outcome(executor.wait_for, failed, PATIENCE) is KeyError
        holds_the_books = submitter.pid in [one.pid for one in shmlock.inspect(executor.name).holders]
        clearer = children.fork(executor.clear_error)
        wait_until(lambda: clearer.has_ended() or holds_the_books)  # noqa: B023
        task = let_finish(submitter)
        clearer.result()
        assert executor.wait_for(executor.submit(int), PATIENCE)
        ran = task is not KeyError and outcome(executor.wait_for, task, 0) is True
        assert log.words() == ["late"] * ran and not (ran and holds_the_books)
        log.clear()


@either_signal
def test_a_runner_halted_anywhere_runs_no_task_twice_or_after_a_failure(children, log, number):
    seen = set()
    for halt_in in each_line(children, number, at_least=60):
        executor = shmlock.OrderedExecutor()
        tasks = [executor.submit(log, "a"), executor.submit(fail), executor.submit(log, "dropped")]
        executor.shutdown()
        runner = halt_in(executor.serve)
        meanwhile = [outcome(executor.wait_for, task, 0) for task in tasks]
        let_finish(runner)
        executor.serve()
        error_type = type(executor.error)
        executor.clear_error()
        executor.serve()
        outcomes = [outcome(executor.wait_for, task, 0) for task in tasks]
        assert outcomes[1:] == [error_type] * 2
        assert all(early in (False, late) for early, late in zip(meanwhile, outcomes, strict=True))
        seen.add((*outcomes[:2], *log.words()))
        log.clear()
    died = shmlock.WorkerDied
    deaths = {(died, died), (died, died, "a"), (True, died, "a")} if number == signal.SIGKILL else set()
    assert seen == {(True, KeyError, "a"), *deaths}


def test_a_task_that_a_half_reaped_runner_had_fetched_still_runs_first(executor, stepping, log):
    _, last = executor.submit(log, "a"), executor.submit(log, "b")
    code = "e = shmlock.OrderedExecutor(sys.argv[1]); arm('get.done', signal.SIGKILL); e.serve()"
    assert stepping(code, executor.name).wait() == -signal.SIGKILL
    # It has freed the gate but not the task, and keeps the next runner's first patrol out.
    reaper = stepping("arm('reap.released', signal.SIGSTOP); shmlock.recover(sys.argv[1])", executor.name)
    wait_until(reaper.is_stopped)
    runner = executor.start()
    wait_until(lambda: runner in [one.pid for one in shmlock.inspect(executor.name).holders])
    assert not executor.wait_for(last, 0.05)
    reaper.kill()
    assert executor.wait_for(last, PATIENCE) and log.words() == ["a", "b"]


def test_runners_that_die_fetching_a_task_pass_it_on_and_the_third_makes_it_a_failure(executor, stepping, log):
    def die_fetching():
        code = "e = shmlock.OrderedExecutor(sys.argv[1]); arm('get.done', signal.SIGKILL); e.serve()"
        assert stepping(code, executor.name).wait() == -signal.SIGKILL

    first, second = executor.submit(log, "a"), executor.submit(log, "b")
    for _ in range(3):
        die_fetching()
        assert executor.error is None
    executor.start()
    for task in (first, second):
        with pytest.raises(shmlock.ShmLockError, match="Three runners"):
            executor.wait_for(task, PATIENCE)
    executor.clear_error()
    assert executor.wait_for(executor.submit(log, "after"), PATIENCE) and log.words() == ["after"]


@either_signal
@pytest.mark.parametrize("party", ["clearer", "waiter"])
def test_a_clearer_or_a_waiter_halted_anywhere_revives_no_task_and_fails_no_new_one(children, log, number, party):
    for halt_in in each_line(children, number, at_least=40):
        executor = shmlock.OrderedExecutor()
        executor.submit(*((fail,) if party == "clearer" else (os._exit, 1)))
        dropped = executor.submit(log, "dropped")
        runner = children.fork(executor.serve)
        if party == "clearer":
            error_type = outcome(executor.wait_all, PATIENCE)
            runner.kill()
            halted = halt_in(executor.clear_error)
            assert type(executor.error) in (error_type, type(None))
            assert outcome(executor.wait_for, dropped, 0) is error_type
            let_finish(halted)
        else:
            runner.wait()  # so the waiter is the one to notice the death
            error_type = shmlock.WorkerDied
            halted = halt_in(outcome, executor.wait_for, dropped)
        executor.clear_error()
        runner = children.fork(executor.serve)
        executor.submit(log, "after")
        last = executor.submit(pause_for_ever)
        wait_for_state(executor, finished=last - 1, running=True, pending=0)
        assert let_finish(halted) in (None, error_type) and executor.error is None
        runner.kill()
        assert executor.error.pid == runner.pid and outcome(executor.wait_for, dropped, 0) is error_type
        executor.clear_error()
        assert log.words() == ["after"]
        log.clear()


def test_a_private_executor_pickles_without_its_runners():
    executor = shmlock.OrderedExecutor()
    executor.start()
    twin = pickle.loads(pickle.dumps(executor))
    assert twin.wait_for(twin.submit(len, bytes(5_000_000)), PATIENCE) and executor.shutdown()
