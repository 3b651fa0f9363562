"""What every shared object's handle does: open by name, pickle, and word the core's errors."""

from __future__ import annotations

import operator
import os
import sys

from ..errors import ClosedError, InUseError, LockTimeout, MismatchError, NotFoundError
from . import files, native
from .layout import KIND_NAMES, decode_spec
from .names import Name, checked_name, private_name
from .native import lib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar

DEFAULT_MODE = 0o600
_NOTICES = {
    lib.NOTICE_HOLDER_DIED: "Process %(pid)d ended while it held %(name)r; its hold has been passed on",
    lib.NOTICE_TAKER_DIED: "Process %(pid)d ended while it had an item of %(name)r in hand",
    lib.NOTICE_SET_ASIDE: "An item of %(name)r has failed three times and is set aside in failed()",
}

_has_sent_private = False
_leaves_with_process = 0


def checked_size(what: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
    if not least <= number <= most:
        raise ValueError(f"{what} must be from {least:,} to {most:,}, not {number}")
    return number


def name_and_size(name: Any, size: Any) -> tuple[Name | None, Any]:
    """Lets a size come first, as in `Semaphore(4)`."""
    if isinstance(name, float):
        raise TypeError(f"a name must be a str, and a size must be an integer, not {name!r}")
    if not hasattr(name, "__index__"):
        return name, size
    if size is not None:
        raise TypeError(f"a name must be a str or a path object, not {name!r}")
    return None, name


def warn(message: str, *arguments: object) -> None:
    try:
        from logging import getLogger
    except (ImportError, OSError):  # no descriptor left, no right to read it after setuid, or Ctrl-C in another thread
        return
    getLogger("shmlock").warning(message, *arguments)


def _leave_if_alone() -> None:
    if sys.modules["threading"].active_count() == 1:
        native.leave_all()


def _leave_before_child_exits() -> None:
    """multiprocessing ends its children with os._exit, which would leave their last files behind."""
    global _leaves_with_process
    if _leaves_with_process != os.getpid() and sys.modules["multiprocessing.process"].parent_process():
        _leaves_with_process = os.getpid()
        sys.modules["multiprocessing.util"].Finalize(None, _leave_if_alone, exitpriority=-sys.maxsize)


def _restore(cls: type[Shared], name: str, recipe: files._Recipe, serial: int | None, mode: int, gid: int) -> Any:
    handle = cls.__new__(cls)
    handle._join(name, recipe if serial is None else None, mode, gid, private=serial is not None)
    handle._check(*recipe[1:])
    if serial is not None:
        handle._attachment.receive(serial)
    return handle


class Shared(native.Handle):
    """A handle on one object in shared memory."""

    _KIND: ClassVar[int]
    _SIZE_NAME: ClassVar[str] = "size"
    # How `with handle` enters the object's gate.
    _WANT: ClassVar[int] = 0
    _RULES: ClassVar[int] = 0
    # Attributes that belong to this process, and that `_attached` sets anew after unpickling.
    _LOCAL: ClassVar[tuple[str, ...]] = ()

    _name = "(not opened)"

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # In a program's own subclass the copies would hide the overrides of a later base.
        if cls.__module__.startswith("shmlock."):
            native.specialise(cls)

    @property
    def name(self) -> str:
        """The name that `inspect` knows it by. A private object has one made up for it."""
        return self._name

    def _open(
        self,
        name: Name | None,
        mode: int,
        gid: int | None,
        fresh: bool,
        *,
        size: int | None = None,
        default_size: int | None = 0,
        max_bytes: int | None = None,
        spec: bytes | None = None,
    ) -> None:
        """Opens or creates. What is None is taken from the existing object, which must exist if no size is known."""
        if mode is not DEFAULT_MODE and checked_size("mode", mode, 0, 0o7777) & 0o7600 != 0o600:
            raise ValueError(
                f"mode must be octal permissions that let the owner read and write, such as 0o660, not {mode:#o}"
            )
        if gid is not None:
            checked_size("gid", gid, 0, 2**32 - 2)
        private = name is None
        name = private_name() if name is None else checked_name(name)
        new_size = default_size if size is None else size
        if new_size is None and (private or fresh):
            raise TypeError(f"a new {KIND_NAMES[self._KIND]} needs its {self._SIZE_NAME}")
        if fresh:
            files.discard(name, mode)
        recipe = None if new_size is None else (self._KIND, new_size, max_bytes or 0, spec or b"")
        try:
            self._join(name, recipe, mode, gid, private=private)
        except NotFoundError as error:
            raise NotFoundError(error.errno, f"{error.strerror} To create it, pass {self._SIZE_NAME}.") from None
        self._check(size, max_bytes, spec)

    def _join(self, name: str, recipe: files._Recipe | None, mode: int, gid: int | None, *, private: bool) -> None:
        global _has_sent_private
        if _has_sent_private:
            _has_sent_private = native.settle_transit()
        if "multiprocessing.util" in sys.modules:
            _leave_before_child_exits()
        self._name, self._mode, self._gid, self._private = name, mode, gid, private
        self._attach(files.attach(name, recipe, mode, gid, private), self._WANT, self._RULES)

    def _check(self, size: int | None, max_bytes: int | None, spec: bytes | None) -> None:
        try:
            if mismatch := self._mismatch(size, max_bytes, spec):
                raise MismatchError(
                    f"{self._name!r} exists {mismatch[0]}, and was opened {mismatch[1]}. "
                    "Open it as it is, or choose another name. If nobody uses it any more, fresh=True or "
                    "`shmlock-inspect rm` discards it, with whatever it has kept."
                )
            self._attached()
        except BaseException:
            native.Handle.close(self)  # or the traceback would keep it open
            raise

    def _mismatch(self, size: int | None, max_bytes: int | None, spec: bytes | None) -> tuple[str, str] | None:
        """How the object is, and how it was asked for, if these differ."""
        found = self._attachment
        if found.kind != self._KIND:
            return f"as a {KIND_NAMES[found.kind]}", f"as a {KIND_NAMES[self._KIND]}"
        if size is not None and size != found.size:
            return f"with {self._SIZE_NAME}={found.size}", f"with {self._SIZE_NAME}={size}"
        if max_bytes is not None and max_bytes != found.max_bytes:
            return f"with max_bytes={found.max_bytes or None}", f"with max_bytes={max_bytes or None}"
        if spec is not None and spec != found.spec:
            return self._describe_spec(decode_spec(found.spec)), self._describe_spec(decode_spec(spec))
        return None

    def _describe_spec(self, spec: tuple[str, ...]) -> str:
        return f"with {spec}"

    def _attached(self) -> None:
        """Runs once the handle has its object, after unpickling too."""

    def __reduce__(self) -> tuple[Any, ...]:
        global _has_sent_private
        found = self._attachment
        _has_sent_private |= self._private
        state = {key: value for key, value in vars(self).items() if key not in self._LOCAL}
        recipe = (found.kind, found.size, found.max_bytes, found.spec)
        serial = found.send() if self._private else None
        arguments = (type(self), self._name, recipe, serial, self._mode, self._gid)
        return _restore, arguments, (state, {"_repair": self._repair} if self._repair else {})

    def _summary(self) -> str:
        """The state, in a few words."""
        return "open"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r} {'closed' if self.closed else self._summary()}>"

    # The core calls the rest.

    def _error(self, reason: str, group: int) -> BaseException:
        name = self._name
        if reason == "held":
            return InUseError(f"Closing {name!r} would drop a hold. Release it first.", (os.getpid(),))
        if reason == "guard":
            return LockTimeout(f"Timed out on {name!r}: a process seems to be stopped in the middle of a change.")
        if reason == "forked":
            return ClosedError(f"This operation on {name!r} was begun by the parent process. Begin a new one.")
        if reason == "spoiled":
            return ClosedError(f"This batch of {name!r} failed to store a record, so none of it is published.")
        return ClosedError(f"This handle on {name!r} is closed. Open the name again.")

    def _report(self, what: int, pid: int) -> None:
        warn(_NOTICES[what], {"pid": pid, "name": self._name})


class Existing(Shared):
    """A handle on an object of any kind, which is never created: for the tools."""

    def __init__(self, name: Name, *, mode: int = DEFAULT_MODE) -> None:
        self._join(checked_name(name), None, mode, None, private=False)
