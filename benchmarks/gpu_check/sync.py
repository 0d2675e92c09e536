"""A direct weight sync to a second process, by each route that this machine has the devices for."""

import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
from torch import Tensor

from rlhf.models.transfer.links import Link
from rlhf.models.transfer.packing import Manifest
from rlhf.models.transfer.receiver import Receiver
from rlhf.models.transfer.sender import Sender

_BUCKETS = 4


@cache
def _receiver(device: torch.device) -> Receiver:
    return Receiver(device, reuses_memory=False)


def _connect(device: torch.device, link: Link) -> str:
    return _receiver(device).connect(link)


def _receive(device: torch.device, manifest: Manifest, is_last: bool) -> list[float]:
    return [_sample(each["weight"]) for each in _receiver(device).receive(manifest, is_last)]


def _sample(weight: Tensor) -> float:
    return float(weight[::1021].double().sum())


def check_sync(bucket_bytes: int, scratch: str) -> None:
    """Exits if any route delivers other values than were sent."""
    gpus = torch.cuda.device_count()
    here = torch.device("cuda", 0) if gpus else torch.device("cpu")
    routes = {"CUDA IPC": here} if gpus else {"A gloo broadcast": here}
    if gpus > 1:
        routes["An NCCL broadcast"] = torch.device("cuda", 1)
    else:
        print("NCCL is left out, since it needs two GPUs.")
    buckets = [torch.randn(bucket_bytes // 2, device=here).bfloat16() for _ in range(_BUCKETS)]
    for route, there in routes.items():
        with ProcessPoolExecutor(1, torch.multiprocessing.get_context("spawn")) as other:
            sender, arrived = Sender(here), []
            link = (
                Link(probes=sender.offer_memory()) if route == "CUDA IPC" else sender.invite(1, 60, scratch)
            )
            names = [other.submit(_connect, there, link).result()]
            start = time.perf_counter()
            for weight in buckets:
                manifest = sender.send({"weight": weight}, names)
                arrived += other.submit(_receive, there, manifest, weight is buckets[-1]).result()
            rate = _BUCKETS * bucket_bytes / 2**30 / (time.perf_counter() - start)
            sender.free_shared()
        if arrived != list(map(_sample, buckets)):
            raise SystemExit(f"{route} changed the weights. Set cluster.weight_sync=object_store.")
        print(f"{route}: the weights arrive unchanged, at {rate:.2f} GiB a second.")
