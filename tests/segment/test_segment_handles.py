"""Handles after fork, pickling, setuid and closerange."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import time

import pytest
from harness import PATIENCE, needs_root, path_of, pause_for_ever, wait_until
from object_kinds import KINDS, LOCKS, become, each, each_kind, stay

import shmlock

IN_A_POOL = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import shmlock

def use(lock, queue):
    with lock.group("run", timeout=0):
        queue.put(lock.member_counts())

if __name__ == "__main__":
    lock, queue = shmlock.GroupLock(groups=["build", "run"]), shmlock.Queue()
    with lock.group("run"), ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as pool:
        pool.submit(use, lock, queue).result()
    print(queue.get(), lock.name, queue.name)
"""


@each_kind
def test_repr_shows_the_name_and_the_state(kind, name, children):
    handle = kind.open(name)
    before = repr(handle)
    stay(children, kind.change, handle)
    assert before.startswith(f"<{kind.name} {name!r} ")
    assert repr(handle) != before
    handle.close()
    assert repr(handle) == f"<{kind.name} {name!r} closed>"


@each(LOCKS)
def test_two_handles_in_one_process_are_one_lock(kind, name):
    one, other = kind.open_and_change(name), kind.open(name)
    assert kind.is_changed(other)
    kind.release(other)
    assert not kind.is_changed(one)


@each(LOCKS)
def test_a_forked_child_holds_nothing(kind, name, children):
    def release():
        with pytest.raises(shmlock.NotHeldError, match="forked"):
            kind.release(lock)
        lock.close()

    lock = kind.open_and_change(name)
    children.fork(release).result()
    assert [one.pid for one in shmlock.inspect(name).holders if one.alive] == [os.getpid()]
    kind.release(lock)
    assert not kind.is_changed(lock)


