"""Checkpoints that each rank writes and reads for itself."""

import asyncio
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from rlhf.cluster.group import ResourceSpec
from rlhf.errors import InputError
from rlhf.learning.learner import Learner
from rlhf.learning.saving import StateSaver
from tests import tiny
from tests.distributed.test_zero import run, runtime, state, twins, update  # noqa: F401
from tests.helpers import branching_episodes, policy_batch, rlhf_command, run_command, train


@pytest.fixture(scope="module")
def groups(runtime):  # noqa: F811
    return {
        n: run(runtime.start(f"{n} ranks", ResourceSpec(workers=n, collective=True), object))
        for n in (2, 3, 4)
    }


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=250)


def bytes_so_far(kind):
    """By this process, as the kernel has counted them."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())[kind])


async def save(learner, folder, has_room):
    before = bytes_so_far("wchar")
    with patch.object(StateSaver, "_has_room", lambda _: has_room):
        assert learner.save_state(folder) == has_room
    await learner.finish_saving()
    return bytes_so_far("wchar") - before


def load(learner, folder):
    before = bytes_so_far("rchar")
    learner.load_state(folder)
    return bytes_so_far("rchar") - before


def on_each(role, *call):

    async def all_at_once():
        return await asyncio.gather(*(one.call(*call) for one in role.workers.members))

    return run(all_at_once())


@pytest.mark.parametrize(("stage", "has_room"), [(1, True), (2, False), (3, True)])
def test_four_ranks_each_handle_their_share_and_any_number_goes_on(groups, model, tmp_path, stage, has_room):
    batch = policy_batch(branching_episodes(), correction="none")
    one, four = (each["policy"] for each in twins(groups[4], model, {"zero_stage": stage}, lora=False))
    update(four, batch)
    written, saved = on_each(four, save, tmp_path, has_room), state(four)
    total, read = sum(each.stat().st_size for each in tmp_path.iterdir()), on_each(four, load, tmp_path)
    print(
        f"A rank wrote up to {max(written) / total:.3f} of the checkpoint, and read {max(read) / total:.3f}."
    )
    assert max(written) <= 0.3 * total and max(read) <= 0.3 * total <= sum(read)
    expected = update(four, batch)[0]
    # Other stages too, since a file says nothing of how it was cut.
    others = [
        twins(groups[n], model, {"zero_stage": (stage + n) % 3 + 1}, lora=False)[1]["policy"] for n in (2, 3)
    ]
    for role in (one, *others):
        run(role.workers.call(Learner.load_state, tmp_path))
        assert all(torch.equal(each, saved[key]) for key, each in state(role).items())
        for name, gradient in update(role, batch)[0].items():
            torch.testing.assert_close(gradient, expected[name], atol=1e-4, rtol=1e-3)


def test_a_background_save_holds_the_state_as_it_was_and_damage_shows(groups, model, tmp_path):
    one, two = (each["policy"] for each in twins(groups[2], model, {"zero_stage": 2}, lora=False))
    before = state(two)
    assert run(two.save_state(tmp_path))
    update(two, policy_batch(branching_episodes(), correction="none"))
    run(two.workers.call(Learner.finish_saving))
    run(one.workers.call(Learner.load_state, tmp_path))
    assert all(torch.equal(each, before[key]) for key, each in state(one).items())
    with (tmp_path / "policy.rank-1.safetensors").open("r+b") as file:
        file.seek(100_000), file.write(b"damage")
    with pytest.raises(InputError, match=r"policy.rank-1.safetensors does not match its checksum"):
        run(one.workers.call(Learner.load_state, tmp_path))


def test_a_whole_run_with_split_sequences_is_exported_and_resumed_on_one_device(recipe, tmp_path):
    learner = "cluster.learner={workers: 2, sequence_parallel: 2, zero_stage: 3}"
    result = run_command(
        rlhf_command("train", recipe, learner, "algorithm=ppo", "train.steps=2", "eval=null")
    )
    assert result.returncode == 0, result.stdout + result.stderr
    checkpoint = tmp_path / "run/checkpoints/step-000002"
    assert run_command(rlhf_command("export", checkpoint, tmp_path / "exported")).returncode == 0
    exported, final = (
        load_file(each / "adapter_model.safetensors")
        for each in (tmp_path / "exported", tmp_path / "run/final")
    )
    assert all(torch.equal(each, final[key]) for key, each in exported.items())
    lines = train(recipe, "algorithm=ppo", "train.steps=3", "eval=null")
    assert [line["policy/logprob_gap"] < 1e-4 for line in lines] == [True] * 3
