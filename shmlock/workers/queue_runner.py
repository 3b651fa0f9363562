"""QueueRunner."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn, Self

from ..data.failures import has_kept_error, kept_error
from ..data.queue import Queue, ShutDown
from ..diagnostics.worker_layout import CALLS, NANOSECONDS, PHASE, PID, STARTING
from ..errors import ClosedError, DeadlockError
from ..segment.handle import warn
from .announcing import checked_deadline
from .coordinator import Coordinator
from .feed import TICK, Feed, Recipe
from .processes import Child, fork_child, wait_while

GRACE = 5.0  # seconds that a producer has to finish its call when the `with` block ends
_GRACE_AFTER_ERROR = 1.0
_SUPERVISOR_PATIENCE = 2.0

ErrorCallback = Callable[[BaseException], object]
Exceptions = type[BaseException] | Iterable[type[BaseException]]


class Cost(NamedTuple):
    """A producer's calls so far, and the time spent inside them. Waiting for room does not count."""

    pid: int | None
    calls: int
    seconds: float


def _checked_recipe(
    producers: Iterable[Callable[[], object]], stop_exceptions: Exceptions, initializer: Callable[[int], object] | None
) -> Recipe:
    if not isinstance(producers, Iterable):
        raise TypeError(f"producers must be a list of functions, one for each process, not {producers!r}")
    producers = tuple(producers)
    if not producers:
        raise ValueError("a QueueRunner needs at least one producer")
    functions: tuple[Callable[..., object], ...] = producers if initializer is None else (*producers, initializer)
    for function in functions:
        if not callable(function):
            raise TypeError(f"{function!r} is not callable. For an iterator, pass its __next__.")
    classes = (stop_exceptions,) if isinstance(stop_exceptions, type) else tuple(stop_exceptions)
    if not all(isinstance(one, type) and issubclass(one, BaseException) for one in classes):
        raise TypeError(f"stop_exceptions must be exception classes, not {stop_exceptions!r}")
    return Recipe(producers, classes, initializer)


def _call_back(callback: ErrorCallback, error: BaseException) -> None:
    try:
        callback(error)
    except Exception:
        warn("A QueueRunner's error callback raised:\n%s", traceback.format_exc())


