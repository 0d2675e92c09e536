"""Whole weights of a model whose router has a buffer, which vLLM holds as a parameter."""

import torch
import transformers

from tests import tiny
from tests.helpers import train


def test_vllm_follows_a_glm_moe_that_trains_all_its_weights(recipe, tmp_path):
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        n_routed_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        initializer_range=0.2,
        bos_token_id=tiny.BOS,
        eos_token_id=tiny.EOS,
    )
    model = transformers.Glm4MoeForCausalLM(config)
    # It decides the routes, so a sampler that lost it would not agree with the learner.
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([0.6, -0.6, 0.3, -0.3]))
    model.save_pretrained(tmp_path / "glm")
    tiny.make_tokenizer().save_pretrained(tmp_path / "glm")

    settings = f"model.path={tmp_path / 'glm'}", "model.lora=null", "rollout.engine=vllm", "train.steps=3"
    steps = train(recipe, *settings)[1:]
    assert len(steps) == 3
    assert all(line["policy/grad_norm"] > 0 and line["policy/logprob_gap"] < 1e-3 for line in steps)
