import itertools
import os
import signal
import subprocess
import sys

import psutil
import pytest
from commands import UNTIL_TOLD
from harness import PATIENCE, wait_until

import shmlock


def test_it_is_subprocess_run_under_a_permit():
    gpus = shmlock.Semaphore(3)
    with gpus:
        script = "cat; echo $GPU $OWN; echo oops >&2; exit 3"
        options = {"input": "in ", "capture_output": True, "text": True, "env": {"OWN": "x"}, "shell": True}
        ended = shmlock.run(gpus.hold(), script, slot_env="GPU", **options)
        assert (ended.args, ended.returncode, ended.stdout, ended.stderr) == (script, 3, "in 1 x\n", "oops\n")
        assert gpus.get_value() == 2


@pytest.mark.parametrize(
    ("argv", "options", "error", "marked"),
    [
        (["false"], {"check": True}, subprocess.CalledProcessError, False),
        (["no-such-program"], {}, FileNotFoundError, False),
        (["true"], {"no_such_option": 1}, TypeError, False),
        (["true"], {"slot_env": "GPU"}, ValueError, False),
        (["true"], {"capture_output": True, "stdout": subprocess.DEVNULL}, ValueError, False),
        ([], {}, IndexError, False),
        (["sleep", "100"], {"timeout": 0.05}, subprocess.TimeoutExpired, True),
    ],
)
def test_a_failure_leaves_no_hold_and_no_descriptor(argv, options, error, marked):
    lock = shmlock.Lock()
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(error):
        shmlock.run(lock, argv, **options)
    assert (lock.locked(), bool(lock.abandoned)) == (False, marked)
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert shmlock.run(lock, ["true"]).returncode == 0


def test_a_lock_with_several_ways_in_is_refused():
    with pytest.raises(TypeError, match="read_lock"):
        shmlock.run(shmlock.RWLock(), ["true"])


def test_the_holds_timeout_limits_the_wait(children, tmp_path):
    def attempt():
        with pytest.raises(shmlock.LockTimeout):
            shmlock.run(lock.hold(timeout=0), ["touch", tmp_path / "ran"])

    with (lock := shmlock.Lock()):
        children.fork(attempt).result()
    assert not (tmp_path / "ran").exists()


def test_a_job_dies_inside_the_callers_own_hold(children):
    lock = shmlock.RLock()
    with lock:
        assert shmlock.run(lock, ["sh", "-c", "kill -9 $$"]).returncode == -signal.SIGKILL
        assert lock.abandoned
        assert children.fork(lock.acquire, False).result() is False
        assert [one.pid for one in shmlock.inspect(lock.name).holders] == [os.getpid()]
    assert not lock.locked()


def test_a_dead_job_spoils_only_its_own_permit():
    permits = shmlock.Semaphore(2)
    with permits:
        shmlock.run(permits, ["sh", "-c", "kill -9 $$"])
        with permits as second:
            assert second == (1, True)
    with permits as first, permits as second:
        assert (first, second) == ((0, False), (1, False))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_hold_ends_with_the_job_when_the_caller_is_ended(children, name, number):
    lock = shmlock.Lock(name)
    code = """
        signal.signal(signal.SIGINT, lambda *_: sys.exit(3))
        shmlock.run(shmlock.Lock(sys.argv[1]), sys.argv[2:])
    """
    caller = children.python(code, name, *UNTIL_TOLD)
    job = int(caller.read_line())
    wait_until(lambda: shmlock.inspect(name).holders[0].pid == job)
    caller.send_signal(number)
    caller.wait()
    assert lock.locked() == (number == signal.SIGKILL)
    if number == signal.SIGKILL:
        caller.write_line()
    assert wait_until(lambda: lock.abandoned).pid == job


def interrupt_at_call(count):
    """Python takes a signal as a function begins and as a call returns. This raises one at the `count`th of those."""
    calls = itertools.count()

    def profile(frame, event, argument):
        caller = frame if event == "c_return" else frame.f_back
        is_ours = caller.f_code.co_filename.endswith(("shmlock/locks/jobs.py", "contextlib.py"))
        is_with = getattr(argument, "__name__", "") in ("__enter__", "__exit__")  # which takes no signal
        if is_ours and event in ("call", "c_return") and not is_with and next(calls) == count:
            raise KeyboardInterrupt

    sys.setprofile(profile)


@pytest.mark.parametrize("argv", [["true"], ["cat"]], ids=["ends", "times out"])
def test_ctrl_c_at_any_call_keeps_the_hold_for_as_long_as_the_job(children, argv):
    def jobs():
        return [job for job in psutil.Process().children() if job.status() != psutil.STATUS_ZOMBIE]

    def interrupt_each():
        lock = shmlock.Lock()
        descriptors = len(os.listdir("/proc/self/fd"))
        for count in itertools.count():
            stdin, keep_open = os.pipe()
            try:
                interrupt_at_call(count)
                shmlock.run(lock, argv, env={}, stdin=stdin, timeout=0 if argv == ["cat"] else None)
            except KeyboardInterrupt:  # inside this block its traceback keeps every frame alive
                wait_until(lambda: lock.locked() or not jobs())
                os.close(keep_open)
                os.close(stdin)
                assert lock.acquire(timeout=PATIENCE), count
                lock.release()
                assert len(os.listdir("/proc/self/fd")) == descriptors, count
                continue
            except subprocess.TimeoutExpired:
                pass
            return count

    assert children.fork(interrupt_each).result(2 * PATIENCE) > 20
