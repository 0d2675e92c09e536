"""Whether an autoscaler may yet make room for a placement group. Ray has no public call that says so."""

import json
import re

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv
from ray.util.placement_group import PlacementGroup

_ANSWER_SECONDS = 10
_UNMANAGED_TYPE = re.compile("(node_[0-9a-f]+)?")  # what Ray calls a node that was started by hand


def may_add_nodes(group: PlacementGroup) -> bool:
    """The first autoscaler does not publish its limits, so it is always given the benefit of the doubt."""
    if not is_autoscaler_v2(fetch_from_server=True):
        status = json.loads(internal_kv._internal_kv_get("__autoscaling_status") or "{}")
        return _any_managed(list(status.get("autoscaler_report", {}).get("active_nodes", ())))
    answer = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=_ANSWER_SECONDS)
    reply = autoscaler_pb2.GetClusterStatusReply.FromString(answer)  # type: ignore[attr-defined]
    types = [node.ray_node_type_name for node in reply.cluster_resource_state.node_states]
    refused = reply.autoscaling_state.infeasible_gang_resource_requests
    # It also refuses what it could meet once other jobs have ended.
    is_final = any(group.id.hex() in each.details for each in refused) and _is_idle()
    return _any_managed(types) and not is_final


def _any_managed(node_types: list[str]) -> bool:
    return not all(map(_UNMANAGED_TYPE.fullmatch, node_types))


def _is_idle() -> bool:
    total, free = ray.cluster_resources(), ray.available_resources()
    return all(free.get(kind) == total.get(kind) for kind in ("CPU", "GPU"))
