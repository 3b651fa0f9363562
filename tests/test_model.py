"""The model check's own verdicts, on one small model. `python tools/model` runs them all."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT

pytestmark = pytest.mark.skipif(not (shutil.which("spin") and shutil.which("gcc")), reason="needs spin and gcc")


def check(directory, *names):
    return subprocess.run([sys.executable, directory, *names], capture_output=True, text=True, timeout=100)


def test_taking_out_a_safeguard_breaks_what_it_protects():
    done = check(ROOT / "tools" / "model", "NO_CLAIM_CAS", "NO_MARK_FIRST")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "breaks exclusion" in done.stdout
    assert "breaks marking" in done.stdout


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("#ifndef NO_CLAIM_CAS", "#if 1", "holds in all"),
        ("NO_CLAIM_CAS    exclusion", "NO_CLAIM_CAS    progress", "breaks exclusion"),
    ],
    ids=["changes nothing", "breaks something else"],
)
def test_a_switch_must_break_what_it_says(tmp_path, old, new, outcome):
    copy = shutil.copytree(ROOT / "tools" / "model", tmp_path / "model")
    model = copy / "reap.pml"
    model.write_text(model.read_text().replace(old, new))
    done = check(copy, "NO_CLAIM_CAS")
    assert done.returncode == 1
    assert done.stdout.startswith("WRONG")
    assert outcome in done.stdout
