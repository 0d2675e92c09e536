"""The engine's Triton kernels: run in the interpreter against torch, and compiled for real cards."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import tests.gpu_sim.interpreter  # noqa: F401
from rlhf.generation.native import kernel_attention, kernels
from rlhf.generation.native.kernel_attention import KernelAttention
from rlhf.generation.native.scheduler import Span
from rlhf.generation.native.slot_store import AddressedStore
from rlhf.models.attention.interface import AttentionLayer
from rlhf.models.fast_paths import relative_error

CPU = torch.device("cpu")
SHARED_BYTES = 99 * 1024  # of the consumer cards, which have the least


def expected_attention(layer, query, key, value, sinks):
    """One whole sequence, in fp64."""
    query, key, value = (
        each.double().repeat_interleave(query.shape[1] // each.shape[1], 1).transpose(0, 1)
        for each in (query, key, value)
    )
    scores = query @ key.mT * layer.scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    distance = torch.arange(key.shape[1])[:, None] - torch.arange(key.shape[1])
    scores = scores.masked_fill((distance < 0) | (distance >= (layer.window or np.inf)), -np.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else torch.logaddexp(total, sinks.double()[:, None, None])
    return ((scores - total).exp() @ value).transpose(0, 1)


@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dims", "window", "softcap", "has_sinks", "programs"),
    [
        (torch.float32, 2, 2, (8, 8), None, None, False, 512),
        (torch.float32, 3, 1, (24, 16), 20, 1.5, True, 512),
        (torch.float32, 2, 1, (16, 16), 1, None, True, 1),
        (torch.bfloat16, 14, 2, (64, 64), None, None, False, 512),
        (torch.bfloat16, 20, 1, (32, 32), 70, 3.0, True, 1),  # more heads to a KV head than a block has rows
        (torch.bfloat16, 6, 6, (192, 128), None, None, False, 24),  # wider than a run of the cache's writer
    ],
    ids=str,
)
def test_prompts_and_decoding_attend_as_torch_does(
    monkeypatch, dtype, heads, kv_heads, dims, window, softcap, has_sinks, programs
):
    monkeypatch.setattr(kernel_attention, "_ENOUGH_PROGRAMS", programs)
    torch.manual_seed(0)
    layer, sinks = (
        AttentionLayer(1, window, 0.3, softcap),
        torch.randn(heads).to(dtype) if has_sinks else None,
    )
    store, slots = AddressedStore(160, 2, CPU), np.random.default_rng(0).permutation(160)
    paths = [slots[:140], np.append(slots[:30], slots[140:150]), slots[150:152]]
    # By slot, and cut from one wider tensor as a joined product gives them.
    shapes = (heads, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1])
    joined = torch.randn(160, sum(count * dim for count, dim in shapes)).to(dtype)

    def inputs(chosen):
        parts = joined[chosen].split([count * dim for count, dim in shapes], dim=1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]

    store.addresses(1, *inputs([0])[1:])
    for tensor in store.tensors.values():
        tensor.fill_(torch.nan)  # a slot that was never written must never be read
    expected = [expected_attention(layer, *inputs(path), sinks) for path in paths]
    passes = [
        [(0, 0, 50), (1, 30, 39)],  # the second shares a prefix that this very pass computes
        [(2, 0, 1), (0, 50, 139)],
        [(0, 139, 140), (1, 39, 40), (2, 1, 2)],
    ]
    for parts in passes:
        spans = [Span(paths[path][:stop], [0] * (stop - start)) for path, start, stop in parts]
        attend = KernelAttention.of_spans(spans, store, CPU)
        attend = replace(attend, tile_tokens=1) if parts is passes[-1] else attend
        actual = attend(layer, *inputs(np.concatenate([span.slots for span in spans])), sinks)
        wanted = torch.cat([expected[path][start:stop] for path, start, stop in parts])
        assert actual.dtype == dtype
        assert max(map(relative_error, actual, wanted)) < (1e-5 if dtype == torch.float32 else 0.01)
    for name, written in zip(("keys 1", "values 1"), inputs(slots[:152])[1:], strict=True):
        assert torch.equal(store.tensors[name][slots[:152]], written)
        assert store.tensors[name][slots[152:]].isnan().all()


def launches_for(monkeypatch, dtype, heads, kv_heads, dims, softcap, has_sinks):
    """The engine's own launches for a prompt, and for decoding 8 and 512 samples."""
    launches = []
    monkeypatch.setattr(
        JITFunction,
        "run",
        lambda kernel, *args, grid, warmup, **kwargs: launches.append((kernel, args, kwargs)),
    )
    for count, tile_tokens in ((100, kernel_attention.TILE_TOKENS), (8, 1), (512, 1)):
        attend = KernelAttention.of_spans(
            [Span(np.arange(count), [0] * count)], AddressedStore(1, 1, CPU), CPU
        )
        shapes = (heads, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1])
        parts = [torch.empty(count, *shape, dtype=dtype) for shape in shapes]
        sinks = torch.empty(heads, dtype=dtype) if has_sinks else None
        replace(attend, tile_tokens=tile_tokens)(AttentionLayer(0, None, 0.1, softcap), *parts, sinks)
    return launches


def compile_launch(kernel, args, kwargs, capability):
    """With the types and alignments that Triton itself finds in these arguments."""
    backend = make_backend(target := GPUTarget("cuda", capability, 32))
    bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*args, **kwargs)
    options, signature, constants, hints = kernel._pack_args(backend, kwargs, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, hints), target, vars(options))


def stack_bytes(compiled, folder):
    """Registers that do not fit are spilled there."""
    (folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", folder / "kernel.cubin"]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


REAL_LAYERS = {
    "qwen2.5-0.5b": (torch.bfloat16, 14, 2, (64, 64), None, False),
    "qwen2.5-7b": (torch.bfloat16, 28, 4, (128, 128), None, False),
    "gemma-2": (torch.bfloat16, 16, 8, (256, 256), 50.0, False),
    "gpt-oss": (torch.bfloat16, 64, 8, (64, 64), None, True),
    "deepseek-v3": (torch.bfloat16, 16, 16, (192, 128), None, False),
    "qwen2.5-7b in fp32": (torch.float32, 28, 4, (128, 128), None, False),
}


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("model", REAL_LAYERS)
def test_every_kernel_compiles_without_spills(monkeypatch, tmp_path, model, capability):
    launches = launches_for(monkeypatch, *REAL_LAYERS[model])
    public = {
        each for name, each in vars(kernels).items() if isinstance(each, JITFunction) and name[0] != "_"
    }
    assert {kernel for kernel, *_ in launches} == public
    for kernel, args, kwargs in launches:
        compiled = compile_launch(kernel, args, kwargs, capability)
        assert stack_bytes(compiled, tmp_path) == 0, kwargs
        assert compiled.metadata.shared <= SHARED_BYTES, kwargs
        if kernel is kernels.attend_to_cache:  # the cache is read 16 bytes at a time, ahead of its use
            assert re.search(r"cp\.async\.cg\.shared\.global.*0x10", compiled.asm["ptx"]), kwargs
            assert ("mma" in compiled.asm["ptx"]) == (REAL_LAYERS[model][0] == torch.bfloat16)
