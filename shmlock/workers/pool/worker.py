"""A worker: claim a task, run it, reply."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ...data.failures import keep_first_error, pack
from ...data.queue import ShutDown
from ...errors import NoRoomError
from .board import CANCELLED, DEADLINE, FIRST_WORKER, READY, ROW_WORDS, TASK, Board
from .channels import (
    CONTINUED,
    LARGEST_PART,
    NUDGE,
    PART,
    PAUSE_AT,
    RAISED,
    REPLY_END,
    RETURNED,
    SKIPPED,
    SMALL_PART,
    TASK_END,
    Channel,
    Tasks,
)

_T = TypeVar("_T")

STOP_SIGNALS = {signal.SIGTERM, signal.SIGHUP}


class Terms(NamedTuple):
    """What the parent tells the supervisor, and the supervisor each worker."""

    tasks: Tasks
    replies: Channel
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    max_tasks: int | None
    spawns: bool


class _Worker:
    def __init__(self, terms: Terms, index: int) -> None:
        self._replies = terms.replies
        self._board = Board(terms.tasks)
        self._errand = terms.tasks._errand()
        self._row = index * ROW_WORDS
        self._mark = FIRST_WORKER + index
        self._large = PAUSE_AT // self._board.places  # smaller tasks never fill the queue
        self._time_left = 0
        self._pid = os.getpid()
        self._board.words[self._row + READY] = 1

    def serve_one(self) -> bool:
        """Whether a task ran. If this process dies before the claim, the queue delivers the task again."""
        errand, board = self._errand, self._board
        errand.take(True, None)
        task = errand.load()
        self._time_left, ticket = TASK_END.unpack_from(task, -TASK_END.size)
        board.words[self._row + TASK] = ticket
        claimed = board.claim(ticket, self._mark)
        if not claimed and board.state(ticket) == CANCELLED:
            self._replies.put_small(REPLY_END.pack(ticket, SKIPPED))
        errand.finish()
        if claimed:
            if len(task) > self._large:
                self._replies.put_small(NUDGE)
            try:
                self._reply(self._run(task), ticket, RETURNED)
            except BaseException as error:
                if os.getpid() != self._pid:  # a fork that the task made must not answer for it
                    raise
                self._reply(self._timed(pack, error), ticket, RAISED)
        board.words[self._row + TASK] = 0
        return claimed

    def _run(self, task: bytes) -> bytes:
        """The clock stands still during the wait for the group."""
        function, args, kwargs, group = self._timed(pickle.loads, task)
        if group is None and not self._time_left:
            return pickle.dumps(function(*args, **kwargs), pickle.HIGHEST_PROTOCOL)
        with group or contextlib.nullcontext():
            result = self._timed(lambda: function(*args, **kwargs))
        return self._timed(pickle.dumps, result, pickle.HIGHEST_PROTOCOL)

    def _timed(self, function: Callable[..., _T], *args: Any) -> _T:
        if not self._time_left or os.getpid() != self._pid:
            return function(*args)
        word = self._row + DEADLINE
        deadline = self._board.words[word] = time.monotonic_ns() + self._time_left
        try:
            return function(*args)
        finally:
            # Too late: the kill is on its way, and must not find this worker at another task.
            while os.getpid() == self._pid and not self._board.swap(word, deadline, 0):
                signal.pause()
            self._time_left = max(deadline - time.monotonic_ns(), 1)

    def _reply(self, body: bytes, ticket: int, kind: int) -> None:
        """In parts, and in small ones once /dev/shm has had no room for a large one."""
        if os.getpid() != self._pid:
            raise SystemExit
        start, size = 0, LARGEST_PART
        while True:
            is_last = len(body) - start <= size
            end = REPLY_END.pack(ticket, (kind if is_last else PART) | (CONTINUED if start else 0))
            part = body[start:] + end if is_last else b"".join((memoryview(body)[start : start + size], end))
            if size == SMALL_PART:
                self._replies.put_small(part, PAUSE_AT)
            else:
                try:
                    self._replies._put_paced(part, PAUSE_AT, None)
                except NoRoomError:
                    size = SMALL_PART
                    continue
            if is_last:
                return
            start += size


def work(terms: Terms, index: int) -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        if terms.initializer is not None:
            terms.initializer(*terms.initargs)
    except BaseException as error:
        keep_first_error(terms.tasks, error)
        return
    worker, done = _Worker(terms, index), 0
    with contextlib.suppress(ShutDown):
        while done != terms.max_tasks:
            done += worker.serve_one()
