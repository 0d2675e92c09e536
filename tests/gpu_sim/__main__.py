"""Runs a command of `rlhf` on the simulated device: python -m tests.gpu_sim train RECIPE key=value"""

import argparse
import sys

from rlhf import cli
from tests.gpu_sim.card import DEFAULT_BYTES
from tests.gpu_sim.device import simulated_gpu

parser = argparse.ArgumentParser(prog="python -m tests.gpu_sim", description=__doc__)
parser.add_argument("--gib", type=float, default=DEFAULT_BYTES / 2**30, help="the memory of the card")
parser.add_argument("command", nargs=argparse.REMAINDER, help="what would follow `rlhf`")
options = parser.parse_args()
has_roles = options.command[:1] in (["train"], ["check"], ["eval"], ["sample"])
with simulated_gpu(int(options.gib * 2**30)) as gpu:
    status = cli.main(options.command + ["--local"] * has_roles)  # Ray's workers would have no card
print(f"On the simulated device: {gpu.summary()}", file=sys.stderr)
sys.exit(status)
