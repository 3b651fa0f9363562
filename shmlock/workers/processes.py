"""The one way to start a child that ends when its parent process does.

The two share a pipe, the lifeline, on which nothing is ever written. When the parent's end closes, the
kernel itself sends the child SIGKILL, whatever the child is busy with. (PR_SET_PDEATHSIG would do that
as soon as the forking *thread* ended.) When the child's end closes, a waiting parent wakes.
"""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import select
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NoReturn

from ..segment import native

UNKNOWN_EXITCODE = 255  # somebody else reaped the child, or SIGCHLD is ignored
_LONGEST_NAP = 0.1  # a fork made in C may keep a dead child's end open
_EXIT_PATIENCE = 2.0  # a parent that has called exec never goes
_SHORTEST_NAP = 0.0002  # a process closes its files a moment before it can be reaped

# Forks wait for this, so that each finds `_ends` whole and can close them all.
_ends_lock = threading.RLock()
_ends: dict[int, int | None] = {}  # each open end, and the thread whose next child is to keep it
_end_to_parent: int | None = None
_parent = 0  # which a fork server's child cannot ask the kernel for


def _drop_inherited_ends() -> None:
    global _end_to_parent
    for end, thread in _ends.items():
        if thread != threading.get_ident():
            with contextlib.suppress(OSError):
                os.close(end)
    _ends.clear()
    _end_to_parent = None
    _ends_lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(before=_ends_lock.acquire, after_in_parent=_ends_lock.release, after_in_child=_drop_inherited_ends)


def _close_end(end: int) -> None:
    with _ends_lock:
        if end in _ends:
            del _ends[end]
            os.close(end)


@contextlib.contextmanager
def new_lifeline() -> Iterator[tuple[int, int]]:
    """The child's end and the parent's, for a block that starts the child. Ctrl-C waits meanwhile."""
    _flush_streams()  # or both would print what is buffered
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        with _ends_lock:
            childs_end, parents_end = os.pipe()
            _ends.update({childs_end: threading.get_ident(), parents_end: None})
        try:
            yield childs_end, parents_end
        except BaseException:
            _close_end(parents_end)
            raise
        finally:
            _close_end(childs_end)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _hung_up(ends: Iterable[int], timeout: float) -> list[int]:
    poll = select.poll()
    for end in ends:
        poll.register(end, 0)
    return [end for end, _ in poll.poll(timeout * 1000)]


def parent_pid() -> int:
    """Still the same once it has ended."""
    return _parent


def parent_has_ended() -> bool:
    """For a child that `outlives_parent`."""
    return _end_to_parent is not None and bool(_hung_up([_end_to_parent], 0))


def wait_while(condition: Callable[[], object], patience: float = math.inf) -> None:
    """For what the kernel is about to finish, and tells nobody of."""
    deadline = time.monotonic() + patience
    while condition() and time.monotonic() < deadline:
        time.sleep(0.001)


def _parent_is_dying() -> bool:
    """Others may die first of one signal to the group, and its threads end one by one."""
    try:
        with open(f"/proc/{_parent}/status", "rb") as lines:
            status = {key: value.strip() for key, _, value in (line.partition(b":") for line in lines)}
    except OSError:
        return False
    is_killed = int(status.get(b"ShdPnd", b"0"), 16) >> (signal.SIGKILL - 1) & 1
    has_ended = status[b"State"][:1] in b"ZX" and int(status.get(b"Threads", b"1")) <= 1
    return bool(is_killed or parent_has_ended()) and not has_ended


def outlast_dying_parent() -> None:
    """Its lifeline may close before its segments do, and only the last to leave one removes it."""
    wait_while(_parent_is_dying, _EXIT_PATIENCE)


