"""Faults that a worker arranges for itself. Those from the driver mostly find it asleep; these find it at work."""

import ctypes
import os
import signal
import traceback
from pathlib import Path

from building import step_names
from stage import STORM

import shmlock

_libc = ctypes.CDLL(None)
_SIGEV_SIGNAL = 0
_STEPS = step_names()
# Elsewhere, as in logging or threading, Python itself is not proof against interrupts.
_INTERRUPTIBLE = (str(Path(shmlock.__file__).parent), str(Path(__file__).parent))


class _SignalEvent(ctypes.Structure):
    _fields_ = (("value", ctypes.c_void_p), ("number", ctypes.c_int), ("how", ctypes.c_int), ("_", ctypes.c_char * 56))


def kill_self_after(seconds, clock):
    """The kernel sends SIGKILL, at whatever instruction this process has reached by then. Less than a second."""
    timer, event = ctypes.c_void_p(), _SignalEvent(number=signal.SIGKILL, how=_SIGEV_SIGNAL)
    span = (ctypes.c_long * 4)(0, 0, 0, int(seconds * 1e9) + 1)
    if _libc.timer_create(clock, ctypes.byref(event), ctypes.byref(timer)) or _libc.timer_settime(timer, 0, span, None):
        raise OSError("could not set a timer")


def accept_interrupts(actor):
    def is_interruptible(frame):
        """Not inside an earlier signal's handler, which may stand on any code."""
        callers = (caller.f_code for caller, _ in traceback.walk_stack(frame))
        return frame.f_code.co_filename.startswith(_INTERRUPTIBLE) and interrupt.__code__ not in callers

    def interrupt(number, frame):
        if actor.exposed and actor.stage.phase == STORM and is_interruptible(frame):
            actor.exposed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    return interrupt


def interrupt_often(actor):
    signal.signal(signal.SIGALRM, accept_interrupts(actor))
    signal.setitimer(signal.ITIMER_REAL, 0.001, actor.random.uniform(0.0003, 0.002))


def accept_yields():
    """A handler in C gives up the CPU between any two instructions, which widens every race."""
    _libc.signal(signal.SIGALRM, _libc.sched_yield)


def yield_soon(actor):
    """Once only: on a busy machine a repeating timer would be due again before the handler had returned."""
    signal.setitimer(signal.ITIMER_REAL, actor.random.uniform(0.000002, 0.00004))


def arm_a_step(actor, may_die):
    """Only a core that was built with steps heeds this. The driver continues whoever stops."""
    number = signal.SIGKILL if may_die and actor.chance(0.3) else signal.SIGSTOP
    os.putenv("SHMLOCK_STEP", f"{actor.random.choice(_STEPS)}:{number:d}:{actor.random.choice((0, 0, 1, 3))}")
