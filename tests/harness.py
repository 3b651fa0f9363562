"""Real processes for the tests, and ways to wait for a state."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from pathlib import Path

import psutil
import pytest

import shmlock
from shmlock.segment.names import file_name

ROOT = Path(__file__).resolve().parent.parent
SHM = Path("/dev/shm")
PATIENCE = 30  # seconds; only a failing test waits this long
NOBODY = 65534

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="changes user")


def wait_until(predicate, timeout=PATIENCE):
    """Returns the predicate's first true value."""
    deadline, pause = time.monotonic() + timeout, 0.0005
    while not (value := predicate()):
        assert time.monotonic() < deadline, f"{predicate} stayed false for {timeout} s"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.02)
    return value


def wait_for_waiters(name, count=1):
    wait_until(lambda: sum(waiter.alive for waiter in shmlock.inspect(name).waiters) == count)


def wait_for_holders(name, count=1):
    wait_until(lambda: sum(holder.alive for holder in shmlock.inspect(name).holders) == count)


def has_ended(*pids):
    """Whether each is a zombie or gone."""
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
                return False
    return True


def path_of(name):
    return SHM / file_name(name)


def pause_for_ever():
    while True:
        signal.pause()


def unshare(*flags):
    """The start of a command that runs in new namespaces. Skips the test where that is not allowed."""
    command = ["unshare", *(() if os.geteuid() == 0 else ("--map-root-user",)), *flags]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip(f"{' '.join(command)} is not allowed here")
    return command


def after_mounting(command):
    return [*unshare("--mount"), "sh", "-c", f'{command} && exec "$@"', "sh"]


def with_shm(options):
    return after_mounting(f"mount -t tmpfs -o {options} tmpfs /dev/shm")


class Child:
    """A process that the test started, in a process group of its own."""

    def __init__(self, pid):
        self.pid = pid
        self.exitcode = None

    def _status(self):
        # Not reaping keeps the pid, and so the group, ours to signal until the test ends.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def has_ended(self):
        return self._status() is not None

    def is_stopped(self):
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def wait(self, timeout=PATIENCE):
        """Its exit code, negative for a signal. It stays a zombie until `reap` or the end of the test."""
        if self.exitcode is None:
            status = wait_until(self._status, timeout)
            self.exitcode = status.si_status if status.si_code == os.CLD_EXITED else -status.si_status
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
        self.wait()

    def stop(self):
        self.send_signal(signal.SIGSTOP)
        wait_until(self.is_stopped)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def reap(self):
        """Kills what is left of it and of its process group, and frees its pid."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.kill()
        self._collect()
        self.reap = lambda: None

    def _collect(self):
        os.waitpid(self.pid, 0)


class Fork(Child):
    def __init__(self, function, args, kwargs):
        self._outcome = tempfile.TemporaryFile()  # noqa: SIM115
        super().__init__(os.fork())
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, 0)
        if not self.pid:
            try:
                try:
                    outcome = pickle.dumps((True, function(*args, **kwargs)))
                except BaseException:
                    outcome = pickle.dumps((False, traceback.format_exc()))
                self._outcome.write(outcome)
                self._outcome.flush()
            finally:
                os._exit(0)

    def result(self, timeout=PATIENCE):
        """What the function returned. If it raised, the test fails with its traceback."""
        assert self.wait(timeout) == 0
        self._outcome.seek(0)
        returned, value = pickle.load(self._outcome)
        assert returned, value
        return value

    def _collect(self):
        super()._collect()
        self._outcome.close()


class Program(Child):
    """Talked to in lines. Its errors go to the test's own."""

    def __init__(self, argv, **options):
        self._process = subprocess.Popen(
            argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, process_group=0, **options
        )
        super().__init__(self._process.pid)

    def read_line(self, timeout=PATIENCE):
        """Without its end. Empty once the program has closed its output."""
        line, deadline = b"", time.monotonic() + timeout
        while not line.endswith(b"\n"):
            ready = select.select([self._process.stdout], [], [], max(deadline - time.monotonic(), 0))[0]
            assert ready, f"pid {self.pid} printed no line in {timeout} s"
            if not (byte := self._process.stdout.read(1)):
                break
            line += byte
        return line.decode().rstrip("\n")

    def write_line(self, line=""):
        self._process.stdin.write(f"{line}\n".encode())

    def _collect(self):
        self._process.wait()
        self._process.stdin.close()
        self._process.stdout.close()


class Children:
    """Starts processes, and ends them all with the test."""

    def __init__(self):
        self.started = []

    def _keep(self, child):
        self.started.append(child)
        return child

    def fork(self, function, *args, **kwargs):
        return self._keep(Fork(function, args, kwargs))

    def run(self, argv, **options):
        return self._keep(Program([str(word) for word in argv], **options))

    def python(self, code, *args, prefix=(), env=None):
        """An unrelated interpreter, with os, signal, sys, time and shmlock imported, and output unbuffered."""
        code = f"import os, signal, sys, time, shmlock\n{textwrap.dedent(code)}"
        return self.run([*prefix, sys.executable, "-uc", code, *args], env={**os.environ, **(env or {})})

    def end_all(self):
        for child in self.started:
            child.reap()
