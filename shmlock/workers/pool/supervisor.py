"""The supervisor starts, times, reaps and replaces the workers.

It has one thread, so forking from it is safe however many the parent has by then. It outlives a killed
parent for long enough to end the workers and remove the segments.
"""

from __future__ import annotations

import contextlib
import signal
import time
from collections import deque

from ...data.failures import has_kept_error, keep_first_error, pack
from ...errors import NoRoomError
from ..errors import TaskTimeout, WorkerDied
from ..processes import Child, outlast_dying_parent, parent_has_ended, wait_for_any, wait_while
from .board import CANCELLED, DEADLINE, EXPIRED, FIRST_WORKER, GIVEN_UP, PID, READY, ROW_WORDS, TASK, Board
from .channels import DEATHS, RAISED, REPLY_END, SKIPPED, TIMEOUTS, ticket_of
from .spawning import start_child
from .worker import STOP_SIGNALS, Terms, work

_TICK = 0.05  # how late a kill_workers(), the parent's end or a shorter timeout may be noticed
_MOST_FAILED_STARTS = 3  # in a row; one may be a stray kill
_LAST_PATIENCE = 5.0  # for room for the last replies; nobody may be reading any more


class _Supervisor:
    def __init__(self, terms: Terms) -> None:
        self._terms = terms
        self._tasks = terms.tasks
        self._board = Board(terms.tasks)
        self._workers: dict[Child, int] = {}
        self._vacancies = list(range(self._board.workers))
        self._failed_starts = [0] * self._board.workers
        self._last_death: tuple[int, int | None] = (0, None)
        self._unsent: deque[bytes] = deque()

    def run(self) -> None:
        try:
            while not self._is_over():
                self._fill_vacancies()
                for worker in wait_for_any(self._workers, self._enforce_deadlines()):
                    self._bury(worker)
                self._give_up_on_set_aside()
                self._send_replies()
        except Exception as error:
            keep_first_error(self._tasks, error)
        finally:
            for worker in self._workers:
                worker.kill()
            for worker in list(self._workers):
                worker.wait()
                self._bury(worker)
            with contextlib.suppress(NoRoomError):
                wait_while(lambda: not self._send_replies() and not parent_has_ended(), _LAST_PATIENCE)
            self._board.close()
            self._terms.replies.shutdown()

    def _must_stop(self) -> bool:
        return parent_has_ended() or self._tasks.is_discarding() or has_kept_error(self._tasks)

    def _is_over(self) -> bool:
        return self._must_stop() or (self._tasks.is_shut_down() and not self._workers)

    def _fill_vacancies(self) -> None:
        while self._vacancies and not self._tasks.is_shut_down() and not self._must_stop():
            index = self._vacancies[-1]
            try:
                worker = start_child("spawn" if self._terms.spawns else "fork", work, self._terms, index)
            except OSError:
                if self._workers:  # they carry on, and the next tick tries again
                    return
                raise
            self._workers[worker] = self._vacancies.pop()
            self._board.words[index * ROW_WORDS + PID] = worker.pid

    def _enforce_deadlines(self) -> float:
        """Seconds until the next look is due."""
        now, nap = time.monotonic_ns(), _TICK
        for worker, index in self._workers.items():
            word = index * ROW_WORDS + DEADLINE
            if (deadline := self._board.words[word]) > now:
                nap = min(nap, (deadline - now) / 1e9)
            elif deadline and self._board.swap(word, deadline, EXPIRED):
                worker.kill()
        return nap

    def _bury(self, worker: Child) -> None:
        """If the worker did reply, that reply is ahead of this one, which is then ignored."""
        index = self._workers.pop(worker)
        self._vacancies.append(index)
        row = self._board.words[index * ROW_WORDS :][:ROW_WORDS]
        ticket, timed_out, was_ready = row[TASK], row[DEADLINE] == EXPIRED, row[READY]
        row[PID] = row[TASK] = row[DEADLINE] = row[READY] = 0
        if has_kept_error(self._tasks):
            return
        if ticket or worker.exitcode:
            self._tasks.add_to(TIMEOUTS if timed_out else DEATHS)
            self._last_death = (worker.pid, worker.exitcode)
        if ticket and self._board.state(ticket) == FIRST_WORKER + index:
            overran = TaskTimeout(f"The task ran past its timeout, so process {worker.pid} was killed")
            self._fail(ticket, overran if timed_out else WorkerDied(worker.pid, worker.exitcode))
        is_blameless = was_ready or (self._terms.initializer is None and worker.exitcode == -signal.SIGKILL)
        self._failed_starts[index] = 0 if is_blameless else self._failed_starts[index] + 1
        if self._failed_starts[index] == _MOST_FAILED_STARTS:
            keep_first_error(self._tasks, WorkerDied(worker.pid, worker.exitcode, "as it started, like two before it"))

    def _give_up_on_set_aside(self) -> None:
        """A task that three workers died fetching is probably what killed them."""
        if not self._tasks.count_set_aside():
            return
        for ticket in map(ticket_of, self._tasks.failed()):
            self._tasks._discard_first_failed()
            if self._board.claim(ticket, GIVEN_UP):
                self._fail(ticket, WorkerDied(*self._last_death, "while it fetched a task, like two before it"))
            elif self._board.state(ticket) == CANCELLED:
                self._unsent.append(REPLY_END.pack(ticket, SKIPPED))

    def _fail(self, ticket: int, error: BaseException) -> None:
        self._unsent.append(pack(error) + REPLY_END.pack(ticket, RAISED))

    def _send_replies(self) -> bool:
        """False if some must wait for room, which the deadlines cannot."""
        replies, unsent = self._terms.replies, self._unsent
        while unsent and replies.put_beside(lambda: replies.put(unsent[0])):
            unsent.popleft()
        return not unsent


def supervise(terms: Terms) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # sent to the whole group, they would leave files behind
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the parent's choice might hide exit codes
    _Supervisor(terms).run()
    outlast_dying_parent()
