import contextlib
import faulthandler
import itertools
import math
import os
import pickle
import random
import signal
import sys
import threading
import time

import numpy
import psutil
import pytest
from harness import PATIENCE, ROOT, SHM, has_ended, pause_for_ever, wait_for_waiters, wait_until, with_shm
from line_signals import signal_at_line

import shmlock
from shmlock import Coordinator, Queue, QueueRunner, WorkerDied
from shmlock.workers import queue_runner
from shmlock.workers.feed import Feed


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = set(psutil.Process().children()), threading.active_count()
    yield
    assert (set(psutil.Process().children()), threading.active_count()) == before


def giving(items):
    return iter(items).__next__


def after(calls, action):
    """A producer that counts, and then does `action`."""
    counter = itertools.count()
    return lambda: number if (number := next(counter)) < calls else action()


def raising(error):
    def action(*_):
        raise error

    return action


def dying(number):
    return lambda: (faulthandler.disable(), signal.raise_signal(number))


def drain(queue):
    """The items, and the type of the error that came in place of the end."""
    items = []
    try:
        for item in queue:
            items.append(item)
    except pytest.fail.Exception:  # the test's deadline
        raise
    except BaseException as error:
        return items, type(error)
    return items, None


def pids(runner):
    return [cost.pid for cost in runner.costs()]


def test_each_producer_has_a_process_and_the_last_to_end_shuts_the_queue_down_once():
    shutters, may_end, indexes = shmlock.Journal(), shmlock.Event(), []

    class Watched(Queue):
        def shutdown(self, **options):
            shutters.append(os.getpid())
            super().shutdown(**options)

    def produce():
        if indexes == [2]:
            may_end.wait()
        return indexes[0], next(numbers), os.getpid()

    queue, numbers = Watched(2), iter(range(50))
    with QueueRunner(queue, [produce] * 3, initializer=indexes.append) as runner:
        items = [queue.get() for _ in range(100)]
        wait_until(lambda: shmlock.inspect(runner.name).state["ended"] == 2 and has_ended(*pids(runner)[:2]))
        assert not len(shutters) and not runner.join(0.01)
        may_end.set()
        items += queue
        assert runner.join() and runner.error is None and not runner.coordinator.should_stop()
    for index, pid in enumerate(pids(runner)):
        assert [item for item in items if item[0] == index] == [(index, number, pid) for number in range(50)]
    assert len({os.getpid(), *pids(runner)}) == 4
    shutters.follow(indexes.extend).extend()
    assert indexes == pids(runner)[2:]
    expected = {"queue": queue.name, "producers": 3, "ended": 3, "calls": 153, "error": None}
    assert shmlock.inspect(runner.name).state == expected and "ended" in repr(runner)


def test_producers_repeat_nobodys_random_numbers_unless_the_initializer_seeds_them():
    def draw():
        return random.random(), numpy.random.random()

    def draws(initializer):
        random.seed(1)
        numpy.random.seed(1)
        queue = Queue()
        with QueueRunner(queue, [giving(draw() for _ in "x")] * 3, initializer=initializer):
            return list(itertools.chain(*queue))

    assert len({*draws(None), *draw()}) == 8
    assert len(set(draws(lambda index: (random.seed(2), numpy.random.seed(2))))) == 2


@pytest.mark.parametrize(("maxsize", "most"), [(0, 16), (20, 20)])
def test_producers_pause_at_16_mib_on_an_unbounded_queue_alone(maxsize, most):
    queue = Queue(maxsize)
    with QueueRunner(queue, [lambda: bytes(2**20)]) as runner:
        wait_until(lambda: runner.costs()[0].calls == most + 1)
        wait_for_waiters(queue.name)
        assert queue.qsize() == most
        queue.get()
        wait_until(lambda: runner.costs()[0].calls == most + 2)


def test_stop_exceptions_may_be_chosen():
    queue = Queue()
    with QueueRunner(queue, [after(2, raising(KeyError()))], stop_exceptions=LookupError):
        assert drain(queue) == ([0, 1], None)


