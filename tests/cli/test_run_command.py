import fcntl
import os
import pty
import shlex
import shutil
import signal
import sys

import psutil
import pytest
from commands import INSPECT, RUN, UNTIL_TOLD, finish, start_job
from harness import NOBODY, needs_root, path_of, wait_for_holders, wait_for_waiters, wait_until

import shmlock

# The lock's state, and a command line in which NAME stands for the lock.
BESIDE_FLOCK = [
    ("free", "NAME sh -c 'echo out; echo err >&2; exit 7'"),
    ("free", "NAME --command 'echo $0; cat'"),
    ("free", "-n -- NAME echo -n --ver -c --slot -h"),
    ("free", "NAME -c 'kill -TERM $$'"),
    ("free", "NAME no-such-program"),
    ("free", "NAME ./not-executable"),
    ("free", "NAME ./no-first-line word"),
    ("free", "NAME ''"),
    ("free", "NAME -c 'yes | head -1'"),
    ("free", "'' true"),
    ("free", ""),
    ("free", "NAME"),
    ("free", "NAME -c echo twice"),
    ("free", "-c true NAME"),
    ("free", "-z NAME true"),
    ("free", "-w soon NAME true"),
    ("free", "-E 256 NAME true"),
    ("shared", "-xsn NAME echo in"),
    ("shared", "-s -e --nb NAME echo in"),
    ("shared", "--wait=0.05 --conflict-exit-code 9 NAME echo in"),
    ("exclusive", "--shared --nonblock -E0 NAME echo in"),
    ("exclusive", "-n -w 100 NAME echo in"),
    ("exclusive", "-w 0 NAME echo in"),
]


@pytest.mark.skipif(not shutil.which("flock"), reason="needs flock(1)")
@pytest.mark.parametrize(("state", "line"), BESIDE_FLOCK)
def test_agrees_with_flock(name, tmp_path, state, line):
    (tmp_path / "not-executable").touch()
    (tmp_path / "no-first-line").write_text("echo ran $1")
    (tmp_path / "no-first-line").chmod(0o755)
    lock, words = shmlock.RWLock(name), shlex.split(line.replace("NAME", name))
    with open(tmp_path / name, "w") as file:
        if state != "free":
            fcntl.flock(file, fcntl.LOCK_SH if state == "shared" else fcntl.LOCK_EX)
            (lock.acquire_read if state == "shared" else lock.acquire_write)()
        ours, theirs = (finish([*program, *words], cwd=tmp_path, input="typed") for program in (RUN, ["flock"]))
    if state != "free":
        (lock.release_read if state == "shared" else lock.release_write)()
    assert (ours.returncode, ours.stdout, bool(ours.stderr)) == (theirs.returncode, theirs.stdout, bool(theirs.stderr))
    assert "Traceback" not in ours.stderr
    assert bool(lock.abandoned) == (ours.returncode > 128)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("-s --slots 2", "choose one"),
        ("--slot-env GPU", "needs --slots"),
        ("--slots 0", "1 to 4,096"),
        ("--slots 2 --slot-env A=B", "environment variable"),
        ("--group build", "pass --groups"),
        ("--group a --groups a,a", "distinct"),
        ("--mode 400", "octal mode"),
        ("--gid no-such-group", "group"),
        ("-w nan", "a number"),
    ],
)
def test_bad_options_run_nothing_and_leave_nothing(name, options, complaint):
    ended = finish([*RUN, *options.split(), name, "echo", "ran"])
    assert (ended.returncode, ended.stdout) == (64, "")
    assert complaint in ended.stderr
    assert not path_of(name).exists()


@pytest.mark.parametrize("kind", [shmlock.Lock, shmlock.RLock])
def test_exclusive_takes_an_existing_lock(children, name, kind):
    lock = kind(name)
    wrapper, job = start_job(children, name)
    assert not lock.acquire(False)
    wait_until(lambda: [(one.pid, one.thread) for one in shmlock.inspect(name).holders] == [(job, job)])
    assert finish([*RUN, "-s", name, "true"]).returncode == 65
    wrapper.write_line()
    assert wrapper.wait() == 0
    assert not lock.locked()


