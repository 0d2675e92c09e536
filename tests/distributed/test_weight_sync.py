"""Weights go from real ZeRO-3 ranks to generators in other processes, by each route."""

import asyncio
import os

import pytest
import torch

from rlhf.cluster.colocation import ColocationScheduler
from rlhf.cluster.faults import RestartBudget
from rlhf.cluster.group import ResourceSpec
from rlhf.cluster.supervisor import WorkerSupervisor
from rlhf.cluster.weight_links import WeightLinks
from rlhf.cluster.weight_sync import WeightSync
from rlhf.generation.generator import Generator
from rlhf.models.transfer import links
from rlhf.models.weights import whole_copies
from rlhf.recipe.monitoring import RecoverySettings
from tests.distributed.test_zero import ranks, run, runtime, twins  # noqa: F401
from tests.helpers import branching_episodes, make_engine, policy_batch


def watched(folder):
    """A generator that notes by which route each bucket came, can die at one, and forgets as vLLM does."""
    engine = make_engine(folder, lora=False)
    generator, load = Generator(engine), engine.load_weights
    generator.routes, generator.dies_at, generator.delay = set(), None, 0

    async def noted(bucket):
        if bucket.index == generator.dies_at:
            os._exit(1)
        await asyncio.sleep(generator.delay)
        manifest = bucket.manifest
        generator.routes.add("store" if not manifest else "memory" if manifest.handles else "broadcast")
        await load(bucket)

    async def sleep(keep_weights):
        for weight in () if keep_weights else engine._policy.body.values():
            weight.detach().zero_()

    engine.load_weights, engine.sleep = noted, sleep
    return generator


def held(generator):
    routes, generator.routes = generator.routes, set()
    return whole_copies(generator._engine._policy.body), routes


def trained(learner):
    return whole_copies(learner.roles["policy"].body)


def set_here(generator, name, value):
    setattr(generator, name, value)


def share_by_name(_):
    """On a CPU, torch otherwise shares memory only within one family of processes."""
    torch.multiprocessing.set_sharing_strategy("file_system")


def expect_other_values(_, shift):
    links.probe_values = lambda device: (torch.arange(256, device=device) + shift).to(torch.uint8)


@pytest.fixture(scope="module")
def replicas(runtime, model_folder):  # noqa: F811
    group = run(runtime.start("generator", ResourceSpec(workers=2), watched, model_folder()))
    budget = RestartBudget(RecoverySettings(), lambda: None, print)
    return [WorkerSupervisor(each, budget) for each in group.members]


@pytest.fixture
def policy(ranks, model_folder):  # noqa: F811
    return twins(ranks, model_folder(), {"zero_stage": 3}, lora=False, learning_rate=1e-2)[1]["policy"]


def sync_of(policy, replicas, warnings, shares_memory=False, bucket_bytes=20_000, **options):
    routes = WeightLinks(policy.workers, 1, shares_memory, 60, warnings.append)
    parts = policy.workers, "policy", ColocationScheduler(), replicas
    return WeightSync(*parts, bucket_bytes, "as_held", routes, **options)


async def step(policy):
    await policy.update(policy_batch(branching_episodes(), correction="none"), 1)
    return await policy.workers.call(trained)


async def assert_held(replicas, expected, route):
    for each in replicas:
        weights, routes = await each.worker.call(held)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
        assert routes == {route}


def test_each_rank_broadcasts_to_a_replica_and_one_that_dies_in_mid_sync_joins_again(policy, replicas):
    async def main():
        sync, first = sync_of(policy, replicas, warnings := []), replicas[1].worker
        for version in range(4):
            expected = await step(policy)
            if version == 2:
                await first.call(set_here, "dies_at", 1)
            await sync.send(version)
            await assert_held(replicas, expected, "broadcast")
        assert replicas[1].worker is not first and not warnings

    run(main())


def test_weights_in_shared_memory(policy, replicas):
    async def main():
        await policy.workers.call(share_by_name)
        sync = sync_of(policy, replicas[:1], warnings := [], shares_memory=True)
        for version in range(2):
            expected = await step(policy)
            await sync.send(version)
            await assert_held(replicas[:1], expected, "memory")
        assert not warnings

    run(main())


def test_in_the_background_a_generator_gets_the_weights_as_they_were_when_sent(policy, replicas):
    async def main():
        sync = sync_of(policy, replicas, [], bucket_bytes=2**30, in_background=True)
        expected = await step(policy)
        await replicas[0].worker.call(set_here, "delay", 3)
        await sync.send(1)
        assert not (await replicas[0].worker.call(held))[1]
        await step(policy)
        await sync.synced()
        await replicas[0].worker.call(set_here, "delay", 0)
        await assert_held(replicas, expected, "broadcast")

    run(main())


def test_generators_that_slept_without_their_weights_get_them_once_on_waking(policy, replicas):
    async def main():
        sync = sync_of(policy, replicas, [], is_complete=True)
        (colocation := sync.colocation).generators, expected = replicas, await step(policy)
        await sync.send(1)
        for sync_follows in (False, True):
            await colocation.to_learn()
            assert not any(each.any() for each in (await replicas[0].worker.call(held))[0].values())
            await colocation.to_generate(sync_follows)
            if sync_follows:
                assert not (await replicas[0].worker.call(held))[1]
                await sync.send(2)
            await assert_held(replicas, expected, "broadcast")

    run(main())


def test_a_link_that_fails_its_probe_leaves_all_to_the_object_store(policy, replicas):
    async def main():
        await replicas[1].worker.call(expect_other_values, 1)
        sync, expected = sync_of(policy, replicas, warnings := []), await step(policy)
        await sync.send(1)
        await replicas[1].worker.call(expect_other_values, 0)
        await assert_held(replicas, expected, "store")
        assert len(warnings) == 1 and "by broadcast failed its probe (the probe arrived" in warnings[0]

    run(main())
