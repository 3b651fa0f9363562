"""A started pool, as its parent has it: the supervisor, and the thread that turns replies into outcomes."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
from concurrent.futures import InvalidStateError
from concurrent.futures.process import BrokenProcessPool

from ...data.failures import kept_error, unpack
from ...data.queue import Empty, ShutDown
from ...errors import ClosedError, DeadlockError, NoRoomError, ShmLockError
from ...segment.files import attached_pids
from ..errors import WorkerDied
from ..processes import Child, wait_while
from .board import PID, ROW_WORDS, Board, lay_out
from .channels import CONTINUED, NUDGE, PART, RAISED, REPLY_END, RETURNED
from .sender import Sender
from .spawning import start_child
from .supervisor import supervise
from .task import Call, Task
from .worker import Terms

_TICK = 0.1  # how late the supervisor's death may be noticed
_ORPHAN_PATIENCE = 5.0

_running: set[Dispatcher] = set()
_exiting = False


class BrokenPool(ShmLockError, BrokenProcessPool):
    """The pool cannot go on: its initializer failed, or its supervisor died. `__cause__` says which."""


def shut_down_error() -> RuntimeError:
    return RuntimeError("cannot schedule new futures after shutdown")


class Dispatcher:
    """It does not refer to its WorkerPool, so that dropping the pool can shut it down."""

    def __init__(self, terms: Terms, workers: int, method: str) -> None:
        if _exiting:
            raise shut_down_error()
        self._tasks, self._replies = terms.tasks, terms.replies
        self._replies._never_spins = True  # the thread that the last reply woke needs the GIL
        self._closing = False
        self._cause: BaseException | None = None
        self._parts: dict[int, bytearray] = {}  # of replies that are still arriving
        self._ended = threading.Event()
        lay_out(self._tasks, workers)
        try:
            self._supervisor: Child = start_child(method, supervise, terms, outlives_parent=True)
            self._board = Board(self._tasks)
            self._sender = Sender(self._tasks, self._replies, self._board)
            self._collector = threading.Thread(target=self._collect, name="shmlock pool collector", daemon=True)
            _running.add(self)
            self._collector.start()
        except BaseException:
            _running.discard(self)
            self.kill()
            raise

    def submit(self, call: Call, time_limit: int, retries: int) -> Task:
        if self._closing:
            raise self._refusal()
        task = Task(self._board, call, time_limit, retries)
        self._sender.backlog.append(task)
        if self._closing and task.cancel():  # the collector may have had its last look
            raise self._refusal()
        self._sender.pump()
        return task

    def close(self) -> None:
        """The pool ends once its tasks have."""
        self._closing = True
        with contextlib.suppress(ShutDown, ClosedError, NoRoomError):
            self._replies.put(NUDGE)

    def cancel_pending(self) -> None:
        """Newest first, so that none starts in place of one that was cancelled."""
        for task in reversed(self._unfinished()):
            task.cancel()

    def kill(self) -> None:
        self._closing = True
        with contextlib.suppress(ClosedError):
            self._tasks.shutdown(immediate=True)

    def check_can_wait(self) -> None:
        if self._sender.is_at_work_in_this_thread() and threading.current_thread() is not self._collector:
            raise DeadlockError("shutdown() would wait for the submit() that it has interrupted. Pass wait=False.")

    def join(self) -> None:
        """An interrupted wait ends the workers, which do not hear Ctrl-C themselves."""
        if threading.current_thread() is self._collector:
            return
        for task in self._unfinished():
            task._monitor.let_go()  # concurrent.futures.wait locks them in a loop, which Ctrl-C can cut short
        try:
            self._ended.wait()  # an interrupted Thread.join takes the thread for ended
        except KeyboardInterrupt:
            self.kill()
            self._ended.wait()
            raise
        self._collector.join()

    def detach(self) -> None:
        self._board.close()
        self._tasks.close()
        self._replies.close()

    def _unfinished(self) -> list[Task]:
        waiting = self._sender.backlog.copy()  # first, since a task leaves it last
        return [*self._sender.in_flight.copy().values(), *waiting]

    def _refusal(self) -> RuntimeError:
        if self._cause is None:
            return shut_down_error()
        error = BrokenPool(f"The pool is broken, and a new one is needed. {type(self._cause).__name__}: {self._cause}")
        error.__cause__ = self._cause
        return error

    # The rest runs in the collector thread.

    def _collect(self) -> None:
        try:
            self._read_replies()
        except BaseException as error:  # such as SystemExit from a callback
            self._cause = error
            self.kill()
        try:
            self._wind_up()
        finally:
            self.detach()
            _running.discard(self)
            self._ended.set()

    def _read_replies(self) -> None:
        sender, get = self._sender, self._replies.get
        while True:
            try:
                self._settle(get(True, _TICK))
            except Empty:
                if self._supervisor.exitcode is not None:
                    self._replies.shutdown()
            except ShutDown:
                return
            if sender.backlog:
                sender.pump()
            if self._closing and not sender.backlog and not sender.in_flight:
                self._tasks.shutdown()

    def _settle(self, reply: bytes) -> None:
        ticket, kind = REPLY_END.unpack_from(reply, -REPLY_END.size)
        if (task := self._sender.in_flight.get(ticket)) is None:
            return
        whole: bytes | bytearray = reply
        if kind & CONTINUED:
            kind -= CONTINUED
            whole = self._parts[ticket]
            del whole[-REPLY_END.size :]
            whole += reply
        if kind == PART:
            self._parts[ticket] = whole if isinstance(whole, bytearray) else bytearray(whole)
            return
        self._parts.pop(ticket, None)
        if kind == RETURNED:
            try:
                result = pickle.loads(whole)
            except Exception as error:
                task._fail(error)
            else:
                task._call = None
                try:  # noqa: SIM105 - on the path of every task
                    task.set_result(result)
                except InvalidStateError:  # its owner has set it
                    pass
        elif kind != RAISED:
            task._drop()
        elif task._retries and not self._tasks.is_discarding():
            task._retries -= 1
            task._mark_running()
            self._sender.backlog.append(task)
        else:
            task._fail(unpack(bytes(whole[: -REPLY_END.size])))
        self._sender.land(ticket)

    def _wind_up(self) -> None:
        exitcode = self._supervisor.wait()
        self._cause = self._cause or kept_error(self._tasks)
        if self._cause is None and not self._tasks.is_shut_down():
            self._cause = WorkerDied(self._supervisor.pid, exitcode, "while it supervised the pool")
        self._closing = True
        self._outwait_orphans()
        for task in self._unfinished():
            if self._cause is not None or task.running() or not task._drop():
                task._fail(self._refusal() if self._cause else BrokenPool("The pool's workers were killed"))

    def _outwait_orphans(self) -> None:
        """The kernel is killing a dead supervisor's workers. The last to leave a segment removes it."""
        orphans = set(self._board.words[PID : self._board.workers * ROW_WORDS : ROW_WORDS])
        wait_while(lambda: orphans.intersection(attached_pids(self._tasks._attachment.fileno())), _ORPHAN_PATIENCE)


def _finish_at_exit() -> None:
    """Pending tasks still run, as with the standard executors, unless it is Ctrl-C that ends the program."""
    global _exiting
    _exiting = True
    dispatchers = list(_running)
    for dispatcher in dispatchers:
        dispatcher.close()
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            dispatcher.kill()
    for dispatcher in dispatchers:
        dispatcher.join()


def _detach_in_fork() -> None:
    while _running:
        _running.pop().detach()


# Unlike atexit, this also runs in multiprocessing's children.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_detach_in_fork)
