"""Tiny random models. Their weights are large, since at the usual scale even wrong positions go unseen."""

import string

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<s>", "</s>", "<end>", "<unk>"]
BOS, EOS, END_OF_TURN = 0, 1, 2
CHARACTERS = string.ascii_lowercase + string.digits + " \n+-*?:.,"
VOCABULARY = len(SPECIAL) + len(CHARACTERS)
WINDOW = 6
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{{ preamble }}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
LLAMA = {
    "intermediate_size": 48,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "attention_dropout": 0.3,
}
_MIXED_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {
    **LLAMA,
    **_MIXED_WINDOWS,
    "head_dim": 8,
    "query_pre_attn_scalar": 5,
    "final_logit_softcapping": 3.0,
}

# name: (model type, settings)
TREE_MODELS = {
    "llama": ("llama", LLAMA),
    "qwen2": ("qwen2", LLAMA),
    "qwen3": ("qwen3", {**LLAMA, "head_dim": 16, "tie_word_embeddings": True, "vocab_size": VOCABULARY + 9}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", _GEMMA),
    "granite": (
        "granite",
        {**LLAMA, "logits_scaling": 0.5, "attention_multiplier": 0.6, "residual_multiplier": 0.7},
    ),
    "gpt2": ("gpt2", {"n_positions": 512, "scale_attn_by_inverse_layer_idx": True}),
    "qwen2_moe": (
        "qwen2_moe",
        {
            **LLAMA,
            **_MIXED_WINDOWS,
            "use_sliding_window": True,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 16,
        },
    ),
    "mistral": ("mistral", {**LLAMA, "sliding_window": WINDOW}),
    "cohere": ("cohere", {**LLAMA, "logit_scale": 0.6}),
    "gpt_oss": (
        "gpt_oss",
        {**LLAMA, **_MIXED_WINDOWS, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "gemma4": (
        "gemma4_text",
        {
            **LLAMA,
            "num_hidden_layers": 4,
            "sliding_window": WINDOW,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "head_dim": 8,
            "global_head_dim": 16,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": VOCABULARY + 8,
            "final_logit_softcapping": 3.0,
        },
    ),
}
_GATED_DELTA = {
    **LLAMA,
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID_MODELS = {
    "qwen3_5": ("qwen3_5_text", _GATED_DELTA),
    "qwen3_next": (
        "qwen3_next",
        {**_GATED_DELTA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 16},
    ),
    "lfm2": ("lfm2", {**LLAMA, "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}),
    "granite_hybrid": (
        "granitemoehybrid",
        {
            **LLAMA,
            "layer_types": ["linear_attention", "full_attention"],
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
            "mamba_n_heads": 4,
            "mamba_d_head": 16,
            "mamba_d_state": 4,
            "mamba_chunk_size": 16,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            **LLAMA,
            **_EXPERTS,
            "num_hidden_layers": 4,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "head_dim": 8,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 16,
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "ssm_state_size": 4,
            "n_groups": 2,
            "chunk_size": 16,
        },
    ),
}
TREE_MODELS |= HYBRID_MODELS
ROW_MODELS = {"mamba": ("mamba", {"state_size": 4}), "bloom": ("bloom", {})}
MODELS = TREE_MODELS | ROW_MODELS
_CLASSIFIER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}


def make_tokenizer(characters=CHARACTERS):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *characters])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>",
        extra_special_tokens=["<end>"],
        chat_template=TEMPLATE,
    )


def save_model(name, folder, **changes):
    model_type, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(COMMON | settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():  # these start as ones and zeros, which would hide a mistake
        if model_type in ("qwen2", "qwen3", "mistral") and name.endswith(("norm.weight", "bias")):
            weight.detach().add_(0.2 * torch.randn_like(weight))
    slow_down_forgetting(model)
    # A second stop id, and sampling settings that must not be inherited.
    model.generation_config = transformers.GenerationConfig(
        eos_token_id=[EOS, END_OF_TURN], do_sample=True, top_k=1
    )
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def slow_down_forgetting(model):
    """A new recurrent layer forgets within a few tokens, which would hide a wrong state."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.detach().fill_(-3.0)


def save_classifier(folder, model_type, template=None, **settings):
    """With a vocabulary in another order than the policy's, so that the policy's ids would be nonsense."""
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=VOCABULARY, initializer_range=0.2, **_CLASSIFIER | settings
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = make_tokenizer(CHARACTERS[::-1])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
