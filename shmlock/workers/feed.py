"""A QueueRunner's shared state, and what its processes do.

    parent ── supervisor ── producers

The supervisor is single-threaded and runs no user code, so it notices a death or a stop whatever the
parent is busy with. It and the parent each stand in for the other's death. In case both die, it holds
the queue's gate and leaves a will there, which is carried out when its seat is reaped.
"""

from __future__ import annotations

import contextlib
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..data.failures import has_kept_error, keep_first_error, kept_error, pack
from ..data.queue import Full, Queue, ShutDown
from ..diagnostics.worker_layout import CALLS, ENDED, NANOSECONDS, PHASE, PID, PRODUCING, ROW_FIELDS
from ..segment.handle import DEFAULT_MODE
from ..segment.layout import encode_spec, offset_of, want
from ..segment.native import lib
from .announcing import Announcing
from .coordinator import Coordinator
from .errors import WorkerDied
from .processes import Child, fork_child, outlast_dying_parent, parent_has_ended, parent_pid, wait_for_any

TICK = 0.02  # how often a stop is looked for
_PAUSE_AT = 16 * 2**20
_SUPERVISED, _ENDED_COUNT, _KILL_ORDER, _ERROR_PASSED_ON = (offset_of("words", index) for index in range(4))
_QUEUE_CLOSED = offset_of("store", "closed")
_AT_WORK = want(lib.LINE_GATE, 0)


class Recipe(NamedTuple):
    producers: Sequence[Callable[[], object]]
    stop_exceptions: tuple[type[BaseException], ...]
    initializer: Callable[[int], object] | None


def _reseed() -> None:
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _unmistakable(error: BaseException) -> BaseException:
    """Raised by `get`, these would end a consumer's loop or process as if all were well."""
    if not isinstance(error, StopIteration | StopAsyncIteration | SystemExit | GeneratorExit):
        return error
    stand_in = RuntimeError(f"The queue's producers were stopped by {error!r}")
    stand_in.__cause__ = error
    return stand_in