@pytest.mark.parametrize("how", ["with", "ExitStack"])
@pytest.mark.parametrize(
    ("kind", "block"),
    [
        *((kind, lambda it: it) for kind in ("Lock", "RLock", "CriticalSection", "Condition", "Semaphore")),
        ("GroupLock", lambda it: it.group(0)),
        ("RWLock", lambda it: it.read_lock()),
        ("SharedBuffer", lambda it: it.write()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_leaving_an_inherited_block_does_nothing(name, children, kind, block, how):
    def holders():
        return [(one.pid, one.alive) for one in shmlock.inspect(name).holders]

    def fork_inside():
        before = holders()
        if pid := os.fork():
            assert os.waitpid(pid, 0)[1] == 0
            assert holders() == before != []
        return pid

    def run():
        parent, handle = os.getpid(), KINDS[kind].open(name)
        try:
            if how == "with":
                with block(handle):
                    fork_inside()
            else:
                with contextlib.ExitStack() as stack:
                    stack.enter_context(block(handle))
                    fork_inside()
        except BaseException:
            if os.getpid() != parent:
                os._exit(1)
            raise
        if os.getpid() != parent:
            os._exit(0)
        return holders(), getattr(handle, "version", 1)

    assert children.fork(run).result() == ([], 1)


@each(LOCKS)
def test_a_fork_holds_under_its_own_identity(kind, name, children):
    lock = kind.open_and_change(name)
    kind.release(lock)
    child = stay(children, kind.change, lock)
    assert [one.pid for one in shmlock.inspect(name).holders] == [child.pid]
    child.kill()

    def recoveries_after_a_visit():
        kind.change(lock)
        kind.release(lock)
        return shmlock.inspect(name).stats.recoveries

    assert wait_until(recoveries_after_a_visit) == 1


def test_300_forks_while_threads_use_and_reopen_locks(new_name, children):
    def churn(group):
        while not done.is_set():
            with lock.group(group), shmlock.Lock(other):
                time.sleep(0)
            time.sleep(0.0001)

    def in_child():
        with pytest.raises(shmlock.NotHeldError):
            lock.release(0)
        with lock.group(1, timeout=PATIENCE), shmlock.Lock(other).hold(timeout=PATIENCE):
            return lock.member_counts()[0], lock.abandoned

    def fork_often():
        threads = [threading.Thread(target=churn, args=[group]) for group in (0, 0, 1)]
        for thread in threads:
            thread.start()
        for _ in range(300):
            if not (pid := os.fork()):
                try:
                    os._exit(in_child() != (0, None))
                finally:
                    os._exit(2)
            assert os.waitpid(pid, 0)[1] == 0
        assert all(thread.is_alive() for thread in threads)
        done.set()
        for thread in threads:
            thread.join()

    lock, other, done = shmlock.GroupLock(new_name()), new_name(), threading.Event()
    children.fork(fork_often).result(100)
    assert (lock.member_counts(), lock.abandoned) == ([0, 0], None)


@pytest.mark.parametrize("private", [False, True], ids=["named", "private"])
def test_pickles_reach_an_unrelated_program(new_name, children, private):
    handles = [kind.open(None if private else new_name()) for kind in KINDS.values()]
    program = children.python(
        f"""
        sys.path[:0] = {[os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))]}
        import pickle, object_kinds
        for handle in (handles := pickle.loads(bytes.fromhex(input()))):
            object_kinds.KINDS[type(handle).__name__].change(handle)
        print("changed")
        signal.pause()
        """
    )
    program.write_line(pickle.dumps(handles).hex())
    assert program.read_line() == "changed"
    assert [one for one in handles if not KINDS[type(one).__name__].is_changed(one)] == []


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_private_objects_work_in_other_peoples_pools(children, tmp_path, method):
    (script := tmp_path / "script.py").write_text(IN_A_POOL)
    program = children.run([sys.executable, script, method])
    counts, *names = program.read_line().rsplit(" ", 2)
    assert (counts, program.wait()) == ("[0, 2]", 0)
    wait_until(lambda: not any(path_of(name).exists() for name in names))


@each_kind
def test_a_pickled_private_object_stays_until_it_is_unpickled(kind):
    handle = kind.open()
    path, pickled = path_of(handle.name), pickle.dumps(handle)
    handle.close()
    assert path.exists()
    pickle.loads(pickled).close()
    assert not path.exists()
    with pytest.raises(shmlock.NotFoundError):
        pickle.loads(pickled)
    assert not path.exists()


def test_each_pickle_of_a_private_object_keeps_it():
    queue = shmlock.Queue()
    first, second = pickle.dumps(queue), pickle.dumps(queue)
    queue.close()
    for _ in range(2):
        pickle.loads(first).put("item")
    assert pickle.loads(second).qsize() == 2


def test_a_pickled_private_object_goes_with_its_pickler(children):
    program = children.python("import pickle; print(pickle.dumps(shmlock.Lock()).hex())")
    pickled = bytes.fromhex(program.read_line())
    assert program.wait() == 0
    with pytest.raises(shmlock.NotFoundError):
        pickle.loads(pickled)


def test_a_named_object_is_made_again_as_it_was_pickled(name):
    pickled = pickle.dumps(shmlock.GroupLock(name, groups=["a", "b", "c"], mode=0o640, repair=print))
    assert not path_of(name).exists()
    lock = pickle.loads(pickled)
    assert (lock.groups, shmlock.inspect(name).mode) == (("a", "b", "c"), 0o640)
    lock.close()
    _other = shmlock.GroupLock(name, 2)
    with pytest.raises(shmlock.MismatchError):
        pickle.loads(pickled)


def close_other_descriptors():
    """As closerange does, but sparing the harness's."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{fd}").startswith("/dev/shm"):
                os.close(fd)


def fork_and_carry_on():
    if os.fork():
        pause_for_ever()


@each_kind
@pytest.mark.parametrize(
    "upheavals",
    [
        pytest.param([become], marks=needs_root, id="setuid"),
        pytest.param([become, fork_and_carry_on], marks=needs_root, id="setuid then fork"),
        pytest.param([become, fork_and_carry_on, fork_and_carry_on], marks=needs_root, id="setuid then two forks"),
        pytest.param([close_other_descriptors], id="closerange"),
        pytest.param([close_other_descriptors, fork_and_carry_on], id="closerange then fork"),
    ],
)
def test_a_handle_works_after(kind, name, children, upheavals):
    def change():
        for upheaval in upheavals:
            upheaval()
        kind.change(handle)

    handle = kind.open(name)
    child = stay(children, change)
    assert kind.is_changed(handle)
    if kind.release:
        assert [one.alive for one in shmlock.inspect(name).holders] == [True]
        child.reap()
        kind.change(handle)
        kind.release(handle)


@pytest.mark.parametrize("forks", [False, True], ids=["same process", "then fork"])
def test_a_daemon_that_closed_its_descriptors_still_counts_as_a_user(name, children, forks):
    daemon = children.python(
        f"""
        lock = shmlock.Lock(sys.argv[1])
        os.closerange(3, 4096)
        if {forks} and os.fork():
            os._exit(0)
        print("ready")
        input()
        print(lock.acquire(False))
        """,
        name,
    )
    assert daemon.read_line() == "ready"
    shmlock.Lock(name).close()
    with shmlock.Lock(name):
        daemon.write_line()
        assert daemon.read_line() == "False"


@needs_root
def test_a_fork_without_the_right_to_open_the_file_knows_that_it_lives(name, children):
    def look_at_own_hold():
        with lock:
            return [(one.pid == os.getpid(), one.alive) for one in shmlock.inspect(name).holders]

    lock = shmlock.Lock(name)
    assert children.fork(lambda: become() or children.fork(look_at_own_hold).result()).result() == [(True, True)]


@needs_root
def test_a_daemon_with_neither_descriptor_nor_right_is_refused(name, children):
    def daemon():
        close_other_descriptors()
        with pytest.raises(shmlock.AccessError, match=name):
            lock.acquire()

    lock = shmlock.Lock(name)
    children.fork(lambda: become() or children.fork(daemon).result()).result()
    assert not lock.locked()


@needs_root
def test_a_hold_outlasts_setuid_then_fork_then_closerange(name, children):
    def hold():
        become()
        fork_and_carry_on()
        lock.acquire()
        close_other_descriptors()

    lock = shmlock.Lock(name)
    daemon = stay(children, hold)
    assert not lock.acquire(timeout=0.02)
    assert [one.alive for one in shmlock.inspect(name).holders] == [True]
    daemon.reap()
    with lock.hold(timeout=PATIENCE):
        assert lock.abandoned


@needs_root
def test_a_waiter_after_setuid_and_closerange_tells_the_living_from_the_dead(name, children):
    def wait():
        become()
        close_other_descriptors()
        with pytest.raises(shmlock.LockTimeout), lock.hold(timeout=0.02):
            pytest.fail("entered beside a live holder")
        os.kill(os.getpid(), signal.SIGSTOP)
        with lock:
            return lock.abandoned.pid

    lock = shmlock.Lock(name)
    holder = stay(children, lock.acquire)
    waiter = children.fork(wait)
    wait_until(lambda: waiter.is_stopped() or waiter.has_ended())
    holder.kill()
    waiter.resume()
    assert waiter.result() == holder.pid