class Child:
    """A running or ended child. Any thread of its parent may use it. It is reaped once it is seen to have ended."""

    def __init__(self, pid: int, end: int) -> None:
        self.pid = pid
        self._end = end
        self._parent = os.getpid()
        self._exitcode: int | None = None

    def _reap(self) -> int | None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:
            return UNKNOWN_EXITCODE
        return os.waitstatus_to_exitcode(status) if pid else None

    @property
    def exitcode(self) -> int | None:
        """None while it runs, and negative for a signal. To a fork of the parent it has always ended."""
        if self._parent != os.getpid():
            return UNKNOWN_EXITCODE
        with _ends_lock:
            if self._exitcode is None and (exitcode := self._reap()) is not None:
                self._exitcode = exitcode
                _close_end(self._end)
        return self._exitcode

    def wait(self, timeout: float | None = None) -> int | None:
        """Its exit code, or None if `timeout` seconds pass first."""
        _wait([self], timeout, None)
        return self.exitcode

    def kill(self) -> None:
        """Sends SIGKILL, unless it has ended. It does not wait."""
        with _ends_lock, contextlib.suppress(ProcessLookupError):
            if self.exitcode is None:
                os.kill(self.pid, signal.SIGKILL)


def wait_for_any(children: Collection[Child], timeout: float | None = None) -> list[Child]:
    """Those that have ended, as soon as there is one. Empty after `timeout` seconds, or once our parent ends."""
    return _wait(children, timeout, _end_to_parent)


def _wait(children: Collection[Child], timeout: float | None, end_to_parent: int | None) -> list[Child]:
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    open_ends, nap = {child._end for child in children}, _LONGEST_NAP
    if end_to_parent is not None:
        open_ends.add(end_to_parent)
    while not (ended := [child for child in children if child.exitcode is not None]):
        if (left := deadline - time.monotonic()) <= 0:
            break
        if nap < 0.001:  # finer than poll can time
            time.sleep(min(nap, left))
        elif closed := _hung_up(open_ends, min(nap, left)):
            if end_to_parent in closed:
                break
            open_ends.difference_update(closed)
            nap = _SHORTEST_NAP / 2
        nap = min(nap * 2, _LONGEST_NAP)
    return ended


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError, RuntimeError):
            stream.flush()


def settle_in(parent: int, end: int, outlives_parent: bool) -> None:
    """A child's first act, however it was started."""
    global _parent, _end_to_parent
    _parent, _end_to_parent = parent, end
    _ends[end] = None
    os.set_inheritable(end, False)
    if not outlives_parent:
        fcntl.fcntl(end, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        if parent_has_ended():
            os.kill(os.getpid(), signal.SIGKILL)
    signal.set_wakeup_fd(-1)  # it leads to the parent's event loop
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        # Unlike SIG_IGN, a handler does not pass to the programs that the child runs.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        signal.siginterrupt(signal.SIGINT, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def move_out() -> None:
    """A child's last act. os._exit would lose its output and leave its last segments behind."""
    _flush_streams()
    if threading.active_count() == 1:
        native.leave_all()


def _call_multiprocessing(hook: str) -> None:
    """Its queues, locks and proxies must be told of a fork, and its queues flushed at the end."""
    if util := sys.modules.get("multiprocessing.util"):
        getattr(util, hook)()


def _live(
    function: Callable[..., object], args: tuple[object, ...], parent: int, end: int, outlives_parent: bool
) -> NoReturn:
    exitcode = 1
    try:
        try:
            settle_in(parent, end, outlives_parent)
            _call_multiprocessing("_run_after_forkers")
            function(*args)
            exitcode = 0
        except SystemExit as request:
            exitcode = request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None)
        except BaseException:
            traceback.print_exc()
        _call_multiprocessing("_run_finalizers")
        move_out()
    finally:
        os._exit(exitcode)


def fork_child(function: Callable[..., object], *args: object, outlives_parent: bool = False) -> Child:
    """Runs `function(*args)` in a fork that leaves Ctrl-C to its parent, and is killed when that process ends.

    Its exit code is 0 if the function returns; an exception is printed and gives 1. One that
    `outlives_parent` is not killed, and must ask `parent_has_ended` now and then.
    """
    parent = os.getpid()
    with new_lifeline() as (childs_end, parents_end):
        if not (pid := os.fork()):
            _live(function, args, parent, childs_end, outlives_parent)
        return Child(pid, parents_end)