class QueueRunner:
    """Forks a process for each producer, which calls it again and again and puts the results on a queue.

        batches = shmlock.Queue(maxsize=8)
        with shmlock.QueueRunner(batches, [load_batch] * 4):
            for batch in batches:     # ends when all four have raised StopIteration; raises if one fails
                train(batch)

    Each process first calls `initializer(index)`. One of `stop_exceptions` ends a producer, and the last
    to end shuts the queue down. Any other error, or a death, stops the coordinator and the queue with that
    error. The producers pause while an unbounded queue holds 16 MiB, and end when this process does.
    """

    def __init__(
        self,
        queue: Queue,
        producers: Iterable[Callable[[], object]],
        coordinator: Coordinator | None = None,
        stop_exceptions: Exceptions = (StopIteration,),
        initializer: Callable[[int], object] | None = None,
    ) -> None:
        if not isinstance(queue, Queue):
            raise TypeError(f"queue must be a shmlock.Queue, not {queue!r}")
        if not isinstance(coordinator, Coordinator | None):
            raise TypeError(f"coordinator must be a shmlock.Coordinator or None, not {coordinator!r}")
        recipe = _checked_recipe(producers, stop_exceptions, initializer)
        self._feed = Feed(queue, Coordinator() if coordinator is None else coordinator, recipe)
        self._changing = threading.RLock()
        self._callbacks: list[ErrorCallback] = []
        self._has_called_back = False
        self._parent: int | None = None
        self._supervisor: Child | None = None
        self._monitor: threading.Thread | None = None
        self._has_ended = threading.Event()

    @property
    def name(self) -> str:
        """The made-up name that `inspect` knows it by."""
        return self._feed.name

    @property
    def queue(self) -> Queue:
        """The queue that it feeds."""
        return self._feed.queue

    @property
    def coordinator(self) -> Coordinator:
        """The coordinator that it was given, or else one of its own."""
        return self._feed.coordinator

    @property
    def error(self) -> BaseException | None:
        """A copy of the first error among the producers, or None. A death is a WorkerDied."""
        return kept_error(self._feed)

    def costs(self) -> list[Cost]:
        """The `pid`, `calls` and `seconds` of each producer, in their order."""
        return [Cost(row[PID] or None, row[CALLS], row[NANOSECONDS] / 1e9) for row in self._feed.rows]

    def add_error_callback(self, fn: ErrorCallback) -> None:
        """Have `fn(error)` called once for the first error, in a thread of this process. At once if that is past."""
        if not callable(fn):
            raise TypeError(f"fn must be a function that takes the error, not {fn!r}")
        with self._changing:
            if not self._has_called_back:
                return self._callbacks.append(fn)
        if (error := self.error) is not None:
            _call_back(fn, error)

    def clear_error_callbacks(self) -> None:
        """Forget the callbacks."""
        with self._changing:
            self._callbacks.clear()

    def start(self, wait_for: float | None = None) -> Self:
        """Fork the producers, unless that has been done.

        With `wait_for`, wait up to that many seconds until each has been called once. Raises the error
        if one fails before that, and TimeoutError, with the producers still running, if time runs out.
        """
        if isinstance(wait_for, bool):
            raise TypeError(f"wait_for must be a number of seconds or None, not {wait_for}; math.inf has no limit")
        feed, deadline = self._feed, checked_deadline(wait_for)
        with self._changing:
            if self._parent is None:
                self._launch()
        self._check_parent()
        if wait_for is None:
            feed._wait_until(lambda: feed.is_supervised() or self._has_ended.is_set(), deadline)
            return self

        def starting() -> list[int]:
            return [index for index, row in enumerate(feed.rows) if row[PHASE] == STARTING]

        feed._wait_until(
            lambda: (feed.is_supervised() and not starting()) or has_kept_error(feed) or self._has_ended.is_set(),
            deadline,
        )
        if late := starting():
            feed._raise_kept_error(deadline)
            raise TimeoutError(f"Producers {late} of {self.queue.name!r} have not finished a call in {wait_for} s")
        return self

    def stop(self) -> None:
        """Shut the queue down for draining, so each producer ends after its present call. It does not wait."""
        self._feed.end_queue()

    def join(self, timeout: float | None = None) -> bool:
        """Wait until the producers have ended and the callbacks have run.

        Then raises the kept error, if there is one. Otherwise returns False if `timeout` seconds passed first.
        """
        deadline = checked_deadline(timeout)
        if self._parent is None:
            raise RuntimeError("This QueueRunner has not been started. Call start() first.")
        self._check_parent()
        if threading.current_thread() is self._monitor:
            raise DeadlockError("join() would wait for the error callback that called it.")
        ended = self._wait(deadline.left())
        self._feed._raise_kept_error(deadline)
        return ended

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException as error:
            self._finish(error)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Stops the producers, and kills those that take too long. Raises the kept error unless the block raised."""
        self._finish(None if isinstance(error, GeneratorExit) else error)
        if error is None and self._parent == os.getpid():
            self.join()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A QueueRunner belongs to one process. Send its queue or its coordinator instead.")

    def __repr__(self) -> str:
        state = "not started" if self._parent is None else "ended" if self._has_ended.is_set() else "running"
        state = "failed" if has_kept_error(self._feed) else state
        return f"<{type(self).__name__} {self.name!r} {len(self._feed.rows)} producers, {state}>"

    def _check_parent(self) -> None:
        if self._parent != os.getpid():
            raise ClosedError("This QueueRunner belongs to the process that started it. Join its coordinator instead.")

    def _launch(self) -> None:
        if not self.coordinator.should_stop() and self._feed.queue_is_shut_down():
            raise ShutDown(f"{self.queue.name!r} is shut down, so nothing could be put on it. Use a new queue.")
        is_watching = threading.Event()
        supervisor = fork_child(self._feed.supervise, outlives_parent=True)
        try:
            self._monitor = threading.Thread(
                target=self._watch, args=(supervisor, is_watching), name="shmlock-queue-runner", daemon=True
            )
            self._monitor.start()
        except BaseException:
            supervisor.kill()
            supervisor.wait()
            raise
        self._parent, self._supervisor = os.getpid(), supervisor
        atexit.register(self._abandon)
        is_watching.wait()

    def _watch(self, supervisor: Child, is_watching: threading.Event) -> None:
        """The thread that runs the callbacks, and stands in for a dead or stopped supervisor."""
        feed = self._feed
        try:
            with self.coordinator._as_runner():
                is_watching.set()
                while supervisor.wait(5 * TICK) is None:
                    with contextlib.suppress(ClosedError):  # the user may have closed the queue
                        if feed.heed_stop():
                            self._run_callbacks()
                with contextlib.suppress(ClosedError):
                    self._stand_in_for(supervisor)
                self.coordinator._patrol(False)  # a dead supervisor has been answered for
                self._run_callbacks()
            self.coordinator._announce()
            feed.unmap_rows()
        finally:
            atexit.unregister(self._abandon)
            is_watching.set()
            self._has_ended.set()
            feed._announce()

    def _stand_in_for(self, supervisor: Child) -> None:
        """Changes nothing if it finished its work."""
        feed = self._feed
        wait_while(lambda: not feed._gate_is_empty())  # the kernel is killing the producers
        if feed.all_have_ended() or feed.kill_was_ordered():
            feed.end_queue()
        else:
            feed.fail(feed.death_of_supervisor(supervisor.pid, supervisor.exitcode))

    def _run_callbacks(self) -> None:
        if self._has_called_back or (error := self.error) is None:
            return
        with self._changing:
            self._has_called_back, callbacks = True, list(self._callbacks)
        for callback in callbacks:
            _call_back(callback, error)

    def _wait(self, timeout: float | None) -> bool:
        ended = self._has_ended.wait(timeout)
        if ended and self._monitor is not None:
            self._monitor.join()
        return ended

    def _finish(self, error: BaseException | None, grace: float | None = None) -> None:
        if self._parent != os.getpid() or self._supervisor is None:
            return
        try:
            with contextlib.suppress(ClosedError):  # the supervisor's handle still works
                if error is not None:
                    self.coordinator.request_stop(error)
                self.stop()
            self._wait((GRACE if error is None else _GRACE_AFTER_ERROR) if grace is None else grace)
        finally:
            self._feed.order_kill()
        if self._supervisor.wait(_SUPERVISOR_PATIENCE) is None:
            self._supervisor.kill()
        self._wait(None)

    def _abandon(self) -> None:
        """At exit, so that the program's next run finds none of this one's processes."""
        is_early = not (self._feed.all_have_ended() or self.queue.closed or self._feed.queue_is_shut_down())
        self._finish(self._feed.death_of_parent(os.getpid()) if is_early else None, grace=0)
