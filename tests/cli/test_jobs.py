import contextlib
import itertools
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from commands import UNTIL_TOLD
from harness import PATIENCE, has_ended, pause_for_ever, wait_until

import shmlock
from shmlock.segment.layout import offset_of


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
        (["true"], {"user": "no-such-user"}, KeyError, False),
        (["true"], {"stdout": "out.log"}, AttributeError, False),
        (["true"], {"umask": 2**40}, OverflowError, False),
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


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_warning_that_stops_the_start_leaves_no_mark(children):
    def call():  # in a child, since Popen itself leaks its pipes here
        with pytest.raises(RuntimeWarning, match="buffering"):
            shmlock.run(lock, ["true"], bufsize=1, capture_output=True)

    lock = shmlock.Lock()
    children.fork(call).result()
    assert not lock.abandoned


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


@pytest.fixture
def leave_behind():
    """Runs a job that starts a background process. That ends with the test, or at `leave_behind.end()`."""
    reader, writer = os.pipe()

    def run(hold, ending, **options):
        shmlock.run(hold, f"exec 3<&0; cat <&3 & {ending}", shell=True, stdin=stdin, **options)

    with open(reader) as stdin, open(writer, "w") as kept_open:
        run.end = kept_open.close
        yield run


@contextlib.contextmanager
def offspring_of_a_dead_job(hold):
    """It has ended, with all its descriptors closed, by the time the block is left."""
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "w"):
        script = "exec 3<&0; cat <&3 >/dev/null & echo $!; kill -9 $$"
        pid = int(shmlock.run(hold, script, shell=True, stdin=stdin, stdout=subprocess.PIPE).stdout)
        yield
    wait_until(lambda: has_ended(pid))


def wait_for_job(lock):
    wait_until(lambda: {one.pid for one in shmlock.inspect(lock.name).holders} - {os.getpid()})


def test_a_repair_after_a_dead_job_stands():
    with (lock := shmlock.RLock()):
        shmlock.run(lock, ["sh", "-c", "kill -9 $$"])
        assert lock.abandoned
        lock.mark_repaired()
    with lock:
        assert not lock.abandoned


@pytest.mark.parametrize("then", ["releases", "repairs", "runs another", "is killed"])
def test_what_a_dead_job_started_outlasts_the_callers_own_hold(children, leave_behind, then):
    def call():
        with lock:
            leave_behind(lock, "kill -9 $$")
            assert lock.abandoned
            if then == "repairs":
                lock.mark_repaired()
            elif then == "runs another":
                shmlock.run(lock, ["true"])
            elif then == "is killed":
                os.kill(os.getpid(), signal.SIGKILL)

    lock = shmlock.RLock()
    assert children.fork(call).wait() == (-signal.SIGKILL if then == "is killed" else 0)
    assert not lock.acquire(timeout=0.05)
    leave_behind.end()
    with lock.hold(timeout=PATIENCE):
        assert lock.abandoned


def test_the_callers_own_hold_outlasts_what_a_dead_job_started(children, leave_behind):
    lock = shmlock.RLock()
    with lock:
        with offspring_of_a_dead_job(lock):
            pass
        assert children.fork(lock.acquire, timeout=0.05).result() is False
        assert [one.pid for one in shmlock.inspect(lock.name).holders] == [os.getpid()]
        assert lock.abandoned
        leave_behind(lock, "true")  # which has no share in the hold, since its job finished
    assert lock.acquire(timeout=PATIENCE)
    lock.release()


def test_what_a_dead_writer_started_keeps_readers_out_after_a_downgrade(children, leave_behind):
    def read():
        with pytest.raises(shmlock.LockTimeout), lock.read_lock(timeout=0.05):
            pass

    lock = shmlock.RWLock()
    with contextlib.ExitStack() as reading:
        with lock.write_lock():
            leave_behind(lock.write_lock(), "kill -9 $$")
            reading.enter_context(lock.read_lock())
        children.fork(read).result()
    leave_behind.end()
    with lock.write_lock(timeout=PATIENCE):
        assert lock.abandoned


@pytest.mark.parametrize("early", [False, True])
def test_a_repair_stands_only_if_it_began_after_the_offspring_of_a_dead_job_ended(children, early):
    def read():
        with lock.read_lock(timeout=PATIENCE):
            return bool(lock.abandoned)

    lock = shmlock.RWLock()
    lock.acquire_write()
    with offspring_of_a_dead_job(lock.write_lock()):
        assert lock.abandoned
    assert early or lock.abandoned
    lock.mark_repaired()
    with lock.read_lock():
        lock.release_write()
        assert children.fork(read).result() is early
    assert bool(lock.abandoned) is early


def test_a_members_repair_does_not_cover_offspring_that_outlived_its_look():
    lock = shmlock.GroupLock(2)
    lock.acquire(0)
    with offspring_of_a_dead_job(lock.group(0)):
        lock.release(0)
        lock.acquire(0)
        assert lock.abandoned
    shmlock.recover(lock.name)
    lock.mark_repaired()
    lock.release(0)
    assert lock.abandoned


