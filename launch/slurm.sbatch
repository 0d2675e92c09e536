#!/usr/bin/env bash
# Starts a Ray node on each Slurm node, runs one recipe there, and exits as the run did.
# Submit it with rlhf's environment active, from a clone in a folder that the nodes share:
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=64 --mem=0 --time=4:00:00 \
#     launch/slurm.sbatch RECIPE output_dir=/shared/runs/NAME [key=value]...
# From another folder, set RLHF_HOSTS to the path of hosts.sh.
# The run saves and ends 10 minutes before the time limit, or on `scancel --batch --signal=USR1 JOB`.
# The same command then resumes it. A plain scancel ends Ray too, so nothing more is saved.
#SBATCH --job-name=rlhf
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --signal=B:USR1@600
set -euo pipefail

fail() {
  echo "error: $1" >&2
  exit 1
}

hosts=${RLHF_HOSTS:-launch/hosts.sh} # Slurm runs a copy of this script, so $0 is no guide
[[ -n ${SLURM_JOB_ID:-} && $# -gt 0 ]] || fail "run this as: sbatch launch/slurm.sbatch RECIPE [key=value]..."
[[ -x $hosts ]] || fail "there is no $hosts. Submit from the clone, or set RLHF_HOSTS."
command -v rlhf >/dev/null || fail "'rlhf' is not on PATH. Activate its environment before sbatch."

# Ray would prefer these to this job's own.
unset RAY_AUTH_TOKEN RAY_ADDRESS RAY_API_SERVER_ADDRESS
export RAY_AUTH_MODE=token no_proxy=127.0.0.1${no_proxy:+,$no_proxy}
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 # or the nodes hold the allocation 30 s after the run
RAY_AUTH_TOKEN_PATH=$(mktemp "$PWD/.ray-token.XXXXXX") # mode 600
export RAY_AUTH_TOKEN_PATH
trap 'rm -f "$RAY_AUTH_TOKEN_PATH"' EXIT # Slurm itself ends the nodes
python -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH"

# This node is the head. Other jobs may share it, so the system picks every port.
picked=$(python -c '
import ray, socket
listeners = [socket.create_server(("", 0)) for _ in range(3)]
print(ray.util.get_node_ip_address(), *(each.getsockname()[1] for each in listeners))')
read -r head port dashboard_port client_port <<<"$picked"
url=http://127.0.0.1:$dashboard_port

# Arguments: how many nodes, srun's choice of them, then those of hosts.sh.
start() {
  srun --nodes="$1" --ntasks="$1" "$2" --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit --export=ALL \
    "$hosts" "${@:3}" --num-cpus="$SLURM_CPUS_PER_TASK" --temp-dir="/tmp/ray-$SLURM_JOB_ID" \
    --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0 &
}

count_nodes() {
  timeout 60 ray list nodes --address="$url" --filter=state=ALIVE --limit=10000 --format=json 2>/dev/null |
    grep -o '"node_id"' | wc -l
}

# Follows `start`, and takes the size that the cluster should reach.
wait_for() {
  local step=$! seconds=${RLHF_START_SECONDS:-300}
  local deadline=$((SECONDS + seconds))
  until [[ $(count_nodes) -ge $1 ]]; do
    kill -0 "$step" 2>/dev/null || fail "a Ray node ended while starting. Its log is in /tmp/ray-$SLURM_JOB_ID there."
    ((SECONDS < deadline)) || fail "Ray did not reach $1 node(s) in $seconds s. Raise RLHF_START_SECONDS."
    sleep 3
  done
}

start 1 --nodelist="$SLURMD_NODENAME" head --node-ip-address="$head" --port="$port" \
  --dashboard-port="$dashboard_port" --ray-client-server-port="$client_port"
wait_for 1
if ((SLURM_JOB_NUM_NODES > 1)); then
  start $((SLURM_JOB_NUM_NODES - 1)) --exclude="$SLURMD_NODENAME" worker "$head:$port"
  wait_for "$SLURM_JOB_NUM_NODES"
fi
echo "The dashboard is at $url on $SLURMD_NODENAME, and its token is in $RAY_AUTH_TOKEN_PATH."

job=$(rlhf submit "$@" --address="$url" --detach)
# In the background, because bash holds a signal back until a foreground command has ended.
rlhf status "$job" --address="$url" --follow &
follower=$!
trap 'trap "" USR1 TERM; rlhf stop "$job" --address="$url"; wait "$follower"; exit "$?"' USR1 TERM
wait "$follower"