@pytest.mark.parametrize(
    ("action", "kept", "told"),
    [
        (raising(KeyError("bad")), KeyError, KeyError),
        (raising(KeyboardInterrupt()), KeyboardInterrupt, KeyboardInterrupt),
        (raising(shmlock.ShutDown("of another queue")), shmlock.ShutDown, shmlock.ShutDown),
        (raising(StopIteration()), StopIteration, RuntimeError),
        (raising(ValueError(threading.Lock())), shmlock.RemoteError, shmlock.RemoteError),
        (threading.Lock, TypeError, TypeError),
        (sys.exit, WorkerDied, WorkerDied),
        (lambda: os._exit(0), WorkerDied, WorkerDied),
        (dying(signal.SIGKILL), WorkerDied, WorkerDied),
        (dying(signal.SIGSEGV), WorkerDied, WorkerDied),
    ],
)
def test_a_failure_reaches_everyone_and_never_looks_like_the_end(action, kept, told):
    queue, coord, calls, other_waits = Queue(), Coordinator(), [], shmlock.Event()

    def fail_second():
        other_waits.set()
        wait_until(lambda: shmlock.inspect(queue.name).state["shut_down"])
        raise ZeroDivisionError

    runner = QueueRunner(queue, [after(3, lambda: other_waits.wait() and action()), fail_second], coord, ())
    runner.add_error_callback(calls.append)
    runner.add_error_callback(calls.append)
    with pytest.raises(kept), runner:
        assert [queue.get() for _ in range(3)] == [0, 1, 2]
        with pytest.raises(told):
            queue.get()
        assert drain(queue) == ([], told) and coord.should_stop()
    for join in (runner.join, coord.join):
        with pytest.raises(kept):
            join()
    assert [type(error) for error in (*calls, runner.error)] == [kept] * 3
    assert kept.__name__ in shmlock.inspect(runner.name).state["error"] or kept is shmlock.RemoteError
    if kept is WorkerDied:
        assert runner.error.pid == pids(runner)[0] and runner.error.exitcode in (0, -9, -11)
    else:
        assert f"in process {pids(runner)[0]}" in str(runner.error.__cause__)


def test_callbacks_may_be_cleared_come_late_or_raise(caplog):
    runner, calls = QueueRunner(Queue(), [raising(KeyError())]), []
    runner.add_error_callback(lambda error: calls.append("cleared"))
    runner.clear_error_callbacks()
    runner.add_error_callback(lambda error: runner.join())
    runner.add_error_callback(lambda error: runner.coordinator.join())
    runner.add_error_callback(lambda error: calls.append(runner.coordinator.should_stop()))
    with pytest.raises(KeyError):
        runner.start().join()
    runner.add_error_callback(lambda error: calls.append(type(error)))
    assert calls == [True, KeyError] and caplog.text.count("DeadlockError: ") == 2


def test_a_callback_does_not_wait_for_the_other_producers():
    may_end, other_waits = shmlock.Event(), shmlock.Event()
    producers = [lambda: other_waits.wait() and 1 / 0, lambda: other_waits.set() or may_end.wait()]
    runner = QueueRunner(Queue(), producers)
    runner.add_error_callback(lambda error: may_end.set())
    with pytest.raises(ZeroDivisionError):
        runner.start().join()


@pytest.mark.parametrize("error", [None, KeyError()])
def test_a_stop_from_another_process_reaches_blocked_producers_and_consumers(children, error):
    coord, full, empty, may_end = Coordinator(), Queue(1), Queue(), shmlock.Event()
    blocked = QueueRunner(full, [lambda: 7] * 2, coord).start()
    slow = QueueRunner(empty, [may_end.wait], coord).start()
    consumer = children.fork(drain, empty)
    wait_for_waiters(full.name, 2)
    wait_for_waiters(empty.name)
    children.fork(coord.request_stop, error).result()
    told = type(error) if error else None
    assert consumer.result() == ([], told)
    assert blocked.join(PATIENCE) and drain(full) == ([7], told)
    may_end.set()
    assert slow.join(PATIENCE)


def test_a_consumer_may_end_the_producers_by_shutting_the_queue_down():
    queue = Queue(1)
    runner = QueueRunner(queue, [int]).start(wait_for=PATIENCE)
    queue.shutdown(immediate=True)
    assert runner.join(PATIENCE)
    with pytest.raises(shmlock.ShutDown, match="new queue"):
        QueueRunner(queue, [int]).start()


