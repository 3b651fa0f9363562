"""A kill at every visit of every named step, and a stop at each, in every change to shared data."""

import asyncio
import contextlib
import itertools
import json
import os
import queue
import signal
import threading
from pathlib import Path

import pytest
from harness import NOBODY, PATIENCE, needs_root, path_of, wait_for_waiters, wait_until
from numbered import SIZES, drain, item, number_of

import shmlock
from shmlock.segment.layout import offset_of

GUARD = ["guard.lane", "guard.entered", "guard.logged", "guard.committing", "guard.committed", "guard.leaving"]
INLINE_PUT = ["put.copied", "put.done"]
STAGED_PUT = ["put.staged", "put.filled", "put.written", "put.published"]
GET = ["get.unlinked", "get.done"]
ERRAND = ["errand.ending", "errand.settled"]
SMALL, MEDIUM, LARGE = SIZES.values()
QUEUE, JOURNAL, BUFFER = (f"it = shmlock.{kind}(name)" for kind in ("Queue", "Journal", "SharedBuffer"))


class Victims:
    """Runs an action in a new process, which signals itself at `step`. It calls done() to show how far it got."""

    def __init__(self, stepping):
        self._program = stepping(
            "sys.path.insert(0, sys.argv[1]); import victims; victims.serve()", Path(__file__).parent
        )
        self.aim("nowhere")

    def aim(self, step, number=signal.SIGKILL, passes=0):
        self._step = f"{step}:{int(number)}:{passes}"

    def _ask(self, line):
        self._program.write_line(line)
        self.fate, self.done = json.loads(self._program.read_line())
        assert self.fate != "failed"
        return self.fate

    def start(self, setup, action, **names):
        return self._ask(json.dumps({"setup": setup, "action": action, "step": self._step, "names": names}))

    def end(self, number=signal.SIGCONT):
        return self._ask(number.name)

    def run(self, setup, action, meanwhile, **names):
        """`meanwhile` is called if the victim stops. It would hang if it waited for the victim."""
        self.reached = self.start(setup, action, **names) != "finished"
        if self.fate == "stopped":
            shmlock.inspect(names["name"])
            with contextlib.suppress(queue.Empty, queue.Full, shmlock.LockTimeout):
                meanwhile()
            assert self.end() == "finished"

    @contextlib.contextmanager
    def aimed_at(self, *step):
        before = self._step
        self.aim(*step)
        yield
        self._step = before


@pytest.fixture
def victims(stepping):
    return Victims(stepping)


def assert_nothing_is_left_over(handle, chunks=0):
    handle._patrol(True)
    counts = {field: handle._load_committed(offset_of("store", field)) for field in ("staged", "staged_bytes", "taken")}
    assert not any(counts.values()), counts
    assert handle._load_committed(offset_of("store", "busy_chunks")) == chunks


def assert_as_good_as_new(jobs):
    assert jobs.join(0)
    for number, size in enumerate(SIZES.values()):
        jobs.put_nowait(item(number, size))
    assert not jobs.join(0)
    assert drain(jobs) == [0, 1, 2]
    assert jobs.join(0)
    assert shmlock.inspect(jobs.name).state["bytes"] == 0
    assert_nothing_is_left_over(jobs)


def filled(name, size, count=2):
    jobs = shmlock.Queue(name)
    for number in range(count):
        jobs.put(item(number, size))
    return jobs


def putting(victims, name, size, before=1):
    jobs, got = filled(name, size, before), []

    def get():
        got.append(number_of(jobs.get(timeout=0.001)))
        jobs.task_done()

    victims.run(QUEUE, "it.put(item(number, size)); done()", get, name=name, size=size, number=before)
    got += drain(jobs)
    assert got == list(range(before + 1)) or (got == list(range(before)) and not victims.done)
    assert_as_good_as_new(jobs)


def putting_the_first(victims, name, size):
    putting(victims, name, size, before=0)


