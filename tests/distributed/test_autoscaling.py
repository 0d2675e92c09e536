"""Ray's real autoscaler, with the provider that starts nodes as processes of the same host."""

import json
import sys
from contextlib import closing

import pytest

from tests.distributed.hosts import Host, need_hosts
from tests.helpers import run_command

HEAD_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"  # the provider knows the head by this
CONFIG = {
    "cluster_name": "test",
    "max_workers": 2,
    "provider": {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "launch_multiple": True,
    },
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {
            "resources": {"CPU": 2, "object_store_memory": 10**8},
            "node_config": {},
            "max_workers": 2,
        },
    },
    "head_node_type": "ray.head.default",
    "upscaling_speed": 1.0,
    "idle_timeout_minutes": 5,
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "initialization_commands": [],
    "setup_commands": [],
    "head_setup_commands": [],
    "worker_setup_commands": [],
    "head_start_ray_commands": [],
    "worker_start_ray_commands": [],
}
ASKING = """
import ray
from rlhf.cluster.ray.reservation import reserve
from rlhf.errors import InputError, RunError
from rlhf.recipe.cluster import PoolSettings

ray.init("auto")
for nodes, seconds in ((2, 200), (3, 20)):
    try:
        pools = {"main": PoolSettings(cpus=2 * nodes, nodes=nodes)}
        with reserve(0, seconds, print, pools, again=False) as reservation:
            print("got", len(reservation.bundles))
    except (InputError, RunError) as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("version", "ending"), [(1, "Waited 20 s for the autoscaler"), (2, "can never hold the run")]
)
def test_a_run_waits_for_new_nodes_but_not_for_ever(tmp_path, version, ending):
    need_hosts()
    with closing(Host("127.0.0.1", tmp_path, "1" * 64)) as host:
        (host.tmp / "autoscaling.json").write_text(json.dumps(CONFIG))
        host.environment |= {
            "RAY_enable_autoscaler_v2": str(version - 1),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        identity = dict.fromkeys(["RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"], HEAD_ID)
        options = "--num-cpus=0", "--include-dashboard=false", "--autoscaling-config=/tmp/autoscaling.json"
        host.start_ray("head", *options, RAY_FAKE_CLUSTER="1", **identity)
        result = run_command(host.inside(sys.executable, "-c", ASKING), env=host.environment)
    output = result.stdout + result.stderr
    assert "Waiting up to 200 s for the autoscaler to add nodes" in output and "got 2" in output, output
    assert ending in output and "needs 3 x (2 CPU)" in output, output