@pytest.mark.parametrize(("maxsize", "queued"), [(1, 1), (0, 3)])
def test_start_waits_for_each_first_call_and_not_for_room(maxsize, queued):
    queue = Queue(maxsize)
    with QueueRunner(queue, [giving(time.sleep(0.02) for _ in "x")] * 3 + [giving(())]).start(math.inf) as runner:
        assert all(cost.calls >= 1 for cost in runner.costs()) and queue.qsize() == queued
        assert [cost.seconds >= 0.02 for cost in runner.costs()[:3]] == [True] * 3


@pytest.mark.parametrize(
    ("producer", "initializer", "error_type"),
    [
        (raising(KeyError()), None, KeyError),
        (int, raising(StopIteration()), StopIteration),
        (dying(signal.SIGKILL), None, WorkerDied),
    ],
)
def test_start_raises_a_first_calls_error(producer, initializer, error_type):
    runner = QueueRunner(Queue(), [producer], initializer=initializer)
    for call in (runner.start, runner.join):
        with pytest.raises(error_type):
            call(PATIENCE)


@pytest.mark.parametrize("halted", ["nobody", "producer", "supervisor"])
def test_start_times_out_and_the_block_ends_a_producer_that_never_returns(monkeypatch, halted):
    monkeypatch.setattr(queue_runner, "GRACE", 0.05)
    monkeypatch.setattr(queue_runner, "_SUPERVISOR_PATIENCE", 0.5)
    with QueueRunner(Queue(), [pause_for_ever]) as runner:
        with pytest.raises(TimeoutError, match=r"Producers \[0\]"):
            runner.start(wait_for=0.05)
        producer = psutil.Process(wait_until(lambda: pids(runner)[0]))
        if halted != "nobody":
            (producer if halted == "producer" else producer.parent()).suspend()
    wait_until(lambda: has_ended(producer.pid))
    assert drain(runner.queue) == ([], None)


def test_an_exception_in_the_block_reaches_the_other_consumers():
    queue, coord = Queue(1), Coordinator()
    with pytest.raises(KeyError), QueueRunner(queue, [int], coord).start(PATIENCE) as runner:
        raise KeyError
    assert drain(queue) == ([0], KeyError) and type(coord.error) is KeyError and runner.error is None


def test_a_fork_of_the_parent_may_consume_and_leave_the_block_but_not_join(children):
    def in_fork():
        queue.get()
        runner.__exit__(None, None, None)
        with pytest.raises(shmlock.ClosedError, match="coordinator"):
            runner.join()

    queue = Queue(1)
    with QueueRunner(queue, [int]) as runner:
        children.fork(in_fork).result()
        assert [queue.get() for _ in range(3)] == [0] * 3


def test_producers_outlive_the_thread_that_started_them_and_the_parents_handle(name):
    queue = Queue(name, 1)
    runner = QueueRunner(queue, [giving(range(5))])
    thread = threading.Thread(target=runner.start)
    thread.start()
    thread.join()
    queue.close()
    with runner:
        assert drain(Queue(name)) == (list(range(5)), None)


PROGRAM = """
    queue, coord = shmlock.Queue(sys.argv[1], 1), shmlock.Coordinator(sys.argv[2])
    runner = shmlock.QueueRunner(queue, [int, lambda: time.sleep(600)], coord).start()
    while not all(cost.pid for cost in runner.costs()):
        time.sleep(0.001)
    print(runner.name)
    try:
        sys.stdin.readline()
    except KeyboardInterrupt:
        pass
"""


def start_program(children, queue_name, coord_name):
    """The program, its supervisor, and its producers."""
    program = children.python(PROGRAM, queue_name, coord_name)
    assert program.read_line()
    (supervisor,) = psutil.Process(program.pid).children()
    return program, supervisor, supervisor.children()


