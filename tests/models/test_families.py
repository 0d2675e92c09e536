"""Makes the table of families in docs/models.md from tiny models. `make reference` writes it."""

import re
import tempfile
from pathlib import Path
from unittest.mock import patch

from rlhf.models.recurrent.rows import MixAsRows
from rlhf.models.traits import Traits
from tests import tiny, tiny_vision
from tests.helpers import make_engine

PAGE = Path(__file__).parents[2] / "docs/models.md"
TABLE = re.compile(r"\| Family \|.*?\n\n", re.DOTALL)
_EXPERTS = tiny.LLAMA | {"head_dim": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
# These are only probed, and the invariants are not run on them.
PROBED = {
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"num_experts": 4}),
    "deepseek_v3": ("deepseek_v3", _ROUTED | _LATENT | {"num_key_value_heads": 4}),
    "glm4_moe": ("glm4_moe", _ROUTED),
    "olmo3": ("olmo3", tiny.LLAMA),
    "qwen4": ("qwen4_text", tiny.MODELS["qwen3_5"][1]),
}
FAMILIES = {
    "Llama, SmolLM2": "llama",
    "Qwen2, Qwen2.5": "qwen2",
    "Qwen2-MoE": "qwen2_moe",
    "Qwen2.5-VL": "qwen2_5_vl",
    "Qwen3": "qwen3",
    "Qwen3-MoE": "qwen3_moe",
    "Qwen3-VL": "qwen3_vl",
    "Qwen3-Next": "qwen3_next",
    "Qwen3.5": "qwen3_5_vl",
    "Qwen3.5-MoE": "qwen3_5_moe_vl",
    "Qwen4": "qwen4",
    "Gemma 2": "gemma2",
    "Gemma 3": "gemma3_vl",
    "Gemma 4": "gemma4_vl",
    "Mistral": "mistral",
    "Mistral 3": "mistral3",
    "SmolVLM": "smolvlm",
    "gpt-oss": "gpt_oss",
    "DeepSeek-V3": "deepseek_v3",
    "GLM-4.5": "glm4_moe",
    "OLMo 3": "olmo3",
    "Granite": "granite",
    "Granite 4 hybrid": "granite_hybrid",
    "LFM2": "lfm2",
    "Nemotron-H": "nemotron_h",
    "Cohere": "cohere",
    "GPT-2": "gpt2",
    "Mamba": "mamba",
    "BLOOM": "bloom",
}


def row_of(family, folder):
    """From what really happens at start-up, which `rlhf check` must have foretold."""
    engine = make_engine(folder)
    backbone, mixing = engine._backbone, engine._backbone.tree_pass.mixing
    recurrent = mixing and ("rows" if mixing is MixAsRows else "segments")
    found = Traits(backbone.plain_rows_reason, recurrent, bool(backbone.tower), bool(backbone.routing))
    assert Traits.of(engine._policy.spec.model, backbone.description) == found, (family, found)
    batch = "RowBatch" if found.plain_rows_reason else "HybridBatch" if recurrent else "TreeBatch"
    assert type(engine._batch).__name__ == batch
    cells = [
        family,
        f"`{backbone.model.config.model_type}`",
        "token tree" if backbone.uses_tree else "plain rows",
    ]
    cells += [f"by {recurrent}" if recurrent else "", "yes" * found.takes_images, "yes" * found.has_experts]
    return [*cells, "the probe" if FAMILIES[family] in PROBED else "all invariants"]


def make_table(folder_of):
    head = ["Family", "`model_type`", "Runs as", "Recurrent layers", "Images", "Experts", "Tested by"]
    with patch.dict(tiny.MODELS, PROBED):
        rows = [row_of(family, folder_of(name)) for family, name in FAMILIES.items()]
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows)) + "\n"


def test_the_docs_list_the_way_that_each_family_takes(model_folder):
    assert TABLE.search(PAGE.read_text())[0] == make_table(model_folder), "Run `make reference`."


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table = make_table(
            lambda n: (tiny_vision if n in tiny_vision.MODELS else tiny).save_model(n, Path(scratch, n))
        )
    PAGE.write_text(TABLE.sub(table, PAGE.read_text()))
