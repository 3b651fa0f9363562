"""Whole programs that use a pool, and each way that they end."""

import os
import signal
import sys
import tempfile
import textwrap

import psutil
import pytest
from harness import ROOT, SHM, has_ended, wait_until

SCRIPT = """
    import multiprocessing, os, signal, sys, time, shmlock

    inherited = False

    def prepare(queue):
        queue.put(inherited)

    def hold(name, seconds):
        with shmlock.RWLock(name).read_lock():
            print("holding", flush=True)
            time.sleep(seconds)
        print("finished", flush=True)

    if __name__ == "__main__":
        method, ending, name, seconds = sys.argv[1:]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        inherited, context = True, multiprocessing.get_context(method)
        started = shmlock.Queue()
        pool = shmlock.WorkerPool(1, prepare, [started], mp_context=context)
        assert pool.submit(os._exit, 3).exception().exitcode == 3
        assert started.get() == started.get() == (method == "fork")
        futures = [pool.submit(hold, name, float(seconds)) for _ in range(2)]
        if ending == "with":
            with pool:
                futures[1].result()
        elif ending == "result":
            futures[1].result()
        elif ending == "shutdown":
            pool.shutdown()
"""


def segments_of(pid):
    return list(SHM.glob(f"shmlock.private-{pid}-*"))


@pytest.fixture
def script(children, tmp_path, name):
    path = tmp_path / "script.py"
    path.write_text(textwrap.dedent(SCRIPT))
    with tempfile.TemporaryDirectory() as short:  # a killed forkserver leaves its socket there
        env = {**os.environ, "TMPDIR": short}
        yield lambda method, ending, seconds: children.run(
            [sys.executable, path, method, ending, name, seconds], env=env
        )


def assert_runs_to_its_end(program):
    assert [program.read_line() for _ in range(5)] == ["holding", "finished"] * 2 + [""]
    assert program.wait() == 0
    assert not segments_of(program.pid)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_exit_without_shutdown_finishes_the_tasks(script, method):
    assert_runs_to_its_end(script(method, "none", 0.05))


@pytest.mark.parametrize(
    ("method", "ending", "send", "number"),
    [
        *(("fork", ending, os.killpg, signal.SIGINT) for ending in ("with", "result", "shutdown", "none")),
        ("fork", "with", os.kill, signal.SIGKILL),
        ("fork", "with", os.killpg, signal.SIGTERM),
        ("spawn", "with", os.killpg, signal.SIGINT),
        ("forkserver", "with", os.kill, signal.SIGKILL),
    ],
)
def test_nothing_outlives_the_program(script, capfd, method, ending, send, number):
    program = script(method, ending, 999)
    assert program.read_line() == "holding"
    process = psutil.Process(program.pid)
    wait_until(lambda: all(psutil.Process(thread.id).status() == "sleeping" for thread in process.threads()))
    descendants = process.children(recursive=True)
    send(program.pid, number)
    assert program.wait() == -number or ending == "none"
    wait_until(lambda: all(has_ended(descendant.pid) for descendant in descendants))
    assert not segments_of(program.pid)
    assert capfd.readouterr().err.count("\nKeyboardInterrupt") == (number == signal.SIGINT)
    assert_runs_to_its_end(script("fork", ending, 0))


def test_a_parent_that_is_slow_to_die_leaves_no_segment(children):
    """The kernel may close a dying process's lifeline long before its segments."""
    program = children.python("""
        from shmlock.workers import processes
        processes._EXIT_PATIENCE = 999
        pool = shmlock.WorkerPool(1)
        print(pool.submit(os.getppid).result(), pool.submit(os.getpid).result())
        processes._close_end(*processes._ends)
        os.kill(os.getpid(), signal.SIGSTOP)
    """)
    supervisor, worker = map(int, program.read_line().split())
    wait_until(lambda: has_ended(worker))
    wait_until(lambda: has_ended(supervisor) or psutil.Process(supervisor).status() == "sleeping")
    program.kill()
    wait_until(lambda: has_ended(supervisor))
    assert not segments_of(program.pid)


def test_interrupts_at_any_moment_lose_and_repeat_no_task(children):
    program = children.python("""
        import itertools, random, tempfile
        log, numbers = tempfile.TemporaryFile("a+b"), itertools.count()

        def task(number):
            os.write(log.fileno(), b"%d " % number)
            return number

        def keep_busy():
            for number in numbers:
                futures.append((number, future := pool.submit(task, number)))
                if number % 5 == 0:
                    future.cancel()
                elif number % 7 == 0:
                    future.result()

        pool, futures, interrupts = shmlock.WorkerPool(2), [], 0
        pool.submit(int).result()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        while interrupts < 2000:
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 2e-4))
                keep_busy()
            except KeyboardInterrupt:
                interrupts += 1
        pool.shutdown()
        print(all(future.cancelled() or future.result(0) == number for number, future in futures))
        log.seek(0)
        runs = [int(word) for word in log.read().split()]
        print(len(runs) - len(set(runs)), set(runs) & {number for number, future in futures if future.cancelled()})
    """)
    assert [program.read_line(), program.read_line()] == ["True", "0 set()"]


def test_a_program_that_ignores_sigchld(children):
    program = children.python("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with shmlock.WorkerPool(1) as pool:
            print(pool.submit(os._exit, 3).exception().exitcode, pool.submit(int, 4).result())
    """)
    assert (program.read_line(), program.wait()) == ("3 4", 0)


def test_a_spawned_pool_says_what_it_cannot_pickle(children):
    program = children.python("""
        import multiprocessing, threading
        with shmlock.WorkerPool(1, print, [threading.Lock()], mp_context=multiprocessing.get_context("spawn")) as pool:
            try:
                pool.submit(int)
            except TypeError as error:
                print(error)
    """)
    assert ("cannot pickle" in program.read_line(), program.wait()) == (True, 0)
    assert not segments_of(program.pid)


def test_the_example(children):
    program = children.run([sys.executable, ROOT / "examples" / "pool_with_groups.py"])
    assert program.wait() == 0
    assert "WorkerDied" in "".join(iter(program.read_line, ""))


def test_a_task_may_use_a_pool(children):
    program = children.python("""
        def fan_out(count):
            with shmlock.WorkerPool(2) as inner:
                return sum(inner.map(abs, range(count)))

        with shmlock.WorkerPool(1) as pool:
            print(pool.submit(fan_out, 5).result())
    """)
    assert (program.read_line(), program.wait()) == ("10", 0)
