"""A model's revision and its own code, from a hub cache that is made here."""

import json
import os

from tests import tiny
from tests.helpers import read_lines, rlhf_command, run_command

OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_revision_with_code_of_its_own_runs_only_if_it_is_trusted(recipe, tmp_path):
    repository, commit = tmp_path / "cache/hub/models--some--model", "a" * 40
    folder = tiny.save_model("llama", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/second").write_text(commit)
    (folder / "own.py").write_text(OWN_CODE)
    own = {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
    }
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    command = rlhf_command(
        "train", recipe, "--local", "model={path: some/model, revision: second}", "train.steps=1"
    )
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    refused = run_command(command, env=environment)
    assert refused.returncode == 2 and "custom code" in refused.stderr
    trusted = run_command([*command, "model.trust_remote_code=true"], env=environment)
    assert trusted.returncode == 0, trusted.stderr
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["policy/logprob_gap"] < 1e-4
    assert json.loads((tmp_path / "run/final/adapter_config.json").read_text())["revision"] == "second"
