"""scripts/emulate-gpu, as it is run from a shell."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from oracle import ROOT

SCRIPT = ROOT / "scripts" / "emulate-gpu"


def emulate(*arguments, cwd=ROOT, **environment):
    environment = {**os.environ, "PYTHON": sys.executable, **environment}
    return subprocess.run([SCRIPT, *map(str, arguments)], cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_emulation_is_seen_only_under_the_script():
    assert bool(find_spec("emulated_gpu")) == ("EMULATED_GPU" in os.environ)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("", "give a command"), ("--card a100 true", "rtx4090"), ("--cards 9 true", "--cards"), ("nosuch", "no command")],
)
def test_a_wrong_command_line_is_explained(emulator, arguments, cause):
    done = emulate(*arguments.split())
    assert done.returncode == 2 and cause in done.stderr


def test_a_grandchild_has_the_cards_that_were_asked_for_and_its_status_comes_back(emulator, tmp_path):
    (tmp_path / "cards.py").write_text(
        "import cupy\n"
        "print(cupy.cuda.runtime.getDeviceCount(), cupy.cuda.Device().compute_capability, cupy.arange(5).sum())\n"
        "raise SystemExit(7)"
    )
    line = "python cards.py; CUDA_VISIBLE_DEVICES=2 python cards.py"
    done = emulate("--card", "rtx4090", "--cards", 3, "sh", "-c", line, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (7, "3 89 10\n1 89 10\n")


def test_doctor_says_that_each_card_is_emulated(emulator):
    done = emulate("--cards", 2, sys.executable, "-m", "gpu_pca", "doctor")
    assert done.returncode == 0 and done.stdout.count("Emulated H100 (not a GPU)") == 2


def test_no_benchmark_can_be_saved(emulator):
    done = emulate(sys.executable, "-m", "pytest", "benchmarks", "--tiny", "--collect-only")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "emulated" in done.stderr
    results = ROOT / "benchmarks" / "gpu" / "results" / "emulated"
    done = emulate(ROOT / "scripts" / "gpu-check", results, "--only", "floats")
    assert done.returncode == 2 and "emulated" in done.stderr and not results.exists()


def test_a_skip_that_is_not_listed_fails_and_so_does_a_misuse(emulator, tmp_path):
    files = {
        "test_cuda_large.py": "def test_listed(): pytest.skip('too large to emulate')\n"
        "def test_other_reason(): pytest.skip('why')",
        "test_misuse.py": "from emulated_gpu import machine\ndef test_caught(): machine.misuses.append('a race')",
        "test_whole_file.py": "pytest.importorskip('absent')\ndef test_any(cupy): pass",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(f"import pytest\npytestmark = pytest.mark.gpu\n{text}\n")
    options = ["-q", "-p", "emulated_gpu.verdicts", "--continue-on-collection-errors"]
    done = emulate("python", "-m", "pytest", *options, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "2 failed, 1 skipped" in done.stdout and "1 error" in done.stdout, done.stdout