@pytest.mark.parametrize("dies", ["job", "caller"])
def test_a_job_of_a_signal_handler_leaves_the_outer_job_its_share(children, name, dies):
    lock = shmlock.RLock(name)
    code = """
        lock = shmlock.RLock(sys.argv[1])
        signal.signal(signal.SIGUSR1, lambda *_: print(shmlock.run(lock, ["true"]).returncode, flush=True))
        shmlock.run(lock, "exec 3<&0; cat <&3 & echo $$; wait", shell=True)
    """
    caller = children.python(code, name)
    job = int(caller.read_line())
    wait_until(lambda: shmlock.inspect(name).holders[0].pid == job)
    wait_until(lambda: psutil.Process(caller.pid).status() == psutil.STATUS_SLEEPING)
    caller.send_signal(signal.SIGUSR1)
    assert caller.read_line() == "0"
    assert shmlock.inspect(name).holders[0].pid == job
    os.kill(job if dies == "job" else caller.pid, signal.SIGKILL)
    caller.wait()
    assert not lock.acquire(timeout=0.05)
    caller.reap()
    with lock.hold(timeout=PATIENCE):
        assert lock.abandoned.pid == job


@pytest.mark.parametrize("before", ["_share", "fork_exec"])
def test_a_dead_job_spoils_its_own_permit_though_the_caller_took_another_meanwhile(before):
    def take_another(frame, event, function):  # as a signal handler might
        if event == "c_call" and function.__name__ == before:
            sys.setprofile(None)
            permits.acquire()

    permits = shmlock.Semaphore(2)
    sys.setprofile(take_another)
    shmlock.run(permits, ["sh", "-c", "kill -9 $$"])
    assert sys.getprofile() is None
    permits.release()
    with permits as one, permits as other:
        assert {tuple(one), tuple(other)} == {(0, True), (1, False)}


@pytest.mark.parametrize("when", ["starts", "runs"])
def test_another_threads_fork_is_no_offspring_of_a_job(children, when):
    def fork_in_another_thread():
        with ThreadPoolExecutor() as threads:
            threads.submit(children.fork, pause_for_ever).result()

    def argv():
        if when == "starts":
            fork_in_another_thread()
        yield from ["sh", "-c", "read line; kill -9 $$"]

    lock = shmlock.Lock()
    reader, writer = os.pipe()
    with ThreadPoolExecutor() as threads, open(reader) as stdin, open(writer, "w") as lines:
        running = threads.submit(shmlock.run, lock, argv(), stdin=stdin)
        try:
            wait_for_job(lock)
            if when == "runs":
                children.fork(pause_for_ever)
        finally:
            print(file=lines, flush=True)
        assert running.result(PATIENCE).returncode == -signal.SIGKILL
    with lock.hold(timeout=PATIENCE):
        assert lock.abandoned


def test_a_job_with_a_preexec_fn_has_its_share(leave_behind):
    lock = shmlock.Lock()
    leave_behind(lock, "kill -9 $$", preexec_fn=os.getpid)
    assert not lock.acquire(timeout=0.05)


def test_a_release_by_another_thread_during_a_job_leaves_a_sound_lock(children):
    lock = shmlock.Lock()
    reader, writer = os.pipe()
    with ThreadPoolExecutor() as threads, open(reader) as stdin:
        with open(writer, "w"):
            running = threads.submit(shmlock.run, lock, ["cat"], stdin=stdin)
            wait_for_job(lock)
            lock.release()
        assert isinstance(running.exception(PATIENCE), RuntimeError)
    with lock:
        assert [one.pid for one in shmlock.inspect(lock.name).holders] == [os.getpid()]
        assert children.fork(lock.acquire, timeout=0.05).result() is False


@pytest.mark.parametrize("step", ["pinned", "moved", "job_ended", "called_in", "bequeathed"])
def test_a_caller_halted_at_any_step_of_a_loan_is_neither_robbed_nor_missed(stepping, name, step):
    lock = shmlock.RLock(name)
    code = """
        arm(sys.argv[2], signal.SIGSTOP)
        with (lock := shmlock.RLock(sys.argv[1])):
            shmlock.run(lock, ["true"])
            shmlock.run(lock, "exec 3<&0; cat <&3 & kill -9 $$", shell=True)
    """
    caller = stepping(code, name, f"loan.{step}")
    wait_until(caller.is_stopped)
    assert not lock.acquire(timeout=0.05)
    caller.reap()  # and cat with it
    with lock.hold(timeout=PATIENCE):
        assert lock.abandoned


def test_a_dead_job_spoils_only_its_own_permit():
    permits = shmlock.Semaphore(2)
    with permits:
        shmlock.run(permits, ["sh", "-c", "kill -9 $$"])
        with permits as second:
            assert second == (1, True)
    with permits as first, permits as second:
        assert (first, second) == ((0, False), (1, False))


