"""Tiny random vision-language models, each with its family's stock processor."""

import io

import numpy as np
import torch
import transformers
from PIL import Image

from tests import tiny

_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_FIRST = tiny.VOCABULARY  # the id of a family's first own token, which is always its patches'
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.2}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_QWEN_IDS = dict(
    zip(
        ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"),
        range(_FIRST, _FIRST + 4),
        strict=True,
    )
)


def mrope(*sections, **others):
    # A small theta makes every frequency count, so that a wrong row or column shows.
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | others}


def _qwen(processor):
    def make(tokenizer):
        size = {"shortest_edge": 64, "longest_edge": 1024}
        images = transformers.Qwen2VLImageProcessor(patch_size=4, size=size)
        return processor, {"image_processor": images, "video_processor": transformers.Qwen2VLVideoProcessor()}

    return _QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>", make


_QWEN3_5 = tiny.MODELS["qwen3_5"][1] | mrope(1, 2, 1, partial_rotary_factor=0.5)
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA4 = tiny.MODELS["gemma4"][1] | {"use_bidirectional_attention": "vision"}
_GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>", "<|video|>", "<|audio|>", "<|audio>", "<audio|>"]
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]

# name: (model type, text settings, tower settings, other settings, own tokens, an image in the template,
# a function from the tokenizer to the processor's class and parts)
MODELS = {
    "qwen3_5_vl": ("qwen3_5", _QWEN3_5, _QWEN_TOWER, _QWEN_IDS, *_qwen("Qwen3VLProcessor")),
    "qwen3_5_moe_vl": (
        "qwen3_5_moe",
        _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 16},
        _QWEN_TOWER,
        _QWEN_IDS,
        *_qwen("Qwen3VLProcessor"),
    ),
    "qwen3_vl": (
        "qwen3_vl",
        tiny.LLAMA | {"head_dim": 16} | mrope(4, 2, 2),
        _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        _QWEN_IDS,
        *_qwen("Qwen3VLProcessor"),
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        tiny.LLAMA | mrope(2, 1, 1),
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        _QWEN_IDS,
        *_qwen("Qwen2_5_VLProcessor"),
    ),
    "gemma3_vl": (
        "gemma3",
        tiny.MODELS["gemma3"][1] | {"final_logit_softcapping": None},
        _SIGLIP | {"vision_use_head": False},
        {"mm_tokens_per_image": 16, "image_token_index": _FIRST, "boi_token_index": _FIRST + 1},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        lambda _: (
            "Gemma3Processor",
            {
                "image_processor": transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}),
                "image_seq_length": 16,
            },
        ),
    ),
    "gemma4_vl": (
        "gemma4",
        _GEMMA4,
        _SIGLIP | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "patch_size": 2},
        {"image_token_id": _FIRST, "video_token_id": _FIRST + 3},
        {
            f"{k}_token": t
            for k, t in zip(
                ["image", "boi", "eoi", "video", "audio", "boa", "eoa"], _GEMMA4_TOKENS, strict=True
            )
        },
        "<|image|>",
        lambda _: (
            "Gemma4Processor",
            {
                "video_processor": transformers.Gemma4VideoProcessor(),
                "feature_extractor": transformers.Gemma4AudioFeatureExtractor(),
                "image_processor": transformers.Gemma4ImageProcessor(
                    patch_size=2, pooling_kernel_size=2, max_soft_tokens=70
                ),
            },
        ),
    ),
    "mistral3": (
        "mistral3",
        tiny.LLAMA | {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
        _SIGLIP | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        {"image_token_index": _FIRST},
        ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "[IMG]",
        lambda _: (
            "PixtralProcessor",
            {
                "image_processor": transformers.PixtralImageProcessor(
                    size={"longest_edge": 32}, patch_size=4
                ),
                "patch_size": 4,
                "spatial_merge_size": 2,
            },
        ),
    ),
    "smolvlm": (
        "idefics3",
        tiny.LLAMA | {"model_type": "llama"},
        _SIGLIP,
        {"image_token_id": _FIRST, "pad_token_id": tiny.EOS},
        _SMOL_TOKENS,
        "<image>",
        lambda _: (
            "Idefics3Processor",
            {
                "image_processor": transformers.Idefics3ImageProcessor(
                    size={"longest_edge": 16}, max_image_size={"longest_edge": 16}, do_image_splitting=False
                ),
                "image_seq_len": 4,
            },
        ),
    ),
}


def save_model(name, folder, text_changes=(), tower_changes=()):
    model_type, text, tower, others, own_tokens, placeholder, make_processor = MODELS[name]
    tokenizer = tiny.make_tokenizer()
    named = own_tokens if isinstance(own_tokens, dict) else {}
    tokenizer.add_tokens(list(named.values() or own_tokens), special_tokens=True)
    tokenizer._set_model_specific_special_tokens(named)
    parts = (
        "{% for p in message.content %}{{ p.text if p.type == 'text' else '"
        + placeholder
        + "' }}{% endfor %}"
    )
    # As in the original SmolVLM, one template drops a message whose content is plain text.
    content = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endif %}"
    only_parts = "{% if message.content is not string %}" + parts + "{% endif %}"
    template = tiny.TEMPLATE.replace("{{ message.content }}", only_parts if name == "smolvlm" else content)
    tokenizer.chat_template = template

    torch.manual_seed(0)
    text = tiny.COMMON | text | {"vocab_size": len(tokenizer)} | dict(text_changes)
    tower = tower | dict(tower_changes)
    config = transformers.AutoConfig.for_model(model_type, text_config=text, vision_config=tower, **others)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for key, weight in model.named_parameters():  # some projections start as zeros, or too small to matter
        if ("projector" in key or "connector" in key or "lm_head" in key) and weight.ndim == 2:
            weight.detach().normal_(std=0.2)
    tiny.slow_down_forgetting(model)
    model.generation_config = transformers.GenerationConfig(eos_token_id=[tiny.EOS, tiny.END_OF_TURN])
    model.save_pretrained(folder)

    kind, parts = make_processor(tokenizer)
    getattr(transformers, kind)(tokenizer=tokenizer, chat_template=template, **parts).save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    """Coloured noise as a PNG file's bytes."""
    pixels = np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