def remove_one(victims, name, size, action, count=2):
    """Whether the first item has gone. The others must be there."""
    jobs, others = filled(name, size, count), list(range(1, count))

    def put():
        jobs.put(item(count), timeout=0.001)
        others.append(count)

    victims.run(QUEUE, action, put, name=name, size=size)
    left = drain(jobs)
    # While there are other items, a getter looks for dead takers only now and then.
    assert left == others or (sorted(left) == [0, *others] and (left[0] == 0 or victims.fate == "killed"))
    assert_as_good_as_new(jobs)
    return left == others


def getting(victims, name, size, count=2):
    gone = remove_one(victims, name, size, "assert it.get() == item(0, size); done(); it.task_done()", count)
    assert gone or not victims.done


def getting_the_last(victims, name, size):
    getting(victims, name, size, count=1)


def taking(victims, name, size):
    gone = remove_one(victims, name, size, "with it.take() as got: assert got == item(0, size); done()")
    assert victims.done or not gone
    assert gone or victims.fate == "killed"


def failing_a_third_time(victims, name, size):
    jobs = filled(name, size)
    for _ in range(2):
        with contextlib.suppress(KeyError), jobs.take():
            raise KeyError
    action = "try:\n with it.take(): done(); raise KeyError\nexcept KeyError: pass"
    victims.run(QUEUE, action, lambda: jobs.join(0.001), name=name)
    failed = [number_of(one) for one in jobs.failed()]
    assert failed + drain(jobs) == [0, 1]
    assert failed or not victims.done
    jobs.clear_failed()
    assert_as_good_as_new(jobs)


def cleaning_up_after_a_killed_taker(victims, name, size):
    jobs = filled(name, size)
    with victims.aimed_at("guard.committing", signal.SIGKILL, 1):
        assert victims.start(QUEUE, "with it.take(): raise KeyError", name=name) == "killed"
    victims.run(f"{QUEUE}; import logging; logging.disable()", "it.qsize()", lambda: jobs.join(0.001), name=name)
    assert sorted(drain(jobs)) == [0, 1]
    assert_as_good_as_new(jobs)


def shutting_down(victims, name, size):
    jobs = filled(name, size)
    victims.run(QUEUE, "it.shutdown(True, KeyError(7)); done()", lambda: jobs.join(0.001), name=name)
    if shmlock.inspect(name).state["shut_down"] and not jobs.qsize():
        with pytest.raises(KeyError, match="7"):
            jobs.get()
        assert jobs.join(0)
    else:
        assert not victims.done
        assert drain(jobs) == [0, 1]
        assert_as_good_as_new(jobs)


def add_to_journal(victims, name, size, action, added):
    journal, records = shmlock.Journal(name), []
    journal.append(item(0, size))
    follower = journal.follow(records.extend)
    victims.run(JOURNAL, f"{action}\ndone()", lambda: len(journal), name=name, size=size)
    index = journal.append(item(9, size))
    assert follower.extend() == index + 1 == len(journal)
    numbers = [number_of(record) for record in records]
    assert numbers == [0, *added, 9] or (numbers == [0, 9] and not victims.done)
    assert_nothing_is_left_over(journal, chunks=len(numbers) * (size == LARGE))


def appending(victims, name, size):
    add_to_journal(victims, name, size, "it.append(item(1, size))", [1])


def batching(victims, name, size):
    add_to_journal(
        victims, name, size, "with it.batch() as b: b.append(item(1, size)); b.append(item(2, size))", [1, 2]
    )


def number_in(table, timeout=None):
    with table.read(timeout) as view:
        return number_of(bytes(view))


def change_buffer(victims, name, size, method):
    table = shmlock.SharedBuffer(name, size)
    action = f"with it.{method}() as view: view[:] = item(1, size)\ndone()"
    victims.run(BUFFER, action, lambda: number_in(table, 0.001), name=name, size=size)
    try:
        number = number_in(table)
    except shmlock.TornDataError:
        assert (method, victims.fate, table.version) == ("write", "killed", 0)
    else:
        assert number == table.version >= victims.done
    with table.replace(timeout=0) as view:
        view[:] = item(2, size)
    assert number_in(table) == 2
    assert_nothing_is_left_over(table, chunks=1)


def writing(victims, name, size):
    change_buffer(victims, name, size, "write")


def replacing(victims, name, size):
    change_buffer(victims, name, size, "replace")


