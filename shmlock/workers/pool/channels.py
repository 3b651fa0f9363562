"""A pool's two queues, and what is said on them.

A task is its pickled call, its time limit and its ticket. A reply is its body, the ticket, and one byte
for its kind. Pickle ignores what follows its own end, so neither has to be cut up to be read.
"""

from __future__ import annotations

import struct
import time
from collections.abc import Callable

from ...data.queue import Queue
from ...diagnostics.worker_layout import POOL_WORDS
from ...errors import NoRoomError
from ...segment.layout import offset_of
from ...segment.native import lib

TASK_END = struct.Struct("=QQ")
REPLY_END = struct.Struct("=QB")
RETURNED, RAISED, SKIPPED, PART, NO_NEWS = range(5)
CONTINUED = 0x80  # added to a kind: its body goes on from the PART before it
NUDGE = REPLY_END.pack(0, NO_NEWS)  # makes the parent look at its backlog

PAUSE_AT = 16 * 2**20  # bytes in a queue; /dev/shm may be as small as 64 MiB
NO_PAUSE = 2**64 - 1
LARGEST_PART = 2 * 2**20  # a larger result travels in parts, so it need not fit there
SMALL_PART = 64 * 2**10  # fits in the room that tasks leave: REPLY_ROOM in heap.c
QUEUED_BYTES = offset_of("store", "bytes")
MAX_WORKERS, DEATHS, TIMEOUTS = (offset_of("words", index) for index in POOL_WORDS)
_CLOSED, _SET_ASIDE = offset_of("store", "closed"), offset_of("store", "failed_count")
# In the order that a reply passes them, so that one is not missed as it moves on.
_RECORDS = tuple(offset_of("store", field) for field in ("staged", "count", "taken"))
_UNFINISHED = offset_of("store", "unfinished")
# Nobody calls task_done for a reply, so each that was ever given room ends up counted in one of these.
_HISTORY = _UNFINISHED, offset_of("store", "dropped")
_ROOM_NAP = 0.005


def ticket_of(task: bytes) -> int:
    return int(TASK_END.unpack_from(task, -TASK_END.size)[1])


class Channel(Queue):
    """The replies travel on one of these."""

    def takes_up_room(self) -> bool:
        return any(map(self._load_committed, _RECORDS))

    def put_beside(self, put: Callable[[], None]) -> bool:
        """False if `put` found no room and replies, which give theirs back as the parent reads them, may be why."""
        history = sum(map(self._load_committed, _HISTORY))
        was_empty = not self.takes_up_room()
        try:
            put()
        except NoRoomError:
            if was_empty and not self.takes_up_room() and sum(map(self._load_committed, _HISTORY)) == history:
                raise
            return False
        return True

    def put_small(self, reply: bytes, pause_at: int = NO_PAUSE) -> None:
        """Outwaits other replies. A large one that failed would take its own `dropped` for theirs."""
        try:
            return self._put_paced(reply, pause_at, None)
        except NoRoomError:
            pass
        while not self.put_beside(lambda: self._put_paced(reply, pause_at, None)):
            time.sleep(_ROOM_NAP)

    def is_shut_down(self) -> bool:
        return bool(self._load(_CLOSED))

    def _report(self, what: int, pid: int) -> None:
        """A death is news for the task's future alone."""


class Tasks(Channel):
    """The segment that inspection shows as the pool. It also holds the Board, and what broke the pool."""

    _KIND = lib.KIND_POOL

    def takes_up_room(self) -> bool:
        """For the sender, so none is staged. A task may be delivered again, but only once be set aside."""
        return bool(self._load_committed(_UNFINISHED) or self.count_set_aside())

    def is_discarding(self) -> bool:
        return bool(self._load(_CLOSED) == lib.STORE_DISCARDING)

    def count_set_aside(self) -> int:
        return self._load_committed(_SET_ASIDE)

    def add_to(self, counter: int, amount: int = 1) -> None:
        """Each counter has one writer."""
        self._swap(counter, value := self._load(counter), value + amount)