def test_six_jobs_on_two_slots(children, name, tmp_path):
    """A slot is a directory, which a second job in that slot could not make."""
    script = 'cd "$0" && mkdir "$GPU" && test "$GPU" = "$SHMLOCK_SLOT" && read line && rmdir "$GPU"'
    command = [*RUN, "--slots", "2", "--slot-env", "GPU", name, "sh", "-c", script, tmp_path]
    permits = shmlock.Semaphore(name, 2)
    wrappers = [children.run(command) for _ in range(6)]
    wait_for_waiters(name, 4)
    wait_until(lambda: sorted(os.listdir(tmp_path)) == ["0", "1"])
    victim = next(wrapper for wrapper in wrappers if psutil.Process(wrapper.pid).children())
    victim.kill()
    assert shmlock.recover(name) == ()
    assert permits.get_value() == 0
    wait_for_waiters(name, 4)
    for wrapper in wrappers:
        wrapper.write_line()
    assert [wrapper.wait() for wrapper in wrappers if wrapper is not victim] == [0] * 5
    wait_until(lambda: permits.get_value() == 2)
    assert os.listdir(tmp_path) == []


def test_a_job_alone_keeps_its_lock_through_gc_redirection_and_deletion(children, name):
    wrapper = children.run([*RUN, name, "sh", "-c", "exec 3>&- 4>&- 5>&- 6>&- 7>&- 8>&- 9>&-; echo; read line"])
    wrapper.read_line()
    wrapper.kill()
    assert finish([*INSPECT, "rm", name]).returncode == 4
    assert finish([*RUN, "-n", name, "true"]).returncode == 1
    path_of(name).unlink()
    assert finish([*RUN, "-n", name, "true"]).returncode == 66


@pytest.mark.parametrize("options", [[], ["--group", "1"], ["--slots", "1"]], ids=str)
def test_the_next_job_is_told_of_a_death(children, name, options):
    tell = [*RUN, *options, name, "sh", "-c", "echo ${SHMLOCK_ABANDONED-no}"]
    assert finish(tell, env={"SHMLOCK_ABANDONED": "1"}).stdout == "no\n"
    wrapper, job = start_job(children, *options, name)
    os.kill(job, signal.SIGKILL)
    assert wrapper.wait() == 128 + signal.SIGKILL
    assert finish(tell).stdout == "1\n"


def test_what_a_killed_job_started_keeps_the_lock(children, name):
    lock = shmlock.Lock(name)
    wrapper = children.run([*RUN, name, "sh", "-c", f"{shlex.join(UNTIL_TOLD)}; true"])
    wrapper.read_line()
    wrapper.send_signal(signal.SIGTERM)
    assert wrapper.wait() == 128 + signal.SIGTERM
    assert lock.locked()
    wrapper.write_line()
    wait_until(lambda: lock.abandoned)
    assert not lock.locked()


def test_what_a_finished_job_left_running_does_not(children, name):
    lock = shmlock.Lock(name)
    assert children.run([*RUN, name, "-c", "sleep 100 &"]).wait() == 0
    assert (lock.locked(), lock.abandoned) == (False, None)


ECHO_SIGNALS = """
import os, signal, sys
numbers = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
print("ready", flush=True)
while (number := signal.sigwait(numbers)) != signal.SIGTERM:
    print(signal.Signals(number).name, flush=True)
sys.exit(5)
"""


def test_signals_are_passed_on(children, name):
    wrapper = children.run([*RUN, name, sys.executable, "-c", ECHO_SIGNALS], preexec_fn=default_signals)
    wrapper.read_line()
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        wrapper.send_signal(number)
        assert wrapper.read_line() == number.name
    wrapper.send_signal(signal.SIGTERM)
    assert wrapper.wait() == 5
    assert not path_of(name).exists()


def test_the_job_ignores_the_same_signals_but_for_three(name):
    def ignore():
        for number in (signal.SIGHUP, *never):
            signal.signal(number, signal.SIG_IGN)

    never = signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD
    ended = finish([*RUN, name, "grep", "SigIgn", "/proc/self/status"], preexec_fn=ignore)
    mask = int(ended.stdout.split()[1], 16)
    assert [number for number in (signal.SIGHUP, *never) if mask >> (number - 1) & 1] == [signal.SIGHUP]