def creating_a_buffer(victims, name, size):
    victims.run("", "shmlock.SharedBuffer(name, size)", lambda: None, name=name, size=size)
    table = shmlock.SharedBuffer(name, size)
    assert (number_in(table), table.size, table.version) == (0, size, 0)
    assert_nothing_is_left_over(table, chunks=1)


SCENARIOS = [
    (putting, SMALL, GUARD + INLINE_PUT),
    (putting, MEDIUM, GUARD + STAGED_PUT),
    (putting, LARGE, GUARD + STAGED_PUT),
    (putting_the_first, SMALL, ["heap.extended", "guard.logged"]),
    (putting_the_first, LARGE, ["heap.extended"]),
    (getting, SMALL, [*GUARD, *GET, "get.copied"]),
    (getting, MEDIUM, [*GUARD, *GET, "get.copied", *ERRAND]),
    (getting, LARGE, [*GUARD, *GET, "get.copied", *ERRAND]),
    (getting_the_last, 17 << 20, ["heap.emptied"]),
    (taking, SMALL, GUARD + GET + ERRAND),
    (taking, MEDIUM, GET + ERRAND),
    (taking, LARGE, ["guard.logged", *GET, *ERRAND]),
    (failing_a_third_time, SMALL, ["guard.logged", *ERRAND]),
    (failing_a_third_time, LARGE, ["guard.logged", *ERRAND]),
    (cleaning_up_after_a_killed_taker, MEDIUM, ["guard.undoing", "guard.logged", "reap.settled", "errand.settled"]),
    (shutting_down, MEDIUM, ["guard.logged", "put.filled", "slot.installing", "shutdown.closed"]),
    (appending, SMALL, ["guard.logged", *INLINE_PUT]),
    (appending, LARGE, STAGED_PUT),
    (batching, SMALL, ["guard.logged", *STAGED_PUT]),
    (batching, LARGE, ["guard.logged", *STAGED_PUT]),
    (writing, MEDIUM, ["guard.logged", "word.swapped", *ERRAND]),
    (replacing, MEDIUM, ["guard.logged", "heap.extended", "put.staged", "slot.installing", "word.swapped"]),
    (creating_a_buffer, MEDIUM, ["guard.logged", "heap.extended", "put.staged", "slot.installing"]),
]
each_scenario = pytest.mark.parametrize(
    ("scenario", "size", "steps"), SCENARIOS, ids=[f"{one.__name__}-{size}" for one, size, _ in SCENARIOS]
)


@each_scenario
def test_a_kill_at_any_step_leaves_the_data_whole(victims, new_name, scenario, size, steps):
    for step in steps:
        for passes in itertools.count():
            print(step, passes)
            victims.aim(step, signal.SIGKILL, passes)
            scenario(victims, new_name(), size)
            if not victims.reached:
                break
        assert passes, f"{step} was not reached"


@each_scenario
def test_a_stop_at_any_step_holds_up_no_timeout(victims, new_name, scenario, size, steps):
    for step in steps:
        print(step)
        victims.aim(step, signal.SIGSTOP)
        scenario(victims, new_name(), size)
        assert victims.reached


@pytest.mark.parametrize("step", ["guard.committed", "put.done", "ring.taken", "ring.rung"])
def test_a_getter_gets_the_item_of_a_producer_that_died_before_waking_it(victims, children, name, step):
    jobs = shmlock.Queue(name)
    getter = children.fork(jobs.get)
    wait_for_waiters(name)
    victims.aim(step)
    # The getter has no bell set for an instant at each look; then this producer lives, and the item arrives anyway.
    victims.start(QUEUE, "it.put(item(5))", name=name)
    assert number_of(getter.result()) == 5


def test_everyone_wakes_though_the_process_that_shut_the_queue_down_died_first(victims, children, name):
    jobs = shmlock.Queue(name)
    consumers = [children.fork(list, jobs) for _ in range(5)]
    wait_for_waiters(name, 5)
    victims.aim("shutdown.closed")
    assert victims.start(QUEUE, "it.shutdown()", name=name) == "killed"
    assert [consumer.result() for consumer in consumers] == [[]] * 5


