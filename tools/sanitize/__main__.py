"""Runs the C core under gcc's sanitizers. Everything is built in a temporary folder.

address   AddressSanitizer and UndefinedBehaviorSanitizer: the test suite, then a short torture run
thread    ThreadSanitizer: threads.c, in which threads stand in for processes

Other arguments go to pytest, as in `python tools/sanitize --only address tests/data -x`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "torture"))

from building import ROOT, build_copy  # noqa: E402

DEBUGGABLE = ["-O1", "-g", "-fno-omit-frame-pointer"]
# Python's own flags have -fwrapv, which would hide signed overflow.
ADDRESS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-wrapv"]
# Without LD_PRELOAD the sanitized core cannot be imported.
CLEARS_ENVIRONMENT = "tests/cli/test_run_command.py::test_the_job_inherits_what_it_would_without_the_wrapper"


def run(title, argv, **env):
    print(f"== {title}", flush=True)
    # Some kernels randomise more address bits than gcc's runtimes can cope with.
    fixed_addresses = ["setarch", "--addr-no-randomize"]
    if subprocess.run([*fixed_addresses, "true"], capture_output=True).returncode:
        fixed_addresses = []
    return subprocess.run([*fixed_addresses, *map(str, argv)], cwd=ROOT, env=os.environ | env).returncode == 0


def runtime(library):
    path = subprocess.check_output(["gcc", f"-print-file-name={library}"], text=True).strip()
    if not os.path.isabs(path):
        sys.exit(f"gcc has no {library}. Install its sanitizer runtimes.")
    return path


def check_addresses(folder, options, pytest_arguments):
    print("== building the core", flush=True)
    os.environ["CC"] = "gcc"
    env = build_copy(folder, DEBUGGABLE + ADDRESS)
    calm_forks = folder / "calm_forks.so"
    subprocess.run(["gcc", "-O1", "-shared", "-fPIC", HERE / "calm_forks.c", "-o", calm_forks], check=True)
    # Reports go to files, since a process that is meant to die could otherwise take one with it.
    reports = folder / "reports"
    reports.mkdir()
    reports.chmod(0o1777)
    common = f"abort_on_error=1:log_path={reports}/report"
    env |= {
        "CFLAGS": " ".join(DEBUGGABLE + ADDRESS),  # for the tests' build with named steps
        "PYTHONMALLOC": "malloc",
        "LD_PRELOAD": f"{runtime('libasan.so')} {calm_forks}",
        # Python leaks at exit by design; tests/robustness/test_leaks.py looks for ours.
        # Tests crash processes on purpose, so a SIGSEGV is left for them and for torture to judge.
        "ASAN_OPTIONS": f"{common}:detect_leaks=0:handle_segv=0:allocator_may_return_null=1:quarantine_size_mb=16",
        "UBSAN_OPTIONS": f"{common}:print_stacktrace=1",
    }
    passed = run(
        "the tests",
        [sys.executable, "-m", "pytest", "-q", f"--deselect={CLEARS_ENVIRONMENT}", *pytest_arguments],
        **env,
    )
    passed &= run("torture", [sys.executable, ROOT / "tools/torture", "--seconds", options.seconds], **env)
    for report in sorted(reports.iterdir()):
        text = report.read_text(errors="replace")
        if "ERROR" in text or "runtime error" in text:
            print(text)
            passed = False
    return passed


def check_threads(folder, options, pytest_arguments):
    runtime("libtsan.so")
    program, sources = folder / "threads", [HERE / "threads.c", *sorted(ROOT.glob("csrc/*.c"))]
    build = ["gcc", "-std=gnu11", "-Wall", "-Wextra", *DEBUGGABLE, "-fsanitize=thread", "-Icsrc", *sources]
    return run("building threads.c", [*build, "-o", program, "-pthread", "-lrt"]) and run(
        "threads", [program, options.seconds]
    )


CHECKS = {"thread": check_threads, "address": check_addresses}


def main():
    parser = argparse.ArgumentParser(
        "sanitize", description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--only", choices=CHECKS, help="default: both")
    parser.add_argument("--seconds", type=float, default=15, help="for torture and for threads.c (default: 15)")
    options, pytest_arguments = parser.parse_known_args()
    if not options.seconds > 0:
        parser.error("--seconds must be above 0")
    with tempfile.TemporaryDirectory(prefix="shmlock-sanitize-") as folder:
        os.chmod(folder, 0o755)  # some tests change user
        names = [options.only] if options.only else CHECKS
        failed = [name for name in names if not CHECKS[name](Path(folder), options, pytest_arguments)]
    print(f"FAILED: {', '.join(failed)}" if failed else "PASSED: the sanitizers found nothing")
    return bool(failed)


sys.exit(main())