ENDINGS = {
    "killed": lambda program: program.kill(),
    "group killed": lambda program: os.killpg(program.pid, signal.SIGKILL),
    "ctrl-c": lambda program: os.killpg(program.pid, signal.SIGINT),
    "exit": lambda program: program.write_line(),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_producers_end_with_their_parent_and_those_outside_are_told(new_name, children, ending):
    names = new_name(), new_name()
    program, supervisor, producers = start_program(children, *names)
    queue, coord = Queue(names[0]), Coordinator(names[1])
    ENDINGS[ending](program)
    with pytest.raises(WorkerDied):
        coord.join(PATIENCE)
    assert drain(queue)[1] is WorkerDied
    program.wait()
    wait_until(lambda: has_ended(supervisor.pid, *(one.pid for one in producers)))


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_same_program_runs_again(new_name, children, ending):
    names = new_name(), new_name()
    program, supervisor, _ = start_program(children, *names)
    ENDINGS[ending](program)
    program.wait()
    assert has_ended(supervisor.pid) or "killed" in ending
    wait_until(lambda: has_ended(supervisor.pid))
    assert not list(SHM.glob(f"shmlock.private-{program.pid}-*"))
    program, supervisor, _ = start_program(children, *names)
    queue = Queue(names[0])
    assert [queue.get() for _ in range(5)] == [0] * 5
    program.write_line()
    assert program.wait() == 0


@pytest.mark.parametrize("event", ["stop", "death"])
def test_a_stopped_parent_delays_neither_a_stop_nor_the_news_of_a_death(new_name, children, event):
    queue, coord = Queue(new_name(), 1), Coordinator(new_name())
    program, _, producers = start_program(children, queue.name, coord.name)
    wait_for_waiters(queue.name)
    program.stop()
    coord.request_stop() if event == "stop" else producers[1].kill()
    wait_until(lambda: shmlock.inspect(queue.name).state["shut_down"])  # with no producer running to do it
    assert drain(queue)[1] is (None if event == "stop" else WorkerDied)
    program.resume()
    program.write_line()
    assert program.wait() == 0


@pytest.mark.parametrize("is_watched", [True, False])
def test_when_all_its_processes_are_killed_consumers_are_told_and_the_next_run_is_not(new_name, children, is_watched):
    names = new_name(), new_name()
    program, supervisor, producers = start_program(children, *names)
    wait_for_waiters(names[0])
    handles = (Queue(names[0]), Coordinator(names[1])) if is_watched else None
    program.stop()
    supervisor.kill()
    program.kill()
    wait_until(lambda: has_ended(supervisor.pid, *(one.pid for one in producers)))
    queue, coord = handles or (Queue(names[0]), Coordinator(names[1]))
    if is_watched:
        assert shmlock.recover(names[0])  # whoever notices, the consumers are told
        assert drain(queue) == ([0], WorkerDied)
        with pytest.raises(WorkerDied):
            coord.join()
    else:
        assert coord.join()
        with QueueRunner(queue, [giving("ab")], coord):
            assert drain(queue) == ([0, "a", "b"], None)


def test_the_end_of_a_daemons_producer_hangs_up_on_nobody(children):
    def daemon():
        os.setpgid(0, os.getpgid(os.getppid()))  # a group's leader cannot start a session
        os.setsid()
        if not (helper := os.fork()):
            os.kill(os.getpid(), signal.SIGSTOP)
            os._exit(0)
        os.waitpid(helper, os.WUNTRACED)
        go = shmlock.Event()
        runner = QueueRunner(Queue(), [giving(())], initializer=lambda index: go.wait()).start()
        go.set()
        runner.join()
        os.kill(helper, signal.SIGCONT)
        return os.waitpid(helper, 0)[1]

    may_start = shmlock.Event()  # once this process has given it a group, as it does every child
    child = children.fork(lambda: may_start.wait() and daemon())
    may_start.set()
    assert child.result() == 0


def test_the_parent_stands_in_for_a_killed_supervisor():
    queue = Queue(1)
    runner = QueueRunner(queue, [int]).start(PATIENCE)
    supervisor = psutil.Process(pids(runner)[0]).parent()
    supervisor.kill()
    with pytest.raises(WorkerDied, match=f"{supervisor.pid} was killed by SIGKILL while it supervised"):
        runner.coordinator.join(PATIENCE)
    assert drain(queue) == ([0], WorkerDied)
    with pytest.raises(WorkerDied):
        runner.join()


def test_the_parent_passes_a_stop_on_for_a_stopped_supervisor():
    queue = Queue(1)
    with QueueRunner(queue, [int]).start(PATIENCE) as runner:
        supervisor = psutil.Process(pids(runner)[0]).parent()
        supervisor.suspend()
        wait_for_waiters(queue.name)
        runner.coordinator.request_stop()
        wait_until(lambda: has_ended(*pids(runner)))
        supervisor.resume()


def halted_runners(monkeypatch, party, number, last_call):
    """Yields a started runner, and whether it was halted, for each line that the party runs."""
    was_halted, supervise = shmlock.Event(), Feed.supervise

    def arm(*_):
        signal_at_line(line, number, was_halted.set)

    if party == "supervisor":
        monkeypatch.setattr(Feed, "supervise", lambda *arguments: arm() or supervise(*arguments))
    for line in itertools.count():  # noqa: B007
        was_halted.clear()
        initializer = arm if party == "producer" else None
        yield QueueRunner(Queue(), [after(2, raising(last_call()))], initializer=initializer).start(), was_halted
        if not was_halted.is_set():
            return


@pytest.mark.parametrize(
    ("party", "last_call"), [("producer", StopIteration), ("producer", KeyError), ("supervisor", StopIteration)]
)
def test_a_kill_anywhere_never_makes_missing_data_look_whole(monkeypatch, party, last_call):
    seen, calls = set(), []
    for runner, _ in halted_runners(monkeypatch, party, signal.SIGKILL, last_call):
        runner.add_error_callback(calls.append)
        items, told = drain(runner.queue)
        with contextlib.suppress(WorkerDied, KeyError):
            runner.join()
        errors = [type(error) for error in (runner.error, runner.coordinator.error, *calls) if error]
        # A consumer may notice the death of a supervisor that had nothing left to do.
        assert errors == [told] * 3 * bool(told) or (party, errors, items) == ("supervisor", [], [0, 1])
        seen.add((told, *items))
        calls.clear()
    whole = (KeyError if last_call is KeyError else None, 0, 1)
    assert {whole, (WorkerDied,)} <= seen <= {whole, (WorkerDied,), (WorkerDied, 0), (WorkerDied, 0, 1)}


def test_a_producer_stopped_anywhere_keeps_no_stop_from_the_consumers(monkeypatch):
    for runner, was_halted in halted_runners(monkeypatch, "producer", signal.SIGSTOP, StopIteration):
        pid = wait_until(lambda: pids(runner)[0])  # noqa: B023
        wait_until(lambda: was_halted.is_set() or has_ended(pid))  # noqa: B023
        runner.coordinator.request_stop(OSError())
        items, told = drain(runner.queue)
        assert told is OSError or (items, told) == ([0, 1], None)
        if was_halted.is_set():
            wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)  # noqa: B023
            os.kill(pid, signal.SIGCONT)
        assert runner.join(PATIENCE)


