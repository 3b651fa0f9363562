"""One name is never two locks."""

import contextlib
import fcntl
import logging
import mmap
import os
import random
import signal
import time

import pytest
from harness import PATIENCE, path_of
from object_kinds import KINDS, each, stay

import shmlock


@each([kind for kind in KINDS.values() if kind.name not in ("RWLock", "Semaphore")])
def test_after_rm_its_users_carry_on(kind, name, children):
    handle = kind.open(name)
    path_of(name).unlink()
    user = stay(children, kind.change, handle)
    assert kind.is_changed(handle)
    user.kill()
    assert kind.is_changed(handle)


def test_a_deleted_lock_cannot_be_opened_until_its_users_have_gone(name, children):
    holder = stay(children, lambda: shmlock.Lock(name).acquire())
    path_of(name).unlink()
    for options in ({}, {"fresh": True}):
        with pytest.raises(shmlock.RemovedError, match=f"{name}.*deleted"):
            shmlock.Lock(name, **options)
        assert not path_of(name).exists()
    holder.kill()
    assert not shmlock.Lock(name).locked()


def test_racing_creators_get_one_object(name, children):
    def create():
        os.read(start, 1)
        queue = shmlock.Queue(name)
        queue.put(os.getpid())

    start, go = os.pipe()
    creators = [children.fork(create) for _ in range(8)]
    os.write(go, b"x" * 8)
    for creator in creators:
        creator.result()
    os.close(start)
    os.close(go)
    queue = shmlock.Queue(name)
    assert sorted(queue.get_nowait() for _ in creators) == sorted(creator.pid for creator in creators)


@pytest.mark.parametrize("meddling", ["nothing", "unlink", "fresh", "kill", "rm"])
def test_opening_races_with_the_last_close(name, children, tmp_path, meddling):
    """The judge is a lock of the kernel's, which a second holder would fail to get."""
    words = memoryview(mmap.mmap(-1, 8 * 4)).cast("q")
    entries, kills = words[:3], words[3:]  # kills is odd during one

    def use(own):
        logging.disable()
        with open(tmp_path / "judge", "w") as judge:
            while True:
                with contextlib.suppress(*[shmlock.RemovedError] * (meddling == "rm")):
                    lock = shmlock.Lock(name)
                    with lock.hold(timeout=PATIENCE):
                        take_judge(judge)
                        entries[own] += 1
                        os.sched_yield()
                        fcntl.flock(judge, fcntl.LOCK_UN)
                        lock.mark_repaired()
                    lock.close()
                time.sleep(random.random() / 2000)

    def take_judge(judge):
        before = kills[0]
        try:
            fcntl.flock(judge, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            # A killed holder lets go of the two locks one after the other.
            assert kills[0] % 2 or kills[0] != before, "two holders"
            fcntl.flock(judge, fcntl.LOCK_EX)

    def meddle():
        if meddling == "kill":
            own = random.randrange(3)
            kills[0] += 1
            users[own].reap()
            assert users[own].exitcode < 0, users[own].result()
            kills[0] += 1
            users[own] = children.fork(use, own)
        elif meddling == "rm":
            path_of(name).unlink(missing_ok=True)
        elif meddling != "nothing":
            with contextlib.suppress(shmlock.InUseError):
                shmlock.unlink(name) if meddling == "unlink" else shmlock.Lock(name, fresh=True).close()

    users = [children.fork(use, own) for own in range(3)]
    deadline = time.monotonic() + 3 * PATIENCE
    while min(entries) < 150:
        meddle()
        time.sleep(0.01 if meddling == "kill" else 0.001)
        assert time.monotonic() < deadline, f"stalled at {entries.tolist()}"
        for user in users:
            assert not user.has_ended(), user.result()


@pytest.mark.parametrize("call", ["Queue", "unlink"])
def test_a_fork_in_mid_open_does_not_prolong_a_killed_tidying(name, stepping, call):
    shmlock.Queue(name).put("kept")
    program = stepping(
        """
        from shmlock.segment import files

        def open_and_fork(*args, open=files._open, **options):  # as another thread might
            fd = open(*args, **options)
            if not os.fork():
                signal.pause()
            return fd

        files._open = open_and_fork
        arm("remove.alone", signal.SIGKILL)
        getattr(shmlock, sys.argv[1])(sys.argv[2])
        """,
        call,
        name,
    )
    assert program.wait() == -signal.SIGKILL
    assert shmlock.Queue(name).get_nowait() == "kept"
