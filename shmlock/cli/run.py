"""shmlock-run: flock(1) for shmlock's locks, groups and slots."""

from __future__ import annotations

import contextlib
import errno
import os
import sys
import time

from ..errors import LockTimeout, MismatchError, SegmentError
from ..locks.group_lock import GroupLock
from ..locks.jobs import for_job, run_job
from ..locks.lock import Lock, RLock
from ..locks.rwlock import RWLock
from ..locks.semaphore import Semaphore
from ..segment.names import checked_name
from .program import reason, say, version
from .relay import Interrupted, Relay
from .run_options import HELP, Options, UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..segment.native import Hold

_PROGRAM = "shmlock-run"
_CODE_OF_ERRNO = {
    errno.ENOMEM: os.EX_OSERR,
    errno.EMFILE: os.EX_OSERR,
    errno.ENFILE: os.EX_OSERR,
    errno.EROFS: os.EX_CANTCREAT,
    errno.ENOSPC: os.EX_CANTCREAT,
}


def _group_hold(options: Options, group: str) -> Hold[Any]:
    try:
        lock = GroupLock(options.name, groups=options.groups, mode=options.mode, gid=options.gid)
        is_index = group.isdecimal() and group not in (lock.groups or ())
        return lock.group(int(group) if is_index else group, options.timeout)
    except MismatchError:
        raise
    except ValueError as error:
        hint = "" if options.groups else ". To create it with labels, pass --groups"
        raise UsageError(f"{error}{hint}") from None


def _hold(options: Options) -> Hold[Any]:
    name, mode, gid, timeout = options.name, options.mode, options.gid, options.timeout
    if options.group is not None:
        return _group_hold(options, options.group)
    if options.slots:
        return Semaphore(name, options.slots, mode=mode, gid=gid).hold(timeout)
    try:
        lock = RWLock(name, mode=mode, gid=gid)
    except MismatchError:
        for kind in () if options.shared else (Lock, RLock):
            with contextlib.suppress(MismatchError):
                return kind(name, mode=mode, gid=gid).hold(timeout)
        raise
    return lock.read_lock(timeout) if options.shared else lock.write_lock(timeout)


def _given_environment() -> dict[bytes, bytes]:
    """As it was before Python, which in the C locale sets LC_CTYPE."""
    with open("/proc/self/environ", "rb") as file:
        entries = [entry.partition(b"=") for entry in file.read().split(b"\0")]
    return {key: value for key, equals, value in entries if key and equals}


def _execute(hold: Hold[Any], entered: object, argv: list[str], options: Options, relay: Relay) -> int:
    try:
        return run_job(hold, entered, relay.wait_for, argv, options.slot_env, _given_environment(), close_fds=False)
    except SegmentError:
        raise
    except OSError as error:
        if error.errno == errno.ENOEXEC and argv is options.job:  # a script with no #! line, as execvp has it
            import shutil

            return _execute(hold, entered, ["/bin/sh", shutil.which(argv[0]) or argv[0], *argv[1:]], options, relay)
        hint = " (options go before NAME)" * argv[0].startswith("-")
        say(_PROGRAM, f"cannot run {argv[0]!r}: {reason(error) if argv[0] else 'the command is empty'}{hint}")
        return os.EX_OSERR if error.errno in (errno.ENOMEM, errno.EAGAIN) else os.EX_UNAVAILABLE


def _run(options: Options) -> int:
    try:
        checked_name(options.name)
    except ValueError as error:
        raise SegmentError(errno.EINVAL, str(error)) from None
    relay = Relay()
    hold, start = for_job(_hold(options)), time.monotonic()
    try:
        with hold as entered:
            if options.verbose:
                say(_PROGRAM, f"got {options.name!r} in {time.monotonic() - start:.6f} s; running {options.job[0]!r}")
            relay.expect_job()
            return _execute(hold, entered, options.job, options, relay)
    except LockTimeout as error:
        if options.verbose:
            say(_PROGRAM, error)
        return options.conflict_code
    finally:
        relay.expect_job()  # nothing is left to interrupt
        hold._handle.close()


def main() -> int:
    try:
        options = Options(sys.argv[1:])
        if options.given & {"--help", "--version"}:
            print(HELP.rstrip() if "--help" in options.given else version(_PROGRAM))
            return 0
        return _run(options)
    except UsageError as error:
        say(_PROGRAM, f"{error}. See {_PROGRAM} --help.")
        return os.EX_USAGE
    except MismatchError as error:
        say(_PROGRAM, error)
        return os.EX_DATAERR
    except SegmentError as error:
        say(_PROGRAM, reason(error))
        return _CODE_OF_ERRNO.get(error.errno or 0, os.EX_NOINPUT)
    except Interrupted as interruption:
        interruption.die()


if __name__ == "__main__":
    sys.exit(main())