def default_signals():
    """Whatever ran the tests may have ignored these."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


def test_ctrl_c_reaches_the_job_once(children, name):
    keyboard, terminal = pty.openpty()
    output, job_output = os.pipe()

    def on_terminal():
        os.setpgid(0, os.getpgid(os.getppid()))  # a group's leader cannot start a session
        os.login_tty(terminal)
        os.dup2(job_output, 1)
        default_signals()
        os.execv(RUN[0], [*RUN, name, sys.executable, "-c", ECHO_SIGNALS])

    wrapper = children.fork(lambda: (os.read(terminal, 1), on_terminal()))
    os.write(keyboard, b"\n")
    os.close(job_output)
    with open(output) as lines, open(keyboard, "wb", buffering=0) as keys, open(terminal):
        assert lines.readline() == "ready\n"
        wrapper.send_signal(signal.SIGUSR1)
        assert lines.readline() == "SIGUSR1\n"
        wrapper.stop()  # so that a second one could not merge with the first
        keys.write(b"\x03")
        assert lines.readline() == "SIGINT\n"
        wrapper.send_signal(signal.SIGTERM)
        wrapper.resume()
        assert wrapper.wait() == 5
        assert lines.read() == ""


def test_a_signal_during_the_wait_ends_it_without_trace(children, name):
    with shmlock.Lock(name):
        wrapper = children.run([*RUN, name, "echo", "ran"])
        wait_for_waiters(name)
        wrapper.send_signal(signal.SIGTERM)
        assert (wrapper.wait(), wrapper.read_line()) == (-signal.SIGTERM, "")
        assert shmlock.inspect(name).waiters == ()


def test_the_job_inherits_what_it_would_without_the_wrapper(name):
    job = "grep -E 'Sig(Ign|Blk)' /proc/self/status; echo to-seven >&7; env | sort; echo lost >&0"
    outer = 'trap \'\' HUP; exec env -i LANG=C PYTHONSAFEPATH=1 PYTHONPATH="$PYTHONPATH" "$@" 7>&1 <&-'
    ours, bare = (finish(["sh", "-c", outer, "-", *wrapper, "sh", "-c", job]) for wrapper in ([*RUN, name], []))
    assert "to-seven" in ours.stdout
    assert (ours.returncode, ours.stdout, ours.stderr) == (bare.returncode, bare.stdout, bare.stderr)


@pytest.mark.parametrize(("member", "rival"), [("--group a --groups a,b", "--group b"), ("-s", "-x")])
def test_a_nested_run_in_the_same_group_barges(children, name, member, rival):
    nested = shlex.join([*RUN, *member.split(), name, "echo", "nested"])
    outer = children.run([*RUN, *member.split(), name, "-c", f"echo; read line; {nested}; read line"])
    outer.read_line()
    waiting = children.run([*RUN, *rival.split(), name, "true"])
    wait_for_waiters(name)
    outer.write_line()
    assert outer.read_line() == "nested"
    outer.write_line()
    assert (outer.wait(), waiting.wait()) == (0, 0)


def test_verbose_names_who_is_in_the_way(children, name):
    _, job = start_job(children, name)
    wait_for_holders(name)
    ended = finish([*RUN, "--verbose", "-n", name, "true"])
    assert (ended.returncode, ended.stdout) == (1, "")
    assert f"pid {job} (sh -c" in ended.stderr


@needs_root
def test_mode_and_gid(children, name):
    start_job(children, "--mode", "660", "--gid", NOBODY, name)
    status = path_of(name).stat()
    assert (status.st_mode & 0o777, status.st_gid) == (0o660, NOBODY)


def test_a_permit_stays_abandoned_if_the_wrapper_is_ended_before_it_starts_the_job(children, name):
    def wrap():
        os.dup2(full, 2)
        os.execv(RUN[0], [*RUN, "--verbose", "--slots", "1", name, "true"])

    permits = shmlock.Semaphore(name, 1)
    shmlock.run(permits, ["sh", "-c", "kill -9 $$"])
    wait_until(permits.get_value)  # or the wrapper would stall sooner, logging that death
    unread, full = os.pipe()
    with open(unread, "rb"), open(full, "wb"):
        os.write(full, bytes(fcntl.fcntl(full, fcntl.F_GETPIPE_SZ)))
        wrapper = children.fork(wrap)
        wait_until(lambda: [one.pid for one in shmlock.inspect(name).holders] == [wrapper.pid])
        wait_until(lambda: psutil.Process(wrapper.pid).status() == psutil.STATUS_SLEEPING)
        os.kill(wrapper.pid, signal.SIGTERM)
        assert wrapper.wait() == -signal.SIGTERM
    with permits as permit:
        assert permit.abandoned