def test_a_full_dev_shm_is_an_error_and_not_the_end(children):
    code = """
        queue = shmlock.Queue(10**6)
        runner = shmlock.QueueRunner(queue, [lambda: bytes(100_000)]).start()
        for call in (runner.join, lambda: list(queue)):
            try:
                call()
            except shmlock.NoRoomError:
                print("told")
    """
    prefix = with_shm("size=8m")
    program = children.python(code, prefix=prefix)
    assert [program.read_line(), program.read_line(), program.wait()] == ["told", "told", 0]


@pytest.mark.parametrize(
    ("options", "error_type"),
    [
        ({"producers": []}, ValueError),
        ({"producers": int}, TypeError),
        ({"producers": [iter(())]}, TypeError),
        ({"queue": []}, TypeError),
        ({"coordinator": "name"}, TypeError),
        ({"stop_exceptions": (KeyError(),)}, TypeError),
        ({"initializer": 3}, TypeError),
    ],
)
def test_bad_arguments(options, error_type):
    with pytest.raises(error_type):
        QueueRunner(**{"queue": Queue(), "producers": [int], **options})


def test_bad_calls_start_nothing():
    runner = QueueRunner(Queue(), [int])
    for call, argument in [(runner.start, True), (runner.start, "1"), (runner.add_error_callback, 1)]:
        with pytest.raises(TypeError):
            call(argument)
    with pytest.raises(TypeError, match="one process"):
        pickle.dumps(runner)
    with pytest.raises(RuntimeError, match="not been started"):
        runner.join()
    assert runner.costs() == [(None, 0, 0)]


def test_the_example_trains_and_reports_a_bad_shard(children):
    example = children.run([sys.executable, ROOT / "examples" / "input_pipeline.py"])
    output = list(iter(example.read_line, ""))
    assert example.wait() == 0
    assert "200 batches, weights [2.0, -3.0, 0.5]" in output[0]
    assert "shard 2 is corrupt" in output[-2] and "was killed by SIGKILL" in output[-1]