def test_empty_and_full_say_when_a_stopped_process_is_the_reason(victims, name):
    jobs = filled(name, SMALL)
    victims.aim("guard.entered", signal.SIGSTOP)
    assert victims.start(QUEUE, "it.put(item(2))", name=name) == "stopped"
    with pytest.raises(queue.Empty, match="stopped"):
        jobs.get_nowait()
    with pytest.raises(queue.Full, match="stopped"):
        jobs.put_nowait(b"")
    victims.end(signal.SIGKILL)
    assert drain(jobs) == [0, 1]


def test_a_take_that_ends_behind_a_stopped_process_is_settled_later_and_forgives_no_debt(victims, name):
    jobs = filled(name, SMALL, 41)
    jobs.get()
    victims.aim("guard.entered", signal.SIGSTOP)
    for _ in range(4):
        with jobs.take():
            assert victims.start(QUEUE, "it.full(), it.qsize()", name=name) == "stopped"
        victims.end()
        jobs.qsize()
    assert drain(jobs) == list(range(5, 41))
    assert not jobs.join(0)
    jobs.task_done()
    assert_as_good_as_new(jobs)


@pytest.mark.parametrize("who_says", ["the getter", "another", "its survivor"])
def test_a_get_that_ends_behind_a_stopped_process_is_counted_done_once(victims, stepping, name, who_says):
    jobs = filled(name, LARGE, 2)
    code = """
        jobs = shmlock.Queue(sys.argv[1])
        arm("get.copied", signal.SIGSTOP)
        jobs.get()
        input("got\\n")
        jobs.task_done()
        input("done\\n")
    """
    getter = stepping(code, name)
    wait_until(getter.is_stopped)
    victims.aim("guard.entered", signal.SIGSTOP)
    assert victims.start(QUEUE, "it.qsize()", name=name) == "stopped"
    getter.resume()
    assert getter.read_line() == "got"
    victims.end()
    if who_says == "its survivor":
        getter.kill()
    if who_says == "the getter":
        getter.write_line()
        assert getter.read_line() == "done"
    else:
        jobs.task_done()
    jobs.get()
    getter.kill()
    assert not jobs.join(0.05)
    jobs.task_done()
    assert jobs.join(0)


def test_a_getter_that_closes_during_a_task_done_that_is_undone_is_forgiven(victims, children, name):
    jobs = filled(name, SMALL, 1)
    code = """
        jobs = shmlock.Queue(sys.argv[1])
        jobs.get()
        input("got\\n")
        jobs.close()
    """
    getter = children.python(code, name)
    assert getter.read_line() == "got"
    victims.aim("guard.committing", signal.SIGSTOP)
    assert victims.start(QUEUE, "it.task_done()", name=name) == "stopped"
    getter.write_line()
    assert getter.wait() == 0
    victims.end(signal.SIGKILL)
    assert jobs.join(PATIENCE)


def test_waits_that_end_behind_a_stopped_process_use_up_no_seats(victims, name):
    jobs, tasks = shmlock.Queue(name), 12
    victims.aim("guard.entered", signal.SIGSTOP)
    assert victims.start(QUEUE, "it.qsize()", name=name) == "stopped"

    async def wait_in_rounds():
        for _ in range(3):
            await asyncio.gather(*(jobs.get_async(timeout=0.01) for _ in range(tasks)), return_exceptions=True)

    asyncio.run(wait_in_rounds())
    assert jobs._load(offset_of("seats_used")) % 2**32 <= tasks
    victims.end()


def test_a_follower_gets_no_half_batch_from_a_count_that_was_never_committed(victims, name):
    journal, lengths = shmlock.Journal(name), []
    victims.aim("guard.committing", signal.SIGSTOP)
    assert victims.start(JOURNAL, "it.append(b'never')", name=name) == "stopped"

    def publish_a_longer_batch(*_):
        victims.end(signal.SIGKILL)
        with journal.batch() as batch:
            batch.append(1)
            batch.append(2)

    # The handler runs while extend() waits for the guard.
    before = signal.signal(signal.SIGUSR1, publish_a_longer_batch)
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    try:
        timer.start()
        journal.follow(lambda records: lengths.append(len(records))).extend()
    finally:
        timer.join()
        signal.signal(signal.SIGUSR1, before)
    assert lengths == [2]


