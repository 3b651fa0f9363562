"""The abandoned mark, and repair."""

from __future__ import annotations

from ..segment.handle import DEFAULT_MODE
from ..segment.layout import decode_spec, offset_of
from .gated import Gated

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..diagnostics.records import Abandoned
    from ..segment.names import Name

    _Repair = Callable[[Abandoned], object]

_DEATHS = offset_of("mark", "deaths")
_REPAIRED = offset_of("mark", "repaired")


class Marked(Gated):
    """A lock that remembers the death of a holder that may have been writing."""

    def __init__(
        self,
        name: Name | None = None,
        *,
        repair: _Repair | None = None,
        mode: int = DEFAULT_MODE,
        gid: int | None = None,
        fresh: bool = False,
    ) -> None:
        self._set_repair(repair)
        self._open(name, mode, gid, fresh)

    def _set_repair(self, repair: _Repair | None) -> None:
        if repair is None:
            return
        if not callable(repair):
            raise TypeError(f"repair must be a function that takes the abandoned record, not {repair!r}")
        self._repair = repair

    @property
    def abandoned(self) -> Abandoned | None:
        """The latest holder to die while it may have been writing, until `mark_repaired()`; else None."""
        self._patrol(False)
        if not (death := self._death()):
            return None
        from ..diagnostics.records import Abandoned

        found = self._attachment
        return Abandoned.from_segment(found.kind, decode_spec(found.spec), *death)

    def mark_repaired(self) -> None:
        """Clear the abandoned mark. Only a holder may.

        It clears the deaths known when the caller entered or last read `abandoned`; a later one stays.
        """
        self._mark_repaired()

    def _run_repair(self) -> None:
        if self._repair and (record := self.abandoned):
            outcome = self._repair(record)
            if hasattr(outcome, "__await__"):
                getattr(outcome, "close", bool)()
                raise TypeError(f"the repair of {self._name!r} must be a plain function, not a coroutine function")
            self._mark_repaired()

    def _is_held(self) -> bool:
        self._patrol(False)
        return self._count()[1] > 0

    def _is_marked(self) -> bool:
        """Unlike `abandoned`, it does not widen what `mark_repaired()` clears."""
        return self._load(_REPAIRED) < self._load(_DEATHS)

    def _summary(self) -> str:
        return ("locked" if self._count()[1] else "unlocked") + self._mark_summary()

    def _mark_summary(self) -> str:
        return ", abandoned" if self._is_marked() else ""
