import dataclasses
import getpass
import json
import os
import pickle
import random
import signal
import time

import psutil
import pytest
from harness import NOBODY, needs_root, path_of, pause_for_ever, unshare, wait_for_holders, wait_until
from occupants import dead_holder, occupant

import shmlock
from shmlock.diagnostics import processes, reading
from shmlock.diagnostics.text import duration, printable
from shmlock.segment.native import ffi

MAKERS = {
    "Lock": shmlock.Lock,
    "RLock": shmlock.RLock,
    "RWLock": shmlock.RWLock,
    "GroupLock": shmlock.GroupLock,
    "Semaphore": shmlock.Semaphore,
    "CriticalSection": shmlock.CriticalSection,
    "Condition": shmlock.Condition,
    "Event": shmlock.Event,
    "Barrier": lambda name: shmlock.Barrier(name, 2),
    "Queue": shmlock.Queue,
    "SharedBuffer": lambda name: shmlock.SharedBuffer(name, 10),
    "Journal": shmlock.Journal,
    "Coordinator": lambda name: shmlock.Coordinator(name),
    "OrderedExecutor": lambda name: shmlock.OrderedExecutor(name),
}


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("private", [False, True])
def test_every_kind_is_seen(name, kind, private):
    made = MAKERS[kind](None if private else name)
    snapshot = shmlock.inspect(made.name)
    assert (snapshot.kind, snapshot.private, snapshot.attached) == (kind, private, (os.getpid(),))
    assert shmlock.inspect_all(made.name) == [snapshot]
    assert pickle.loads(pickle.dumps(snapshot)) == snapshot
    assert json.loads(json.dumps(dataclasses.asdict(snapshot)))["name"] == made.name


def test_a_snapshot_is_frozen(name):
    queue = shmlock.Queue(name)
    queue.put(1)
    snapshot = shmlock.inspect(name)
    queue.put(2)
    assert snapshot.state["depth"] == 1
    with pytest.raises(TypeError):
        snapshot.state["depth"] = 0
    with pytest.raises(dataclasses.FrozenInstanceError):
        snapshot.name = ""


def test_who_blocks_whom(children, name):
    lock, start = shmlock.GroupLock(name, groups=["build", "run"]), time.time()
    builder = occupant(children, name, lock.acquire, "build")
    runner = occupant(children, name, lock.acquire, "run")
    snapshot = shmlock.inspect(name)
    [holder], [waiter] = snapshot.holders, snapshot.waiters
    assert (holder.pid, holder.thread, holder.group, holder.status) == (builder.pid, builder.pid, "build", "running")
    assert holder.user == getpass.getuser()
    assert psutil.Process().cmdline()[0] in holder.command
    assert start - 0.1 < holder.since < waiter.since + 0.1 < time.time() + 0.2
    assert (waiter.pid, waiter.group, waiter.blocked_by) == (runner.pid, "run", (holder,))
    builder.kill()
    wait_until(lambda: shmlock.inspect(name).stats.contended)
    stats = shmlock.inspect(name).stats
    assert (stats.acquisitions, stats.contended, stats.recoveries) == (2, 1, 1)
    assert stats.time_waited > 0


def test_what_became_of_a_holder(children, name, monkeypatch):
    def seen():
        [holder] = shmlock.inspect(name).holders
        return holder.status, holder.alive

    lock = shmlock.Lock(name)
    holder = occupant(children, name, lock.acquire)
    holder.stop()
    assert seen() == ("stopped", True)
    holder.kill()
    assert seen() == ("zombie", False)
    holder.reap()
    assert seen() == ("gone", False)
    newcomer = processes._look_up(os.getpid())._replace(started=time.time() + 5)
    monkeypatch.setattr(processes, "_look_up", lambda pid: newcomer)
    assert seen() == ("pid reused", False)
    assert shmlock.inspect(name).holders[0].command is None


def test_a_holder_in_another_pid_namespace_is_out_of_sight(children, name):
    code = "lock = shmlock.Lock(sys.argv[1]); lock.acquire(); print(); signal.pause()"
    children.python(code, name, prefix=unshare("--pid", "--fork")).read_line()
    [holder] = shmlock.inspect(name).holders
    assert (holder.pid, holder.status, holder.alive, holder.command) == (1, "out of sight", True, None)


def test_looking_changes_and_creates_nothing(children, name):
    with pytest.raises(shmlock.NotFoundError):
        shmlock.inspect(name)
    assert not path_of(name).exists()
    lock = shmlock.Lock(name)
    holder = dead_holder(children, name, lock.acquire)
    lock.close()
    before = path_of(name).read_bytes()
    assert shmlock.inspect(name).abandoned.pid == holder.pid
    assert path_of(name).read_bytes() == before


def test_one_that_releases_and_exits_during_the_look_is_not_called_dead(children, name, monkeypatch):
    lock, leave = shmlock.Lock(name), shmlock.Event()
    holder = children.fork(lambda: (lock.acquire(), leave.wait(), lock.release()))
    wait_for_holders(name)
    copy = reading.Reading._read_seats
    monkeypatch.setattr(reading.Reading, "_read_seats", lambda self: (copy(self), leave.set(), holder.wait())[0])
    snapshot = shmlock.inspect(name)
    assert (snapshot.holders, snapshot.abandoned) == ((), None)


def test_looking_answers_while_a_process_is_stopped_inside_the_guard(stepping, name):
    queue = shmlock.Queue(name)
    queue.put("first")
    stopped = stepping("queue = shmlock.Queue(sys.argv[1]); arm('guard.entered', signal.SIGSTOP); queue.put(1)", name)
    wait_until(stopped.is_stopped)
    snapshot = shmlock.inspect(name)
    assert snapshot.state["depth"] == 1
    assert stopped.pid in snapshot.attached


