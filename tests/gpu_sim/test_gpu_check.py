"""`make gpu-check` at a tiny scale: its stages on the simulated device, and the whole command on a CPU."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check import stages
from benchmarks.gpu_check.__main__ import main, run_stage
from rlhf.models.fast_paths import fall_back
from tests.helpers import run_command

# What the package depends on, but a host with only torch, transformers, peft and `make gpu-wheels` lacks.
ABSENT = "aiohttp datasets deepspeed jsonschema math_verify ray referencing trl upath vllm wandb"


def test_the_timed_stages_run_on_the_simulated_device(gpu, tmp_path, capsys):
    job = stages.tiny_job(tmp_path)
    for stage in (stages.parts, stages.step, stages.plain):
        stage(job)
    printed = "".join(capsys.readouterr())
    assert "running without" not in printed and gpu.replays
    for figure in ("Decoding: ", "of a rated 989 TFLOP/s", "rlhf: ", "A plain loop: ", "times as fast"):
        assert figure in printed


def test_the_check_passes_on_a_cpu_without_the_packages_that_a_bare_host_lacks(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules |= dict.fromkeys({ABSENT.split()})")
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--tiny", "--only", "invariants", "step-0.5B"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = run_command([*command, "long-0.5B", "sync"], cwd=Path(__file__).parents[2], env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| yes |") == 10 and result.stdout.endswith("The check passed.\n")
    assert "A gloo broadcast: the weights arrive unchanged" in result.stdout


def python(source):
    return [sys.executable, "-u", "-c", source]


def test_a_fallback_or_a_crash_is_a_failure(capsys):
    fall_back("CUDA graphs", "a reason")
    warning = capsys.readouterr().err.strip()
    assert run_stage(python(f"import sys; print({warning!r}, file=sys.stderr)"), 60) == [warning]
    assert run_stage(python("raise SystemExit(3)"), 60) == ["it ended with status 3"]
    assert run_stage(python("print('fine')"), 60) == []


def test_a_stage_is_ended_at_the_deadline_and_only_a_required_one_fails_the_check(monkeypatch, capsys):
    with pytest.raises(TimeoutError):
        run_stage(python("import time; time.sleep(600)"), 0.1)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--tiny", "--minutes", "0"])
    with pytest.raises(SystemExit, match="invariants: it did not end in time") as failure:
        main()
    assert "plain-7B" not in str(failure.value) and "--only plain-7B" in capsys.readouterr().out
