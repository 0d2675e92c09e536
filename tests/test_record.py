"""The record is open: a new array or medium needs no list of fields edited, and media keep prefixes apart."""

import dataclasses
import json
import pickle
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from rlhf import AlgorithmSettings, Replay
from rlhf.algorithms.buffer import ReplayBuffer
from rlhf.checkpoint.replay_files import read_replay
from rlhf.codec import Encoded, decode, encode
from rlhf.episode import Episode, Media, MediaSpan, TokenSequence
from rlhf.errors import InputError
from rlhf.generation.interface import Request, Sampling
from rlhf.generation.native.scheduler import Scheduler
from rlhf.generation.sample import Sample
from rlhf.learning.serialization import ToTrain
from rlhf.models.attention.tree import build_tree
from tests.helpers import (
    episode_of,
    logprobs_of,
    make_learner,
    policy_batch,
    read_lines,
    reply_of,
    run_command,
)

CAT, DOG = Media(b"cat" * 10_000), Media(b"dog" * 10_000)
CONTEXT = np.array([4, 5, 9, 9, 9, 6], np.int32)
# Each reply gets an array, and the loss reports for how many episodes it is there and right.
DRIVER = """
import dataclasses, sys
import numpy as np
import rlhf
from rlhf.agents.recorder import Recorder
from rlhf.algorithms import losses
from rlhf.algorithms import minibatches

record = Recorder._record
def with_routes(self, context, reply):
    routes = np.stack([reply.token_ids, -reply.token_ids], 1).astype(np.int16)
    return record(self, context, dataclasses.replace(reply, arrays={"routes": routes}))

def loss(forward, settings):
    found = [(e.action_array("routes")[:, 1] == -e.action_ids).all() for e in forward.episodes]
    plain = losses.policy_loss(forward, settings)
    return dataclasses.replace(plain, statistics={"routes": forward.constant(np.array(found, float))})

Recorder._record, minibatches.policy_loss = with_routes, loss
for steps, local in ((2, True), (3, False)):
    rlhf.train(sys.argv[1], [f"train.steps={steps}", "algorithm.replay=groups", "eval=null"], local=local)
"""


def showing(media, reply=(7, 8)):
    episode = Episode("task", 0, 0)
    episode.add_turn(CONTEXT, reply_of(list(reply)), [MediaSpan(2, 5, media)] if media else [])
    return episode


def test_a_new_array_reaches_the_loss_locally_and_on_ray_after_a_resume_with_replay(recipe):
    result = run_command([sys.executable, "-c", DRIVER, recipe])
    assert result.returncode == 0, result.stdout + result.stderr
    lines = read_lines(recipe.with_name("run") / "metrics.jsonl")
    assert [line["policy/routes"] for line in lines] == [1, 1, 1] and lines[-1]["replay/episodes"] > 0


def test_the_tree_shares_nothing_from_the_first_different_medium_on():
    tree = build_tree([showing(each).inputs[0] for each in (CAT, None, DOG, CAT)])
    cat, text, dog, again = (path.tolist() for path in tree.paths)
    assert cat == again and cat[:2] == dog[:2] == text[:2] and len({*cat, *dog, *text}) == 2 + 3 * 6
    assert all(tree.token_ids[path].tolist() == [*CONTEXT, 7, 8] for path in tree.paths)


def test_nor_does_the_cache():
    (scheduler := Scheduler(4)).resize_cache(100)
    for media in (CAT, DOG, CAT):
        scheduler.add(Sample(Request(CONTEXT, Sampling(2), 0, media=[MediaSpan(2, 5, media)])))
    spans, ready = scheduler.schedule()
    cat, dog, again = ready.values()
    assert [span.token_ids for span in spans] == [[*CONTEXT], [*CONTEXT[2:]]] and cat == again != dog


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_a_text_model_refuses_media(model_folder, architecture):
    with pytest.raises(InputError, match="cannot be given images"):
        logprobs_of(make_learner(model_folder(architecture)), [showing(CAT)])


def test_a_turn_extends_a_sequence_only_if_its_media_are_the_same():
    longer = np.append(CONTEXT, [7, 8, 9, 9]).astype(np.int32)
    reply = dataclasses.replace(reply_of([3]), arrays={"routes": np.array([[1, 2]])})
    same, other = showing(CAT), showing(DOG)
    for episode in (same, other):
        episode.add_turn(longer, reply, media := [MediaSpan(2, 5, CAT), MediaSpan(8, 10, DOG)])
    assert (len(same.sequences), len(other.sequences)) == (1, 2) and same.sequences[0].media == media
    assert same.action_array("routes").tolist() == [[0, 0], [0, 0], [1, 2]]


def test_a_medium_travels_once_however_many_episodes_show_it():
    episodes = [showing(Media(CAT.data[:-1] + b"t")) for _ in range(20)]
    sent = pickle.dumps(ToTrain(policy_batch(episodes).objectives))
    arrived = [each.sequences[0].media[0] for each in pickle.loads(sent).episodes]
    assert len(sent) < 2 * len(CAT.data) and arrived == [MediaSpan(2, 5, CAT)] * 20


def test_a_field_that_is_added_to_a_record_is_encoded_unasked():
    @dataclasses.dataclass
    class Wider:
        sequences: list[TokenSequence]
        by_turn: dict[int, float]
        scores: np.ndarray | None = None

    records = [
        Wider(showing(CAT).sequences, {1: 0.5}, np.ones((3, 2))),
        Wider(episode_of([1], reply_of([2])).sequences, {}),
    ]
    encoded = encode(Wider, records)
    stored = Encoded(2, json.loads(json.dumps(encoded.columns)), encoded.arrays)
    np.testing.assert_equal(
        *([dataclasses.asdict(e) for e in side] for side in (decode(Wider, stored), records))
    )


def test_the_first_releases_replay_keeps_its_old_logprobs(tmp_path):
    row = {"task": "t", "group": 0, "sample": 0, "reward": 1.0, "turn_ends": [2], "turn_rewards": [[0, 0.5]]}
    rows = [row | {"lengths": [3], "has_old_logprobs": each} for each in (False, True)]
    entries = [{"step": 1, "priority": 1.0, "episodes": rows}]
    (tmp_path / "replay.json").write_text(json.dumps({"entries": entries, "group_means": []}))
    arrays = {
        "token_ids": np.arange(6),
        "action_mask": np.arange(6) % 3 > 0,
        "old_logprobs": np.array([-1.0, -2]),
    }
    save_file(arrays, tmp_path / "replay.safetensors")
    read_replay(replay := Replay(ReplayBuffer(AlgorithmSettings(name="grpo"))), tmp_path)
    first, second = replay.buffer.entries[0].episodes
    assert (first.old_logprobs, first.turn_rewards) == (None, {0: 0.5})
    assert (second.old_logprobs.tolist(), second.action_ids.tolist()) == ([-1, -2], [4, 5])
