"""What the pool's tests run in workers, and ways to watch those."""

import ctypes
import faulthandler
import os
import resource
import signal
from pathlib import Path

from harness import PATIENCE, pause_for_ever, wait_until

import shmlock


def state(pool):
    return shmlock.inspect(pool.name).state


def workers_of(pool):
    """Once they are all there."""
    return wait_until(lambda: len(pids := state(pool)["workers"]) == pool.max_workers and pids)


def echo(value=None):
    return value


def wait_for(event, value=None):
    assert event.wait(PATIENCE)
    return value


def occupy(pool, event):
    """Keeps every worker busy until the event is set."""
    futures = [pool.submit(wait_for, event, "done") for _ in range(pool.max_workers)]
    wait_until(lambda: all(future.running() for future in futures))
    return futures


def fail(how):
    if how == "raise":
        raise KeyError("on purpose")
    if how == "sys.exit":
        raise SystemExit(4)
    if how == "os._exit":
        os._exit(0)
    if how == "segfault":
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(0)
    if how == "hang":
        pause_for_ever()
    signal.raise_signal(signal.SIGKILL)


def tally(path, mark="x"):
    """Counts runs in a way that no kill undoes. Returns how many there have been."""
    with open(path, "a") as file:
        file.write(mark)
    return len(Path(path).read_text())


def fail_at_first(path, times, how):
    if (run := tally(path)) <= times:
        fail(how)
    return run


class FailsToLoad:
    def __init__(self, how):
        self.how = how

    def __reduce__(self):
        return fail, (self.how,)


class FailsToDump(FailsToLoad):
    def __reduce__(self):
        fail(self.how)
