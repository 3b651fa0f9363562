import multiprocessing
import os
import signal
import sys
import threading

import psutil
import pytest
from harness import has_ended, path_of, pause_for_ever, wait_until

import shmlock
from shmlock.workers.processes import fork_child, wait_for_any


@pytest.mark.parametrize(
    ("function", "exitcode"),
    [(int, 0), (lambda: 1 / 0, 1), (lambda: sys.exit(7), 7), (lambda: signal.raise_signal(signal.SIGKILL), -9)],
)
def test_exit_code_and_no_descriptor_left(function, exitcode):
    before = psutil.Process().num_fds()
    assert fork_child(function).wait() == exitcode
    assert psutil.Process().num_fds() <= before


def test_child_outlives_the_thread_that_forked_it():
    started = []
    thread = threading.Thread(target=lambda: started.append(fork_child(pause_for_ever)))
    thread.start()
    thread.join()
    assert wait_for_any(started, 0.1) == []
    started[0].kill()
    assert wait_for_any(started) == started


def test_busy_child_ends_with_its_parent_though_a_sibling_lives(children):
    parent = children.python("""
        from shmlock.workers.processes import fork_child
        fork_child(lambda: (print(os.getpid()), sum(range(10**15))))
        os.fork()
        signal.pause()
    """)
    pid = int(parent.read_line())
    wait_until(lambda: len(psutil.Process(parent.pid).children()) == 2)
    parent.kill()
    wait_until(lambda: has_ended(pid))


def test_ctrl_c_is_left_to_the_parent():
    assert fork_child(lambda: os.kill(os.getpid(), signal.SIGINT)).wait() == 0


def test_output_appears_once(children):
    program = children.python("""
        from shmlock.workers.processes import fork_child
        sys.stdout = open(1, "w", closefd=False)
        print("parent", end=" ")
        fork_child(print, "child").wait()
    """)
    assert program.read_line() == "parent child"


def test_last_user_leaves_no_file(name):
    kept = []
    assert fork_child(lambda: kept.append(shmlock.Lock(name))).wait() == 0
    assert not path_of(name).exists()


def test_inherited_multiprocessing_queue_works():
    queue = multiprocessing.get_context("fork").Queue()
    queue.put("parent")
    assert queue.get() == "parent"
    assert fork_child(queue.put, "child").wait() == 0
    assert queue.get(timeout=5) == "child"
    queue.close()
    queue.join_thread()