def test_a_put_frees_what_a_killed_put_had_written(victims, name):
    jobs = shmlock.Queue(name)
    victims.aim("put.filled")
    assert victims.start(QUEUE, "it.put(bytes(8 << 20))", name=name) == "killed"
    jobs.put(item(0, LARGE))
    assert path_of(name).stat().st_blocks * 512 < 2 << 20


def test_a_killed_put_gives_its_place_to_a_producer_that_waits(victims, children, name):
    jobs = shmlock.Queue(name, 1)
    victims.aim("put.filled", signal.SIGSTOP)
    assert victims.start(QUEUE, "it.put(item(0, size))", name=name, size=MEDIUM) == "stopped"
    producer = children.fork(jobs.put, item(1))
    wait_for_waiters(name)
    victims.end(signal.SIGKILL)
    producer.result()
    assert drain(jobs) == [1]


@pytest.mark.parametrize("step", ["put.staged", "guard.committing"])
def test_a_buffer_opens_while_its_creator_is_stopped(victims, name, step, monkeypatch):
    monkeypatch.setattr("shmlock.data.buffer._OPENER_PATIENCE", 0.01)
    victims.aim(step, signal.SIGSTOP)
    assert victims.start("", "shmlock.SharedBuffer(name, 8)", name=name) == "stopped"
    table = shmlock.SharedBuffer(name, 8)
    victims.end(signal.SIGKILL)
    with table.replace() as view:
        view[:] = item(1, 8)
    assert (number_in(table), table.version) == (1, 1)


def test_openers_of_a_new_buffer_allocate_one_copy_between_them(victims, children, name, monkeypatch):
    monkeypatch.setattr("shmlock.data.buffer._OPENER_PATIENCE", PATIENCE)
    victims.aim("slot.installing", signal.SIGSTOP)
    assert victims.start("", "shmlock.SharedBuffer(name, 8)", name=name) == "stopped"
    opener = children.fork(lambda: shmlock.SharedBuffer(name, 8).close())
    wait_until(lambda: shmlock.inspect(name).waiters or opener.has_ended())
    assert path_of(name).stat().st_size == 5 << 20  # the header, and one chunk
    assert victims.end() == "finished"
    opener.result()


@needs_root
def test_a_fork_with_neither_right_nor_descriptor_keeps_the_guard_while_it_lives(name, stepping):
    jobs = shmlock.Queue(name)
    code = f"""
    jobs = shmlock.Queue(sys.argv[1])
    os.setuid({NOBODY})
    if pid := os.fork():
        os.waitpid(pid, os.WUNTRACED)
        print(pid)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    jobs.put(b"first")
    os.closerange(3, 4096)
    arm("guard.committing", signal.SIGSTOP)
    jobs.put(b"second")
    os._exit(0)
    """
    program = stepping(code, name)
    stopped = int(program.read_line())
    with pytest.raises(queue.Full, match="stopped"):
        jobs.put(b"intruder", timeout=0.01)
    os.kill(stopped, signal.SIGCONT)
    assert program.wait() == 0
    assert [jobs.get_nowait() for _ in range(jobs.qsize())] == [b"first", b"second"]


@pytest.mark.parametrize(("kind", "call"), [("Queue", "get"), ("Lock", "acquire")])
def test_a_wait_that_is_interrupted_and_then_served_takes_nothing(stepping, name, kind, call):
    """As when one Ctrl-C ends a whole process group, and the holder is the quicker to hear it."""
    it = getattr(shmlock, kind)(name)
    if kind == "Lock":
        it.acquire()
    waiter = stepping(
        f"""
        it = shmlock.{kind}(sys.argv[1])
        arm("wait.sleeping", signal.SIGSTOP)
        try:
            it.{call}()
        except KeyboardInterrupt:
            input("interrupted\\n")
        """,
        name,
    )
    wait_until(waiter.is_stopped)
    waiter.send_signal(signal.SIGINT)
    it.release() if kind == "Lock" else it.put("item")
    waiter.resume()
    assert waiter.read_line() == "interrupted"
    assert getattr(it, call)(False)
    if kind == "Lock":
        it.release()
