"""Running another program under a hold, which it keeps even if its caller is killed."""

from __future__ import annotations

import contextlib
import os
import subprocess

from ..segment.native import Hold, lib
from .lock import Exclusive
from .marked import Marked
from .semaphore import Permit, Semaphore

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping, Sequence
    from typing import Any, TypeVar

    _T = TypeVar("_T")
    _Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_ABANDONED = "SHMLOCK_ABANDONED"
_SLOT = "SHMLOCK_SLOT"
_INSIDE = "SHMLOCK_INSIDE"
# What Popen raises when it starts nothing. Anything else may be a signal handler's, with the job started.
_REFUSALS = (
    OSError,
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
    OverflowError,
    Warning,
    subprocess.SubprocessError,
)


class _Job(subprocess.Popen):  # type: ignore[type-arg]
    """Popen gives 0 for a child that was reaped elsewhere, as it is if SIGCHLD is ignored. This one notices."""

    was_seen_to_exit = False

    def _try_wait(self, flags: int) -> tuple[int, int]:
        try:
            # A look comes first, since Ctrl-C can drop what waitpid returns.
            if not (ended := os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT | flags)):
                return 0, 0
            self.was_seen_to_exit = ended.si_code == os.CLD_EXITED
            return os.waitpid(self.pid, flags)
        except ChildProcessError:
            return self.pid, 0

    def poll(self) -> int | None:
        try:
            return self.wait(0)  # Popen's own poll goes round _try_wait
        except subprocess.TimeoutExpired:
            return None


def _membership(hold: Hold[Any]) -> str | None:
    """A word for the group that this hold joins, if it is one that others can join too."""
    group = hold._want >> lib.STATE_GROUP_SHIFT
    return f"{hold._handle._attachment.file}:{group}" if group < lib.GROUP_PERMIT else None


def for_job(hold: Hold[Any]) -> Hold[Any]:
    """The hold to enter around `run_job`."""
    # An outer job waits for this one, so queueing behind those who wait for the outer one would never end.
    if _membership(hold) in os.environ.get(_INSIDE, "").split():
        hold = hold._sponsored(None)
    return hold._for_job()


def check_slot_env(slot_env: str) -> None:
    if not isinstance(slot_env, str) or not slot_env or "=" in slot_env or "\0" in slot_env:
        raise ValueError(f"{slot_env!r} is not the name of an environment variable")


def _environment(hold: Hold[Any], entered: object, slot_env: str | None, base: Mapping[Any, Any]) -> dict[str, Any]:
    env = {os.fsdecode(key): value for key, value in base.items()}
    env.pop(_ABANDONED, None)
    if isinstance(entered, Permit):
        env[_SLOT] = env[slot_env or _SLOT] = str(entered.index)
    else:
        hold._handle._patrol(False)
    if entered.abandoned if isinstance(entered, Permit) else hold._handle._is_marked():
        env[_ABANDONED] = "1"
    if inside := {*os.environ.get(_INSIDE, "").split(), _membership(hold) or ""} - {""}:
        env[_INSIDE] = " ".join(sorted(inside))
    return env


def _inheritable_descriptors() -> Iterator[int]:
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            if fd > 2 and os.get_inheritable(fd):
                yield fd


def run_job(
    hold: Hold[Any],
    entered: object,
    attend: Callable[[subprocess.Popen[Any]], _T],
    argv: Any,
    slot_env: str | None,
    env: Mapping[Any, Any],
    **options: Any,
) -> _T:
    """For inside `with hold as entered`. Starts a job that shares the hold, and kills it if `attend(job)` raises.

    It is no context manager, since Ctrl-C in one's own code would release the hold with the job running.
    """
    share = hold._share(entered.index if isinstance(entered, Permit) else None)
    may_be_running = False  # an interrupt inside Popen may leave a job that we never hear of
    try:
        passed = [*share.lend(), *options.pop("pass_fds", ())]
        if not options.pop("close_fds", True):  # which Popen does not allow beside pass_fds
            passed += _inheritable_descriptors()
        options["env"] = _environment(hold, entered, slot_env, env)
        try:
            may_be_running = True
            job = _Job(argv, pass_fds=passed, **options)
        except _REFUSALS as error:
            may_be_running = isinstance(error, TimeoutError)  # which only a signal handler raises here
            raise
        try:
            with job:
                try:
                    share.hand_to(job.pid)
                    return attend(job)
                except BaseException:
                    job.kill()
                    job.wait()
                    raise
        finally:
            may_be_running = not job.was_seen_to_exit  # what a killed job started may live on
    finally:
        share.take_back(may_be_running)


def _checked_hold(hold: object, slot_env: str | None) -> Hold[Any]:
    if isinstance(hold, Exclusive | Semaphore):
        hold = hold.hold()
    if not isinstance(hold, Hold) or not isinstance(hold._handle, Marked | Semaphore):
        raise TypeError(f"run() takes a lock, or a hold such as lock.group(0) or lock.read_lock(), not {hold!r}")
    if slot_env is not None:
        check_slot_env(slot_env)
        if not isinstance(hold._handle, Semaphore):
            raise ValueError(f"slot_env is for a Semaphore's permits, and {hold._handle!r} has none")
    return hold


def run(
    hold: Hold[Any] | Exclusive | Semaphore,
    argv: _Word | Sequence[_Word],
    *,
    slot_env: str | None = None,
    input: bytes | str | None = None,
    capture_output: bool = False,
    timeout: float | None = None,
    check: bool = False,
    env: Mapping[str, str] | Mapping[bytes, bytes] | None = None,
    **options: Any,
) -> subprocess.CompletedProcess[Any]:
    """`subprocess.run(argv, ...)` under a hold, which lasts while the job or this process lives.

        shmlock.run(gpus.hold(timeout=60), ["train.sh"], slot_env="CUDA_VISIBLE_DEVICES", check=True)

    The job finds a permit's index in SHMLOCK_SLOT and in the variable that `slot_env` names, and
    SHMLOCK_ABANDONED=1 if the lock or the permit is abandoned. A job that dies by a signal counts as a
    dead holder, once whatever it started has ended too. `timeout` limits the job; the hold's own
    timeout limits the wait.
    """
    hold = for_job(_checked_hold(hold, slot_env))
    pipes = ["stdin"] * (input is not None) + ["stdout", "stderr"] * bool(capture_output)
    for stream in pipes:
        if options.get(stream) is not None:
            raise ValueError(f"{stream} cannot be given beside {'input' if stream == 'stdin' else 'capture_output'}")
        options[stream] = subprocess.PIPE

    def attend(job: subprocess.Popen[Any]) -> subprocess.CompletedProcess[Any]:
        output, errors = job.communicate(input, timeout)
        return subprocess.CompletedProcess(job.args, job.returncode, output, errors)

    with hold as entered:
        completed = run_job(hold, entered, attend, argv, slot_env, os.environ if env is None else env, **options)
    if check:
        completed.check_returncode()
    return completed
