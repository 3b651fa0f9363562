"""Children started by multiprocessing's spawn or forkserver, on the same terms as forked ones."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from multiprocessing import forkserver, reduction, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any

from ..processes import Child, fork_child, move_out, new_lifeline, settle_in


class _TravellingEnd:
    """Unpickles in the child as a copy of the descriptor."""

    def __init__(self, end: int) -> None:
        self._end = end

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (reduction.DupFd(self._end),)


def _arrive(duplicate: Any) -> int:
    return int(duplicate.detach())


def _live(function: Callable[..., object], args: Any, parent: int, end: int, outlives_parent: bool) -> None:
    settle_in(parent, end, outlives_parent)
    function(*args)
    move_out()


class _Spawned(Child):
    def __init__(self, process: BaseProcess, end: int) -> None:
        super().__init__(process.pid or 0, end)
        self._process = process

    def _reap(self) -> int | None:
        if (exitcode := self._process.exitcode) is not None:
            self._process.close()
        return exitcode


def start_child(method: str, function: Callable[..., object], *args: object, outlives_parent: bool = False) -> Child:
    """`fork_child` for any of multiprocessing's start methods."""
    if method == "fork":
        return fork_child(function, *args, outlives_parent=outlives_parent)
    # These helpers serve the whole program, so they must not start while Ctrl-C is blocked.
    (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    context: Any = multiprocessing.get_context(method)
    with new_lifeline() as (childs_end, parents_end):
        end = _TravellingEnd(childs_end)
        process = context.Process(target=_live, args=(function, args, os.getpid(), end, outlives_parent))
        process.start()
        return _Spawned(process, parents_end)
