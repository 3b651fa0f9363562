import ctypes
import fcntl
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from harness import ROOT, SHM, Children, path_of

import shmlock

CLONE_NEWNS, MS_REC, MS_PRIVATE = 0x20000, 0x4000, 0x40000


def _mount_own_shm():
    """Keeps this test process away from the machine's objects, and from the other test processes'."""
    libc = ctypes.CDLL(None)
    return not (
        libc.unshare(CLONE_NEWNS)
        or libc.mount(None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
        or libc.mount(b"tmpfs", bytes(SHM), b"tmpfs", ctypes.c_ulong(0), b"mode=1777")
    )


HAS_OWN_SHM = _mount_own_shm()
_serials = itertools.count()

# A run in the background, or under nohup, starts with these ignored, and would hand that on.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)

# Programs that the tests start import the same shmlock as the tests do, wherever they run.
os.environ["PYTHONPATH"] = str(Path(shmlock.__file__).parent.parent)
os.environ["PYTHONSAFEPATH"] = "1"


@pytest.fixture
def own_shm():
    """For tests that look at, or collect, every object there is."""
    if not HAS_OWN_SHM:
        pytest.skip("needs a /dev/shm of its own, and so the right to mount one")


@pytest.fixture(autouse=True)
def new_name():
    """Makes names that no other test has, and removes their files afterwards."""
    names = []

    def make(suffix=""):
        names.append(f"test-{os.getpid()}-{next(_serials)}{suffix}")
        return names[-1]

    yield make
    own = SHM.glob("shmlock.*" if HAS_OWN_SHM else f"shmlock.private-{os.getpid()}-*")
    for path in [*own, *map(path_of, names)]:
        path.unlink(missing_ok=True)


@pytest.fixture
def name(new_name):
    return new_name()


@pytest.fixture
def children(new_name):
    children = Children()
    yield children
    children.end_all()
    gc.collect(1)
    for child in children.started:
        for path in SHM.glob(f"shmlock.private-{child.pid}-*"):
            path.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def steps_build(tmp_path_factory):
    """A copy of the package whose core stops at named steps. It is built once for all test processes."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    target = shared / "steps"
    with open(shared / "steps.lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not list(target.rglob("*.so")):
            ignore = shutil.ignore_patterns("*.so")
            shutil.copytree(Path(shmlock.__file__).parent, target / "shmlock", ignore=ignore, dirs_exist_ok=True)
            build = [sys.executable, "setup.py", "-q", "build_ext", "-b", target, "-t", shared / "steps-objects"]
            # A preloaded sanitizer would slow the compiler down past the first test's deadline.
            env = {**os.environ, "CFLAGS": f"{os.environ.get('CFLAGS', '')} -O0 -DSHMLOCK_STEPS", "LD_PRELOAD": ""}
            subprocess.run(build, cwd=ROOT, env=env, check=True)
    return target


@pytest.fixture
def stepping(children, steps_build):
    """Like `children.python`. After `arm("enter.in", signal.SIGKILL)` the program signals itself there, once."""

    def start(code, *args, **options):
        arm = "def arm(step, number): os.environ['SHMLOCK_STEP'] = f'{step}:{int(number)}'\n"
        return children.python(arm + textwrap.dedent(code), *args, env={"PYTHONPATH": str(steps_build)}, **options)

    return start
