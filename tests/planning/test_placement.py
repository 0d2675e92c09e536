"""Who gets which devices, which examples, which requests, and when."""

import asyncio

import numpy as np
import pytest

from rlhf.cluster.bundles import assign_bundles, can_fit, cut
from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.group import ResourceSpec
from rlhf.cluster.local import LocalGroup
from rlhf.cluster.router import Router
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.errors import InputError, RunError
from rlhf.generation.generator import Generator
from rlhf.generation.interface import Request, Sampling
from rlhf.learning.learner import Learner
from rlhf.learning.microbatches import partition_batch
from rlhf.recipe.cluster import PoolSettings
from tests.helpers import buckets_of, episode_of, load, make_engine, make_learner, reply_of, tokens, train

HEAD, NODE = {"CPU": 4}, {"CPU": 64, "GPU": 8}


@pytest.mark.parametrize(
    ("pool", "expected"),
    [
        ({"gpus": 4}, [{"GPU": 4}]),
        ({"gpus": 12}, [{"GPU": 6}] * 2),
        ({"gpus": 8, "cpus": 16, "nodes": 4}, [{"GPU": 2, "CPU": 4}] * 4),
        ({"gpus": 4, "resources": {"small": 1}}, [{"GPU": 2, "small": 1}] * 2),
    ],
)
def test_a_pool_is_cut_into_as_few_equal_parts_as_fit(pool, expected):
    bundles = cut({"main": PoolSettings(**pool)}, [HEAD, NODE, {"GPU": 2, "small": 1}])
    assert [bundle.resources for bundle in bundles] == expected


def test_pools_fit_together_or_not_at_all():
    bundles = cut({"a": PoolSettings(gpus=4), "b": PoolSettings(gpus=8), "c": PoolSettings(gpus=4)}, [NODE])
    assert can_fit(bundles, [HEAD, NODE, NODE], apart=False)
    assert not can_fit(bundles, [HEAD, NODE, NODE], apart=True)
    assert not can_fit(bundles, [NODE, {"GPU": 6}, {"GPU": 2}], apart=False)


def test_a_replica_never_straddles_two_nodes():
    bundles = cut({"other": PoolSettings(gpus=2), "main": PoolSettings(gpus=12)}, [NODE])
    assert assign_bundles("generator", ResourceSpec("main", 2, devices=4), bundles) == [
        (1, range(4)),
        (2, range(4)),
    ]
    with pytest.raises(InputError, match="needs 3 x 4 GPUs, each set on one node"):
        assign_bundles("generator", ResourceSpec("main", 3, devices=4), bundles)


def groups_of(*shapes):
    """Each shape is a prompt's length, and the lengths of its replies."""
    random = np.random.default_rng(0)
    prompts = [tokens(random, length) for length, _ in shapes]
    return [
        (episode_of(prompts[group], reply_of(tokens(random, length)), group, sample),)
        for group, (_, replies) in enumerate(shapes)
        for sample, length in enumerate(replies)
    ]


def test_trees_are_dealt_by_cost_and_stay_whole():
    shares = partition_batch(groups_of((100, [100] * 4), (300, [10] * 10), (100, [200]), (100, [50, 50])), 2)
    assert [sorted({episode.group for (episode,) in share}) for share in shares] == [[0, 3], [1, 2]]


def test_a_group_is_split_rather_than_leave_ranks_idle():
    examples = groups_of((10, [100] * 8))
    shares = partition_batch(examples, 4)
    assert [len(share) for share in shares] == [2] * 4 and {e for share in shares for e in share} == {
        *examples
    }
    assert [len(share) for share in partition_batch(examples[:1], 3)] == [1, 0, 0]


def test_a_group_and_its_later_turns_go_to_one_replica(model_folder):
    learner, replicas = make_learner(model_folder()), [Generator(make_engine(model_folder())) for _ in "ab"]

    async def replicas_that_answer():
        for version, replica in enumerate(replicas):  # the version tells which replica sampled a reply
            for bucket in buckets_of(learner, version):
                await replica.load_weights(bucket)
        router, request = (
            Router([WorkerSupervisor(LocalGroup(each)) for each in replicas], ColocationScheduler()),
            Request(np.ones(3, np.int32), Sampling(2), 0),
        )
        replies = await asyncio.gather(
            *(router.replica_for(group).generate(request) for group in (7, 7, 7, 8, 9, 7))
        )
        return [int(reply.versions[0]) for reply in [*replies, await router.replica_for(8).generate(request)]]

    assert asyncio.run(replicas_that_answer()) == [0, 0, 0, 1, 1, 0, 1]


def test_colocated_roles_are_never_awake_together_nor_called_asleep(recipe, monkeypatch):
    asleep, switches = set(), []

    def watch(role, name):
        original, other = getattr(role, name), Generator if role is Learner else Learner

        def watched(*args, **kwargs):
            if name == "sleep":
                asleep.add(role)
            elif name == "wake" and switches[-1:] != [role]:  # there are two learners, and calls may repeat
                asleep.discard(role)
                switches.append(role)
            assert name == "sleep" or asleep == {other}, (role, name)
            return original(*args, **kwargs)

        monkeypatch.setattr(role, name, watched)

    for name in ("sleep", "wake", "submit", "load_weights"):
        watch(Generator, name)
    for name in ("sleep", "wake", "forward_only", "update", "save_state", "save_model"):
        watch(Learner, name)
    train(recipe, "train.steps=2", "train.checkpoint_every=0", "algorithm=ppo", "critic.placement=separate")
    # The second step's weights are followed by an evaluation, and that by the checkpoint.
    assert switches == [Generator, Learner] * 3


def test_full_weights_travel_in_bounded_buckets_none_of_which_may_go_missing(model_folder):
    learner, engine = make_learner(model_folder(), lora=False), make_engine(model_folder(), lora=False)
    buckets = buckets_of(learner, 1, max_bytes=16_000)
    sizes = [sum(each.nbytes for each in bucket.tensors().values()) for bucket in buckets]
    assert max(sizes) <= 16_000 and sum(sizes) == 4 * learner.summary().trained_parameters
    with pytest.raises(RunError, match="version 1 was lost"):
        asyncio.run(load(engine, [buckets[0], *buckets[2:]]))