class Feed(Announcing):
    _KIND = lib.KIND_QUEUE_RUNNER

    def __init__(self, queue: Queue, coordinator: Coordinator, recipe: Recipe) -> None:
        self.queue, self.coordinator, self._recipe = queue, coordinator, recipe
        count = len(recipe.producers)
        self._open(None, DEFAULT_MODE, None, False, size=count, spec=encode_spec((queue.name,)))
        size = count * ROW_FIELDS * 8
        with self._errand() as errand:
            table = memoryview(self._window(errand.stage_blank(size, None), size)).cast("Q")
            errand.install(lib.SLOT_DATA, False)
        self.rows = [table[index * ROW_FIELDS : (index + 1) * ROW_FIELDS] for index in range(count)]

    def _report(self, what: int, pid: int) -> None:
        """A producer's death becomes the error, so it is not logged as well."""

    # Any of the processes may do these, and do them again.

    def queue_is_shut_down(self) -> bool:
        return self.queue._load(_QUEUE_CLOSED) != 0

    def all_have_ended(self) -> bool:
        return all(row[PHASE] == ENDED for row in self.rows)

    def is_supervised(self) -> bool:
        return self._load(_SUPERVISED) != 0

    def end_queue(self) -> None:
        """With this runner's error or the coordinator's, if any: data that was cut short must not look whole."""
        if not self.queue_is_shut_down():
            error = kept_error(self) if has_kept_error(self) else self.coordinator.error
            self.queue.shutdown(error=None if error is None else _unmistakable(error))

    def heed_stop(self) -> bool:
        """Whether the producers are to end. Shutting the queue down is what wakes them, and the consumers."""
        if self.coordinator.should_stop():
            self.end_queue()
        return self.queue_is_shut_down()

    def fail(self, error: BaseException) -> None:
        """Given a later error, it passes the first one on, since that one's process may have died halfway."""
        if self._load(_ERROR_PASSED_ON):
            return
        first = None if keep_first_error(self, error) else kept_error(self)
        first = error if first is None else first
        self.coordinator.request_stop(first)
        self.queue.shutdown(error=_unmistakable(first))
        self._swap(_ERROR_PASSED_ON, 0, 1)
        self._announce()

    def death_of_parent(self, pid: int) -> WorkerDied:
        return WorkerDied(pid, None, f"while its producers fed {self.queue.name!r}")

    def death_of_supervisor(self, pid: int, exitcode: int | None) -> WorkerDied:
        return WorkerDied(pid, exitcode, f"while it supervised the producers of {self.queue.name!r}")

    def unmap_rows(self) -> None:
        """Once they are final. A mapping that is still there at os._exit would leave the segment behind."""
        self.rows = [memoryview(bytes(row)).cast("Q") for row in self.rows]

    def order_kill(self) -> None:
        self._swap(_KILL_ORDER, 0, 1)

    def kill_was_ordered(self) -> bool:
        return self._load(_KILL_ORDER) != 0

    # The supervisor

    def supervise(self) -> None:
        with self.coordinator._as_runner(), self.queue._hold_at(_AT_WORK, 0, None):
            producers: dict[Child, int] = {}
            try:
                self._leave_will()
                for index in range(len(self.rows)):
                    producers[fork_child(self._live_as_producer, index)] = index
                # To outlive a signal to the parent's whole group. With only a group of its own, a producer's end
                # would orphan a daemon's group anew, and the kernel answers that with SIGHUP if a member is stopped.
                os.setsid()
                self._swap(_SUPERVISED, 0, 1)
                self._announce()
                self._watch_over(producers)
                if parent_has_ended() and not self.all_have_ended():
                    self._kill(producers)
                    self.fail(self.death_of_parent(parent_pid()))
            except Exception as error:
                self.fail(error)
            self._kill(producers)
            self.end_queue()
            outlast_dying_parent()
            self.coordinator._patrol(False)  # a dead parent has been answered for
        self.coordinator._announce()
        self.unmap_rows()

    def _leave_will(self) -> None:
        with self.queue._errand() as errand:
            errand.stage(pack(self.death_of_supervisor(os.getpid(), None)), True)
            errand.install(lib.SLOT_DATA, True)

    def _watch_over(self, producers: dict[Child, int]) -> None:
        while producers and not parent_has_ended() and not self.kill_was_ordered():
            self.heed_stop()
            for child in wait_for_any(producers, TICK):
                index = producers.pop(child)
                if self.rows[index][PHASE] != ENDED:
                    self.fail(WorkerDied(child.pid, child.exitcode, f"as producer {index} of {self.queue.name!r}"))

    @staticmethod
    def _kill(producers: dict[Child, int]) -> None:
        for child in producers:
            child.kill()
        for child in producers:
            child.wait()

    # A producer

    def _live_as_producer(self, index: int) -> None:
        row = self.rows[index]
        row[PID] = os.getpid()
        with self._hold_at(_AT_WORK, 0, None):  # for inspection
            try:
                _reseed()
                if self._recipe.initializer is not None:
                    self._recipe.initializer(index)
                self._produce(self._recipe.producers[index], row)
            except SystemExit:
                raise  # a death, with its exit code
            except BaseException as error:
                return self.fail(error)
            row[PHASE] = ENDED
            self._announce()
            if self._count_as_ended() == len(self.rows):
                self.end_queue()

    def _count_as_ended(self) -> int:
        while not self._swap(_ENDED_COUNT, count := self._load(_ENDED_COUNT), count + 1):
            pass
        return count + 1

    def _produce(self, producer: Callable[[], object], row: memoryview) -> None:
        while not self.heed_stop():
            began = time.monotonic_ns()
            try:
                item = producer()
            except self._recipe.stop_exceptions:
                return
            finally:
                row[NANOSECONDS] += time.monotonic_ns() - began
                row[CALLS] += 1
            try:
                if row[PHASE] == PRODUCING or not self._offer_first(item, row):
                    self.queue._put_paced(item, _PAUSE_AT, None)
            except ShutDown:
                return
            del item  # or two would be in memory during the next call

    def _offer_first(self, item: object, row: memoryview) -> bool:
        """Whether there was room. `start(wait_for)` returns with the first items queued, yet never waits for room."""
        was_put = False
        with contextlib.suppress(Full):
            self.queue._put_paced(item, _PAUSE_AT, 0)
            was_put = True
        row[PHASE] = PRODUCING
        self._announce()
        return was_put
