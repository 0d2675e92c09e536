"""Both ends of a direct weight sync, in one process."""

import dataclasses

import pytest
import torch

from rlhf.errors import Unsound
from rlhf.models.transfer.channel import Channel
from rlhf.models.transfer.links import Link, LinkFailed
from rlhf.models.transfer.receiver import Receiver
from rlhf.models.transfer.sender import Sender

CPU = torch.device("cpu")


def bucket(seed, rows=5):
    torch.manual_seed(seed)
    odd = torch.randn(rows, 3).bfloat16()
    return {
        "odd": odd,
        "turned": torch.randn(4, 6).T,
        "scalar": torch.tensor(seed),
        "empty": torch.ones(0, 2),
    }


@pytest.fixture(params=["at a port", "in a folder"])
def linked(request, tmp_path):
    sender, receiver = Sender(CPU), Receiver(CPU, reuses_memory=True)
    return (
        sender,
        receiver,
        [receiver.connect(sender.invite(1, 30, str(tmp_path) if "folder" in request.param else ""))],
    )


def test_buckets_of_any_dtype_and_size_arrive_in_order_while_the_next_is_sent(linked):
    sender, receiver, names = linked
    buckets = [bucket(seed, rows) for seed, rows in enumerate((5, 900, 1, 7, 2000, 3))]
    manifest, arrived = sender.send(buckets[0], names), []
    for following in [*buckets[1:], None]:
        arriving, manifest = manifest, following and sender.send(following, names)
        for tensors in receiver.receive(arriving, is_last=following is None):
            arrived.append({name: each.clone() for name, each in tensors.items()})
    torch.testing.assert_close(arrived, buckets, rtol=0, atol=0)


def test_other_bytes_than_the_manifest_describes_are_refused(linked):
    sender, receiver, names = linked
    manifest = sender.send(bucket(0), names)
    with pytest.raises(Unsound, match="damaged"):
        list(receiver.receive(dataclasses.replace(manifest, checksum=manifest.checksum ^ 1), True))


def test_a_bucket_that_nobody_asks_for_is_never_broadcast_and_is_given_up(linked, monkeypatch):
    """On a GPU that broadcast would block the learner's device."""
    sender, _, names = linked
    sender._routes[names[0]].idle.result()
    monkeypatch.setattr(Channel, "_start", lambda *_: pytest.fail("It was broadcast."))
    sender.send(bucket(0), names)
    waiting = sender._routes[names[0]].idle
    sender.drop(names)
    assert isinstance(waiting.exception(10), TimeoutError) and not sender.serves(names)


def test_a_generator_on_a_device_with_no_learner_fails_the_probe():
    with pytest.raises(LinkFailed, match="none of the policy's learners"):
        Receiver(CPU, False).connect(Link(probes={"another GPU": ""}))