@pytest.mark.parametrize("options", [{"cwd": "/no/such/folder"}, {"env": {1: "one"}}])
def test_a_permit_stays_abandoned_until_a_job_has_been_told(options):
    def told():
        return shmlock.run(permits, ["printenv", "SHMLOCK_ABANDONED"], capture_output=True).stdout

    permits = shmlock.Semaphore(1)
    shmlock.run(permits, ["sh", "-c", "kill -9 $$"])
    with pytest.raises((FileNotFoundError, TypeError)):
        shmlock.run(permits, ["true"], **options)
    assert [told(), told()] == [b"1\n", b""]


def test_a_permit_stays_abandoned_after_ctrl_c_between_taking_it_and_starting_the_job():
    def interrupt(frame, event, argument):
        if event == "call" and frame.f_code.co_name == "run_job":
            raise KeyboardInterrupt

    permits = shmlock.Semaphore(1)
    shmlock.run(permits, ["sh", "-c", "kill -9 $$"])
    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        shmlock.run(permits, ["true"])
    with permits.hold(timeout=PATIENCE) as permit:
        assert permit.abandoned


def test_telling_a_job_of_a_death_is_not_telling_the_caller(children):
    def die_inside():
        lock.acquire(0)
        os.kill(os.getpid(), signal.SIGKILL)

    with (lock := shmlock.GroupLock(2)).group(0):
        children.fork(die_inside).wait()
        shmlock.run(lock.group(0), ["printenv", "SHMLOCK_ABANDONED"], check=True)
        lock.mark_repaired()
    assert lock.abandoned


def test_a_job_is_told_of_offspring_that_outlived_a_repair():
    with (lock := shmlock.RLock()):
        with offspring_of_a_dead_job(lock):
            assert lock.abandoned
            lock.mark_repaired()
        shmlock.run(lock, ["printenv", "SHMLOCK_ABANDONED"], check=True)


@pytest.mark.parametrize("options", [{}, {"timeout": PATIENCE}])
def test_a_job_whose_exit_status_is_lost_counts_as_dead(children, leave_behind, options):
    def call():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        leave_behind(lock, "kill -9 $$", **options)

    lock = shmlock.Lock()
    assert children.fork(call).wait() == 0
    assert not lock.acquire(timeout=0.05)
    leave_behind.end()
    with lock.hold(timeout=PATIENCE):
        assert lock.abandoned


def test_a_dead_job_that_somebody_else_reaped_is_marked_after_an_exception():
    def reap_and_raise(frame, event, argument):  # as a signal handler might
        if event == "call" and frame.f_code.co_name == "communicate":
            os.waitpid(frame.f_locals["self"].pid, 0)
            raise ZeroDivisionError

    lock = shmlock.Lock()
    sys.setprofile(reap_and_raise)
    with pytest.raises(ZeroDivisionError):
        shmlock.run(lock, ["sh", "-c", "kill -9 $$"])
    assert lock.abandoned


@pytest.mark.parametrize(("script", "marked"), [("exit 3", False), ("kill -9 $$", True)])
def test_how_a_job_ended_is_known_though_ctrl_c_came_as_it_was_reaped(script, marked):
    def interrupt(frame, event, function):
        if event == "c_return" and function is os.waitpid and frame.f_code.co_name == "_try_wait":
            raise KeyboardInterrupt

    lock = shmlock.Lock()
    sys.setprofile(interrupt)
    with pytest.raises(KeyboardInterrupt):
        shmlock.run(lock, ["sh", "-c", script])
    assert bool(lock.abandoned) == marked


def test_a_death_is_marked_though_the_wait_to_mark_it_was_interrupted(children, stepping, name):
    def interrupt(_, frame):
        if frame.f_code.co_name == "run_job" and getattr(frame.f_locals.get("job"), "returncode", None):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise ZeroDivisionError

    def call():
        signal.signal(signal.SIGALRM, interrupt)
        with pytest.raises(ZeroDivisionError), lock.group(0):
            signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
            shmlock.run(lock.group(0), ["sh", "-c", "kill -9 $$"])

    lock = shmlock.GroupLock(name)
    code = """
        with (hold := shmlock.GroupLock(sys.argv[1]).group(0)):
            arm("guard.entered", signal.SIGSTOP)
            shmlock.run(hold, ["sh", "-c", "kill -9 $$"])
    """
    stuck = stepping(code, name)
    wait_until(stuck.is_stopped)
    children.fork(call).result()
    stuck.send_signal(signal.SIGCONT)
    assert stuck.wait() == 0
    shmlock.recover(name)
    assert lock._load(offset_of("mark", "deaths")) == 2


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


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("argv", [["true"], ["cat"]], ids=["ends", "times out"])
def test_ctrl_c_at_any_call_keeps_the_hold_for_as_long_as_the_job(children, argv, nested):
    def jobs():
        return [job for job in psutil.Process().children() if job.status() != psutil.STATUS_ZOMBIE]

    def interrupt_each():
        lock = shmlock.RLock() if nested else shmlock.Lock()
        descriptors = len(os.listdir("/proc/self/fd"))
        for count in itertools.count():
            stdin, keep_open = os.pipe()
            try:
                with lock if nested else contextlib.nullcontext():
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
