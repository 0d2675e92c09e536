"""The simulated device catches faults that are planted on purpose, and lets correct code pass."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import torch
import transformers
import triton
import triton.language as tl
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from rlhf.device import free_gpu_bytes, to_device

CUDA = torch.device("cuda", 0)


def numbers(count=4):
    return torch.arange(count, device=CUDA).float()


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.cat([x, torch.from_numpy(np.ones(2, np.float32))]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.gather(0, torch.tensor([1])),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: x * torch.ones_like(x, device="cpu"),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: setattr(x, "grad", torch.ones(4)),
        lambda x: x.numpy(),
        lambda x: np.asarray(x),
    ],
)
def test_mixed_devices_are_refused(gpu, fault):
    with pytest.raises((RuntimeError, TypeError), match="device"):
        fault(numbers())


WAITS = [
    lambda x: x[0].item(),
    lambda x: bool(x.sum()),
    lambda x: x.tolist(),
    lambda x: x.cpu(),
    lambda x: x.nonzero(),
    lambda x: x[x > 1],
    lambda x: x[[0, 2]],
    lambda x: x[: x[1].long()],
    lambda x: x.__setitem__(0, 1.0),
    lambda x: x.__setitem__(x.long(), 1.0),
    lambda x: x.repeat_interleave(x.long()),
    lambda x: x.unique(),
    lambda x: x.new_tensor([1.0]),
    lambda x: torch.tensor([1.0], device=CUDA),
    lambda x: torch.ones(4).to(CUDA, non_blocking=True),
    lambda x: x.copy_(torch.ones(4).pin_memory()),
    lambda x: torch.ones(4).copy_(x, non_blocking=True),
    lambda x: torch.cuda.synchronize(),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_counted_at_its_line(gpu, wait, mode):
    with mode():
        wait(numbers())
    ((site, count),) = gpu.waits.items()
    assert site.endswith(f" tests/gpu_sim/test_device.py:{wait.__code__.co_firstlineno}")
    assert count == 1


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_is_refused_in_a_capture_in_a_compiled_function_and_on_request(gpu, wait):
    with pytest.raises(RuntimeError, match="while a graph is captured"):
        captured(lambda: wait(numbers()))
    with pytest.raises(RuntimeError, match="would break the graph"):
        torch.compile(wait)(numbers())
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        wait(numbers())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_work_that_only_joins_the_queue_is_no_wait(gpu, mode):
    with mode():
        x = to_device([1.0, 2, 3, 4], CUDA, torch.float32)
        x.copy_(torch.ones(4, pin_memory=True), non_blocking=True)
        x[2:] = -torch.inf
        x[x < 0] = 2
        y = torch.where(x > 1, x * torch.tensor(3.0), 1).repeat_interleave(x.long(), output_size=6)
        assert torch.nn.functional.one_hot(y.long(), 7).is_cuda
    assert not gpu.waits
    assert gpu.pinned_allocations == 2
    assert y.tolist() == [1, 1, 6, 6, 6, 6]
    assert gpu.bytes_to_host == 24


def test_a_queued_read_arrives_only_with_a_wait(gpu):
    early, event = numbers().to("cpu", non_blocking=True), torch.cuda.Event()
    event.record()
    late = torch.zeros(4, pin_memory=True).copy_(numbers(), non_blocking=True)
    assert early.isnan().all()
    event.synchronize()
    assert early.tolist() == [0, 1, 2, 3]
    assert late.isnan().all()
    assert torch.empty(4, device=CUDA).copy_(late, non_blocking=True).tolist() == [0, 1, 2, 3]


def test_pinned_memory_may_not_change_under_a_queued_upload(gpu):
    staging = torch.ones(4).pin_memory()
    staging.to(CUDA, non_blocking=True)
    staging.numpy()[0] = 2
    with pytest.raises(RuntimeError, match="still queued"):
        torch.cuda.synchronize()


def test_gradients_copies_and_threads_keep_the_device(gpu):
    host, weight = torch.ones(4, requires_grad=True), torch.nn.Parameter(numbers())
    (host.to(CUDA) * weight)[1:3].sum().backward()
    assert (host.grad.device.type, weight.grad.device) == ("cpu", CUDA)
    assert host.grad.tolist() == [0, 1, 2, 0]
    assert copy.deepcopy(weight).is_cuda
    assert copy.deepcopy(numbers()).is_cuda
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(numbers).result().is_cuda


def test_memory_is_counted_and_runs_out(gpu):
    gpu.total_bytes = torch.cuda.memory_allocated() + 1000
    block = torch.empty(200, device=CUDA)
    assert block.cpu().isnan().all()
    assert free_gpu_bytes(CUDA) == 200
    with pytest.raises(torch.OutOfMemoryError):
        block.clone()
    del block
    assert free_gpu_bytes(CUDA) == 1000
    assert torch.cuda.max_memory_allocated() >= 800


def test_a_bf16_product_can_give_fp32_but_then_has_no_gradient(gpu):
    left, right = torch.randn(2, 8, 8).bfloat16()
    exact = left.float() @ right.float()
    with pytest.raises(NotImplementedError):
        torch.mm(left, right, out_dtype=torch.float32)
    left, right = left.cuda().requires_grad_(), right.cuda()
    assert torch.equal((left @ right).cpu(), exact.bfloat16())
    wide = torch.mm(left, right, out_dtype=torch.float32)
    assert torch.equal(wide.cpu(), exact)
    with pytest.raises(RuntimeError, match="not implemented"):
        wide.sum().backward()
    with pytest.raises(RuntimeError, match="same dtype"):
        left @ wide


def test_a_graph_runs_only_at_replay_and_ignores_python(gpu):
    x, total, factor = numbers(), torch.zeros(4, device=CUDA), [2]
    graph, result = captured(lambda: total.add_(x * factor[0]) + torch.ones(4, device=CUDA))
    assert total.tolist() == [0, 0, 0, 0]
    assert result.isnan().all()
    factor[0] = 100
    x += 1
    gpu.reset()
    graph.replay()
    graph.replay()
    assert (gpu.kernels, gpu.replays) == (8, 2)
    assert result.tolist() == [5, 9, 13, 17]


def test_a_graph_fails_once_its_input_is_freed(gpu):
    weights = [numbers()]
    graph, _ = captured(lambda: weights[0] + 1)
    graph.replay()
    weights[0] = numbers()
    with pytest.raises(RuntimeError, match="freed"):
        graph.replay()


def test_a_compiled_function_is_one_kernel_in_each_direction(gpu):
    x, direction = numbers().requires_grad_(), numbers()
    function = torch.compile(lambda x: (x * x + 1).log())
    with pytest.raises(RuntimeError, match="compiled and tuned"):
        captured(lambda: function(x))
    gpu.reset()
    (gradient,) = torch.autograd.grad(function(x), x, direction)
    assert gpu.kernels == 2
    assert gradient.tolist() == pytest.approx([0, 1, 1.6, 1.8])


def test_flex_attention_visits_only_the_listed_tiles(gpu):
    query, (key, value) = torch.randn(1, 4, 256, 8), torch.randn(2, 1, 2, 256, 8)
    # The second row takes its own tile whole, and leaves out the first, which `mask_mod` would allow.
    lists = [[[1, 0]]], [[[[0, 1], [0, 1]]]], [[[0, 1]]], [[[[0, 1], [1, 0]]]]
    mask = BlockMask.from_kv_blocks(
        *(torch.tensor(each, dtype=torch.int32, device=CUDA) for each in lists),
        mask_mod=lambda batch, head, query, key: key <= query,
    )
    leaves = [each.requires_grad_() for each in (query, key, value)]
    output, extras = torch.compile(flex_attention)(
        *(each.cuda() for each in leaves),
        score_mod=lambda score, *_: score.tanh(),
        block_mask=mask,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    seen = torch.block_diag(torch.ones(128, 128).tril(), torch.ones(128, 128))
    scores = (query @ key[:, [0, 0, 1, 1]].mT / 8**0.5).tanh() + seen.log()
    actual = output.cpu(), extras.lse.cpu()
    expected = scores.softmax(-1) @ value[:, [0, 0, 1, 1]], scores.logsumexp(-1)
    torch.testing.assert_close(actual, expected)
    directions = [torch.randn_like(each) for each in expected]
    torch.testing.assert_close(
        *(torch.autograd.grad(each, leaves, directions) for each in (actual, expected))
    )


@triton.jit
def add_at_address(addresses, values, count, scale):
    target = tl.load(addresses).to(tl.pointer_type(tl.float32))
    for index in range(count):
        tl.store(target + index, tl.load(target + index) + scale * tl.load(values + index))


def test_a_triton_kernel_is_recorded_and_its_addresses_are_checked(gpu):
    target, values = numbers(), numbers()
    addresses = torch.tensor([target.data_ptr()], device=CUDA)
    graph, _ = captured(lambda: add_at_address[(1,)](addresses, values, 4, 2.0, num_warps=1))
    assert target.tolist() == [0, 1, 2, 3]
    gpu.reset()
    graph.replay()
    assert gpu.kernel_names == {"add_at_address": 1}
    assert target.tolist() == [0, 3, 6, 9]
    with pytest.raises(ValueError, match="cpu tensor"):
        add_at_address[(1,)](addresses, values.cpu(), 4, 2.0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        add_at_address[(1,)](addresses, values, 5, 2.0)


@triton.jit
def bf16_arithmetic(left, right, products, mixed, sums):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    a, b = tl.load(left + square), tl.load(right + square)
    tl.store(products + square, tl.dot(a, b))
    tl.store(mixed + square, tl.where(a > b, a * b + 1.5, -a))
    tl.store(sums + tl.arange(0, 16), tl.sum(a.to(tl.float32), 1) + a.max(1))


def test_the_interpreter_computes_and_rounds_bf16_as_torch_does():
    a, b = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    products, mixed, sums = torch.empty(16, 16), torch.empty_like(a), torch.empty_like(a[0])
    bf16_arithmetic[(1,)](a, b, products, mixed, sums)
    torch.testing.assert_close(products, a.float() @ b.float())
    assert torch.equal(mixed, torch.where(a > b, a * b + 1.5, -a))
    assert torch.equal(sums, (a.float().sum(1) + a.amax(1)).bfloat16())


@triton.jit
def count_and_sum(values, counts, sums, CUMULATIVE: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, 4)
    tl.store(counts + row, tl.load(counts + row) + 1)  # it must happen once, however often a program restarts
    total = tl.zeros([4], tl.float32)
    for earlier in range(row % 3, row + 1):
        total += tl.load(values + earlier * 4 + columns)
    if row % 2:
        total = tl.max(total[:, None] * total[None], 0) - tl.sum(total)
    tl.store(sums + row * 4 + columns, tl.cumsum(total, 0) if CUMULATIVE else total)


@pytest.mark.parametrize("cumulative", [False, True])
def test_programs_in_lockstep_give_what_they_give_one_by_one(request, cumulative):
    def results(device):
        values = torch.arange(36.0, device=device).sin()
        counts, sums = torch.zeros(9, device=device), torch.zeros(36, device=device)
        count_and_sum[(9,)](values, counts, sums, cumulative)
        return counts.tolist(), sums.tolist()

    one_by_one = results("cpu")
    request.getfixturevalue("gpu")
    assert results(CUDA) == one_by_one
    assert one_by_one[0] == [1] * 9


def test_stock_libraries_put_their_weights_on_the_device(gpu, model_folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model_folder())
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_folder(), device_map=CUDA, use_kernels=False
    )
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).eval()
    assert {each.device for each in (*model.parameters(), *model.buffers())} == {CUDA}
    tokens = torch.arange(8)[None]
    torch.testing.assert_close(model(tokens.cuda()).logits.cpu(), plain(tokens).logits)
    with pytest.raises(RuntimeError, match="same device"):
        model(tokens)
