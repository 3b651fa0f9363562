"""Memory is given back, and running out of it is a clear error."""

import shutil
import signal

import pytest
from harness import SHM, path_of, pause_for_ever, unshare, wait_until
from numbered import SIZES

import shmlock

MIB = 1 << 20
KEPT_WARM = 7 * MIB

FILL = """
import contextlib, errno, itertools, logging, subprocess
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"], check=True)
size = int(sys.argv[1])

def item(number):
    return number.to_bytes(4) * (size // 4)

def fill(add):
    for count in itertools.count():
        try:
            add(item(count))
        except shmlock.NoRoomError as error:
            assert error.errno == errno.ENOSPC and "--shm-size" in str(error) and "64.0 MiB" in str(error)
            space = os.statvfs("/dev/shm")
            assert 4 << 20 <= space.f_bavail * space.f_frsize < 6 << 20
            with shmlock.Lock("new"), shmlock.RWLock("newer").write_lock():
                return count
"""


def memory_of(name):
    return path_of(name).stat().st_blocks * 512


@pytest.fixture
def on_64_mb(children):
    def run(code, size):
        assert children.python(FILL + code, size, prefix=unshare("--mount")).wait() == 0

    return run


@pytest.mark.parametrize("size", [2000, SIZES["medium"], SIZES["large"]])
def test_a_full_queue_keeps_its_items_and_can_still_fail_one_and_shut_down(on_64_mb, size):
    code = """
logging.disable()
jobs = shmlock.Queue("jobs")
count = fill(jobs.put)
for _ in range(3):
    with contextlib.suppress(KeyError), jobs.take():
        raise KeyError
assert jobs.failed() == [item(0)]
assert all(jobs.get_nowait() == item(number) for number in range(1, count))
assert jobs.empty() and fill(jobs.put) > 0.9 * count
jobs.shutdown(immediate=True, error=KeyError())
with contextlib.suppress(KeyError):
    jobs.get()
"""
    on_64_mb(code, size)


def test_a_full_journal_keeps_its_records_and_drops_a_whole_batch(on_64_mb):
    code = """
journal, records = shmlock.Journal("journal"), []
with contextlib.suppress(shmlock.NoRoomError), journal.batch() as batch:
    while True:
        batch.append(item(0))
count = fill(journal.append)
journal.follow(records.extend).extend()
assert count * size > 50 << 20 and records == [item(number) for number in range(count)]
"""
    on_64_mb(code, SIZES["medium"])


def test_a_buffer_that_does_not_fit_is_refused_and_the_old_copy_stays(on_64_mb):
    code = """
def is_refused(call):
    try:
        call()
    except shmlock.NoRoomError:
        return True

assert is_refused(lambda: shmlock.SharedBuffer("huge", 61 << 20)) and not os.listdir("/dev/shm")
table = shmlock.SharedBuffer("table", size)
assert is_refused(table.replace().__enter__)
with open("/dev/shm/other", "wb", buffering=0) as other:
    other.write(bytes(size))
with table.write() as view:  # every page was allocated beforehand, or this is a SIGBUS
    view[:] = item(1)
with table.read() as view:
    assert view[-1] == 1
"""
    on_64_mb(code, 40 * MIB)


def test_with_not_a_page_left_a_put_fails_and_gets_work(on_64_mb):
    code = """
jobs = shmlock.Queue("jobs")
jobs.put(item(0))
with open("/dev/shm/other", "wb", buffering=0) as other:
    other.write(bytes(64 << 20))
for refused in (bytes(100), bytes(20_000), item(1)):
    try:
        jobs.put(refused)
        sys.exit("it was stored")
    except shmlock.NoRoomError:
        pass
assert jobs.get_nowait() == item(0) and jobs.empty()
"""
    on_64_mb(code, SIZES["large"])


@pytest.mark.parametrize("size", [1000, SIZES["medium"], SIZES["large"], 10 * MIB])
@pytest.mark.parametrize("emptying", ["get", "shutdown"])
def test_a_queue_shrinks_as_it_empties(name, size, emptying):
    jobs, count, data = shmlock.Queue(name), 30 * MIB // size, bytes(size)
    for _ in range(count):
        jobs.put(data)
    assert 29 * MIB < memory_of(name) < 33 * MIB
    if emptying == "get":
        for _ in range(count - 1):
            jobs.get()
        assert memory_of(name) < KEPT_WARM + 3 * size
        jobs.get()
    else:
        jobs.shutdown(immediate=True)
    assert memory_of(name) < KEPT_WARM


def test_a_long_take_pins_only_its_own_chunk(name):
    jobs, data = shmlock.Queue(name), bytes(SIZES["medium"])
    jobs.put(data)
    with jobs.take():
        for _ in range(2000):
            jobs.put(data)
            jobs.get()
        assert memory_of(name) < 3 * MIB


def test_an_old_copy_lasts_only_as_long_as_its_readers(children, name):
    table, reading = shmlock.SharedBuffer(name, 8 * MIB), shmlock.Event()

    def read():
        with table.read():
            reading.set()
            pause_for_ever()

    reader = children.fork(read)
    reading.wait()
    reader.kill()
    for _ in range(3):
        with table.replace():
            pass
    assert memory_of(name) < 9 * MIB


@pytest.mark.parametrize("step", ["guard.committed:9:1", "put.filled:9"])
def test_memory_that_a_killed_process_left_behind_is_found_when_it_is_needed(stepping, step):
    code = """
jobs = shmlock.Queue("jobs")
if not os.fork():
    if sys.argv[2].startswith("guard"):  # between freeing a chunk and giving its memory back
        jobs.put(item(0))
    os.environ["SHMLOCK_STEP"] = sys.argv[2]
    jobs.put(item(0)) if jobs.empty() else jobs.get()
    os._exit(0)
assert os.wait()[1] == signal.SIGKILL
jobs.put(item(1))
assert jobs.get() == item(1)
"""
    assert stepping(FILL + code, 40 * MIB, step, prefix=unshare("--mount")).wait() == 0


def test_memory_kept_for_a_stream_of_large_items_goes_when_the_stream_has_ended(name):
    jobs, item = shmlock.Queue(name), bytes(range(256)) * (20 * MIB // 256)

    def stream():
        jobs.put(item)
        assert jobs.get() == item
        return memory_of(name) > len(item)

    if shutil.disk_usage(SHM).free < 512 * MIB:
        pytest.skip("memory is kept only where there is plenty")
    assert not stream()
    wait_until(stream)
    wait_until(lambda: jobs.empty() and memory_of(name) < KEPT_WARM)


def test_memory_kept_for_a_stream_goes_even_if_the_first_to_give_it_back_is_killed(stepping, name):
    if shutil.disk_usage(SHM).free < 512 * MIB:
        pytest.skip("memory is kept only where there is plenty")
    jobs = shmlock.Queue(name)
    code = """
        jobs, item = shmlock.Queue(sys.argv[1]), bytes(20 << 20)
        while os.stat(sys.argv[2]).st_blocks * 512 < len(item):
            jobs.put(item)
            jobs.get()
        arm("guard.logged", signal.SIGKILL)
        while True:
            jobs.qsize()
    """
    assert stepping(code, name, path_of(name)).wait() == -signal.SIGKILL
    wait_until(lambda: jobs.empty() and memory_of(name) < KEPT_WARM)