class Bomb:
    def __reduce__(self):
        return signal.raise_signal, (signal.SIGKILL,)


def test_looking_never_unpickles(children, name):
    queue = shmlock.Queue(name)
    queue.put(Bomb())
    queue.shutdown(error=ValueError("the reason"))
    assert "the reason" in children.fork(shmlock.inspect, name).result().state["error"]


def other_version(path, whole):
    version = ffi.offsetof("Identity", "version")
    path.write_bytes(whole[:version] + b"\xff" + whole[version + 1 :])


DAMAGE = {
    "empty": lambda path, whole: path.touch(),
    "short": lambda path, whole: path.write_bytes(whole[:100]),
    "random": lambda path, whole: path.write_bytes(os.urandom(len(whole))),
    "another object's": lambda path, whole: path.write_bytes(whole),
    "other version": other_version,
    "fifo": lambda path, whole: os.mkfifo(path),
    "link": lambda path, whole: path.symlink_to("nowhere"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_listed_as_such_and_stops_nothing(new_name, damage):
    sound, name = shmlock.Lock(new_name()), new_name()
    DAMAGE[damage](path_of(name), path_of(sound.name).read_bytes())
    listed = {one.name: one for one in shmlock.inspect_all()}
    assert listed[sound.name].problem is None
    for snapshot in (listed[path_of(name).name], shmlock.inspect(name), shmlock.inspect(path_of(name).name)):
        assert snapshot.kind == "unreadable"
        assert ("version" if damage == "other version" else "damaged") in snapshot.problem


@pytest.mark.parametrize("kind", MAKERS)
def test_noise_behind_a_sound_identity_is_read_without_error(name, kind):
    made = MAKERS[kind](name)
    whole = bytearray(path_of(name).read_bytes()[:8192])
    made.close()
    spared = range(ffi.offsetof("Header", "name"), ffi.sizeof("Header"))
    chance = random.Random(kind)
    for _ in range(10):
        for at in range(ffi.sizeof("Identity"), len(whole)):
            whole[at] = whole[at] if at in spared else chance.choice([0, 0, 1, 2, chance.getrandbits(8)])
        used = ffi.offsetof("Header", "seats_used")
        whole[used : used + 4] = b"\x20\0\0\0"
        path_of(name).write_bytes(whole)
        os.truncate(path_of(name), 1 << 22)
        assert shmlock.inspect(name).kind == kind


@needs_root
def test_another_users_file_is_listed_as_unreadable(children, name):
    def as_nobody():
        lock.close()
        os.setuid(NOBODY)
        return shmlock.inspect(name)

    lock = shmlock.Lock(name)
    snapshot = children.fork(as_nobody).result()
    assert (snapshot.problem, snapshot.uid, snapshot.mode) == ("permission denied", 0, 0o600)


def test_patterns(new_name):
    locks = [shmlock.Lock(new_name(suffix)) for suffix in ("[x]", "/b.lock", "/a.lock")]
    assert [one.name for one in shmlock.inspect_all(locks[0].name)] == [locks[0].name]
    found = shmlock.inspect_all(f"test-{os.getpid()}-*.lock")
    assert [one.name for one in found] == sorted(lock.name for lock in locks[1:])


def test_objects_that_come_and_go_are_never_called_damaged(children, name):
    def churn():
        while True:
            with shmlock.Lock(name):
                pass

    children.fork(churn)
    seen = []
    wait_until(lambda: seen.extend(one for _ in range(100) for one in shmlock.inspect_all(f"*{name}*")) or seen[20:])
    assert {one.kind for one in seen} == {"Lock"}


def test_a_timeout_names_the_holder_and_keeps_its_command_as_text(children, name):
    code = "lock = shmlock.Lock(sys.argv[1]); lock.acquire(); print(); signal.pause()"
    holder = children.python("exec(os.environ['CODE'])", name, "\x1b[2J", env={"CODE": code})
    holder.read_line()
    with pytest.raises(shmlock.LockTimeout) as caught, shmlock.Lock(name).hold(timeout=0):
        pause_for_ever()
    assert f"pid {holder.pid} " in str(caught.value)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("module", ["encodings.unicode_escape", "logging", "shmlock.diagnostics.messages"])
def test_a_timeout_and_a_recovery_need_no_module_that_ctrl_c_left_half_imported(children, name, module):
    code = """
        sys.modules[sys.argv[2]] = type(sys)(sys.argv[2])  # as a thread gets it that waited for the interrupted one
        lock = shmlock.Lock(sys.argv[1])
        try:
            with lock.hold(timeout=0):
                pass
        except shmlock.LockTimeout:
            print("timed out")
        with lock:
            print(lock.abandoned.pid)
    """
    holder = children.python("lock = shmlock.Lock(sys.argv[1]); lock.acquire(); print(); signal.pause()", name, "\n")
    holder.read_line()
    waiter = children.python(code, name, module)
    assert waiter.read_line() == "timed out"
    holder.kill()
    assert waiter.read_line() == str(holder.pid)


def test_text_for_people():
    assert printable("é 価\x1b[0m\n\x9b\u202e\udc80") == r"é 価\x1b[0m\n\x9b\u202e\udc80"
    spans = [duration(seconds) for seconds in (-1, 0.25, 2.5, 125, 7300, 90000)]
    assert spans == ["0 ms", "250 ms", "2.5 s", "2 min 5 s", "2 h 1 min", "1 d 1 h"]
