"""Memory, seats and descriptors, and running out of each."""

import asyncio
import contextlib
import errno
import logging
import os
import resource

import pytest
from harness import after_mounting, path_of, with_shm
from object_kinds import KINDS, LOCKS, each, each_kind, stay

import shmlock
from shmlock.segment.native import lib

OPEN_EVERY_KIND = f"""
    for kind, needs in {[(kind.name, kind.needs) for kind in KINDS.values()]}:
        try:
            getattr(shmlock, kind)("object", **needs)
        except shmlock.SegmentError as error:
            print(error)
        else:
            print("opened")
"""
FILL_SHM = """
    import contextlib
    def fill():
        with contextlib.suppress(OSError), open("/dev/shm/filler", "wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))
"""


async def enter_as_tasks(lock, count):
    """Each task takes a seat, and ends without releasing it."""

    async def enter():
        return await lock.acquire_async(0)

    for _ in range(count):
        await asyncio.create_task(enter())


@each(LOCKS)
@pytest.mark.skipif(resource.getpagesize() > 4096, reason="memory comes in whole pages")
def test_a_lock_with_a_few_users_takes_8_kib(kind, name, children):
    def use():
        kind.change(lock)
        kind.release(lock)

    lock = kind.open(name)
    for _ in range(4):
        stay(children, use)
    shmlock.inspect(name)
    assert path_of(name).stat().st_blocks * 512 <= 8192


def test_the_seats_of_the_dead_are_used_again_before_more_are_made(name, children):
    def die_often():
        logging.disable()
        for _ in range(100):
            if not (pid := os.fork()):
                os._exit(not lock.acquire(0))
            assert os.waitpid(pid, 0)[1] == 0

    lock = shmlock.GroupLock(name)
    before = path_of(name).stat().st_blocks
    children.fork(die_often).result()
    assert path_of(name).stat().st_blocks == before


@pytest.mark.timeout(600)
def test_a_full_table_is_a_clear_error_and_comes_back_three_times_over(name, children):
    def fill_and_die():
        logging.disable()
        asyncio.run(enter_as_tasks(lock, lib.MAX_SEATS))
        with pytest.raises(shmlock.NoRoomError, match=f"{name}.*16,384"):
            lock.acquire(0)
        assert lock.member_counts() == [lib.MAX_SEATS, 0]
        lock.release(0)
        assert lock.acquire(0, False)

    lock = shmlock.GroupLock(name)
    for _ in range(3):
        children.fork(fill_and_die).result(180)
    assert children.fork(lambda: logging.disable() or lock.acquire(1, False)).result()


@pytest.mark.parametrize(
    ("mount", "advice"),
    [
        ("mount -t tmpfs -o size=4k tmpfs /dev/shm", "--shm-size"),
        ("mount -t tmpfs -o ro tmpfs /dev/shm", "read-only"),
        ("mount -t tmpfs tmpfs /dev", "missing"),
    ],
    ids=["tiny", "read-only", "missing"],
)
def test_an_unusable_shm_is_one_clear_error(children, mount, advice):
    program = children.python(OPEN_EVERY_KIND, prefix=after_mounting(mount))
    for _ in KINDS:
        message = program.read_line()
        assert all(word in message for word in ("'object'", "/dev/shm", advice)), message
    assert program.wait() == 0


def test_on_a_full_shm_what_is_open_works_and_queued_items_stay(children):
    code = """
    lock, queue, many = shmlock.GroupLock("lock"), shmlock.Queue("queue"), shmlock.Semaphore("many", 1000)
    queue.put("kept")
    fill()
    for grow in (lambda: queue.put(bytes(2**20)), lambda: [many.acquire() for _ in range(1000)], shmlock.Lock):
        try:
            grow()
        except shmlock.NoRoomError as error:
            print(error.errno)
    with lock.group(0):
        print(len(shmlock.inspect("lock").holders), queue.get(), queue.empty())
    os.unlink("/dev/shm/filler")
    print(many.acquire(False))
    """
    program = children.python(FILL_SHM + code, prefix=with_shm("size=8m"))
    assert [program.read_line() for _ in range(5)] == [*[str(errno.ENOSPC)] * 3, "1 kept True", "True"]
    assert program.wait() == 0


@each_kind
def test_with_no_descriptors_left_opening_fails_cleanly_at_every_point(kind, name, children):
    def open_with_more_and_more():
        kind.open(name).close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        hoard = []
        with contextlib.suppress(OSError):
            while True:
                hoard.append(os.dup(2))
        for failures in range(8):
            try:
                return failures, kind.open(name).name
            except shmlock.SegmentError as error:
                assert error.errno == errno.EMFILE
                assert "ulimit -n" in str(error)
            os.close(hoard.pop())

    assert children.fork(open_with_more_and_more).result() == (3, name)
    assert not path_of(name).exists()


def test_with_no_descriptors_left_an_open_lock_still_excludes_and_recovers(name, children):
    """In a new interpreter, where nothing more can be imported either."""
    holder = stay(children, lambda: shmlock.Lock(name).acquire())
    waiter = children.python(
        """
        import resource
        lock, other = shmlock.Lock(sys.argv[1]), shmlock.RLock()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        try:
            with lock.hold(timeout=0.02):
                print("entered")
        except shmlock.ShmLockError as error:
            print(type(error).__name__)
        with other:  # a long wait of one who holds something looks for deadlocks
            signal.signal(signal.SIGALRM, lambda *_: print("waited long"))
            signal.setitimer(signal.ITIMER_REAL, 0.6)
            print(lock.acquire())
        """,
        name,
    )
    assert [waiter.read_line(), waiter.read_line()] == ["LockTimeout", "waited long"]
    holder.kill()
    assert waiter.read_line() == "True"
