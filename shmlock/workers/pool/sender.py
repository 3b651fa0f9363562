"""The parent's way from a submitted task to the queue, through a backlog while the queue has enough."""

from __future__ import annotations

import pickle
import threading
from collections import deque

from ...data.queue import ShutDown
from ...errors import ClosedError, NoRoomError
from .board import CANCELLED, Board
from .channels import PAUSE_AT, QUEUED_BYTES, TASK_END, Channel, Tasks, ticket_of
from .task import Task


class Sender:
    """Any thread may add to `backlog` and call `pump`, and none ever waits for another.

    A task stays in the backlog until it is wholly sent, so whoever pumps next finishes what Ctrl-C cut short.
    """

    def __init__(self, tasks: Tasks, replies: Channel, board: Board) -> None:
        self.backlog: deque[Task] = deque()  # not pickled yet, so tasks may share one large argument
        self.in_flight: dict[int, Task] = {}
        self._tasks, self._replies, self._board = tasks, replies, board
        self._free_tickets = deque(board.first_tickets())
        self._turn = threading.RLock()
        self._unsent = b""  # the first task of the backlog, once it has its ticket

    def land(self, ticket: int) -> None:
        """The attempt is over."""
        if self.in_flight.pop(ticket, None):
            self._free_tickets.append(self._board.next_ticket(ticket))

    def is_at_work_in_this_thread(self) -> bool:
        return bool(self._turn._is_owned())  # type: ignore[attr-defined]

    def pump(self) -> None:
        """Sends what there is room for. If another thread is at it, that one looks again when it has done."""
        turn = self._turn
        try:
            while (
                self.backlog
                and (self._unsent or (self._free_tickets and self._tasks._load(QUEUED_BYTES) < PAUSE_AT))
                and not turn._is_owned()  # type: ignore[attr-defined]
            ):
                try:
                    if not turn.acquire(False) or not self._send_first():
                        return
                finally:
                    try:  # noqa: SIM105 - nothing may come between here and the release for Ctrl-C to land in
                        turn.release()
                    except RuntimeError:
                        pass
        except (ShutDown, ClosedError):
            pass  # the pool has ended, and the collector ends what is left

    def _send_first(self) -> bool:
        """False if it must wait for room."""
        if not self.backlog or not (self._unsent or self._free_tickets):  # another thread came first
            return True
        task = self.backlog[0]
        if self._unsent or self._prepare(task):
            try:
                self._tasks.put(self._unsent)
            except NoRoomError:
                if not self._put_or_fail(task):
                    return False
        self._unsent = b""
        del self.backlog[0]
        return True

    def _prepare(self, task: Task) -> bool:
        """False if the task has ended instead."""
        if (call := task._call) is None:
            return False
        ticket = self._free_tickets[0]
        try:
            message = pickle.dumps(call, pickle.HIGHEST_PROTOCOL) + TASK_END.pack(task._time_limit, ticket)
        except Exception as error:
            task._fail(error)
            return False
        self._board.post(ticket)
        # Python runs signal handlers only at calls and loops, so from here an interrupt finds all of this done.
        self.in_flight[ticket] = task
        self._unsent = message
        del self._free_tickets[0]
        if not task._ticket:
            task._ticket = ticket
            if task._withdrawn:
                self._board.claim(ticket, CANCELLED)
        return True

    def _put_or_fail(self, task: Task) -> bool:
        """False while the pool's own messages may be what has filled /dev/shm."""
        if self._tasks.takes_up_room():
            return False
        try:
            return self._replies.put_beside(self._put_in_all_the_room)
        except NoRoomError as error:
            task._fail(error)
            self.land(ticket_of(self._unsent))
        return True

    def _put_in_all_the_room(self) -> None:
        self._replies._give_back_memory()
        self._tasks.put(self._unsent)
