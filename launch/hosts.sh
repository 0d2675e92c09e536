#!/usr/bin/env bash
# Runs one Ray node in the foreground, with token authentication. End it by its process id.
set -euo pipefail

refuse() {
  printf '%s\n' "$@" >&2
  exit 2
}

if [[ ${1:-} == head ]]; then
  role=--head
  shift
elif [[ ${1:-} == worker && ${2:-} =~ ^[^-/][^/]*:[0-9]+$ ]]; then
  role=--address=$2
  shift 2
else
  refuse "usage: $0 head [OPTION]..." \
    "       $0 worker HEAD_HOST:PORT [OPTION]..." \
    "Options go to 'ray start'. The head's port is 6379, unless it was given --port."
fi

# Whoever reaches a Ray without a token can run code on it.
if [[ -z ${RAY_AUTH_TOKEN:-} ]]; then
  [[ -n ${RAY_AUTH_TOKEN_PATH:-} ]] || refuse \
    "error: the cluster needs a token, in RAY_AUTH_TOKEN or in the file RAY_AUTH_TOKEN_PATH. Make one:" \
    "  (umask 077; python3 -c 'import secrets; print(secrets.token_hex(32))' >ray-token)" \
    "Copy that file to every node and to where you submit, and on each:" \
    "  export RAY_AUTH_TOKEN_PATH=\$PWD/ray-token"
  [[ -f $RAY_AUTH_TOKEN_PATH && -r $RAY_AUTH_TOKEN_PATH && -s $RAY_AUTH_TOKEN_PATH ]] ||
    refuse "error: RAY_AUTH_TOKEN_PATH should name a readable file that holds the token."
  # Jobs run in another folder.
  [[ $RAY_AUTH_TOKEN_PATH == /* ]] || RAY_AUTH_TOKEN_PATH=$PWD/$RAY_AUTH_TOKEN_PATH
fi
command -v ray >/dev/null || refuse "error: 'ray' is not on PATH. Activate the environment that has rlhf."

export RAY_AUTH_MODE=token
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled VLLM_NO_USAGE_STATS=1

# RDMA pins its buffers. Where it cannot be used, NCCL takes TCP without a word, unless NCCL_NET names a network.
ulimit -S -l "$(ulimit -H -l)"
if [[ -z ${NCCL_NET:-} ]] && command -v nvidia-smi >/dev/null; then
  if [[ $(ibv_devinfo 2>/dev/null) != *PORT_ACTIVE* ]]; then
    echo "warning: ibv_devinfo is missing or shows no active RDMA port, so NCCL may use TCP between nodes," \
      "which is many times slower. Set NCCL_NET=IB to insist on RDMA, or NCCL_NET=Socket to accept TCP." >&2
  elif [[ $(ulimit -l) != unlimited ]]; then
    echo "warning: RDMA may fail, since only $(ulimit -l) KiB can be locked. Lift the limit 'memlock'." >&2
  fi
fi

# Even with statistics off, a head asks cloud metadata addresses where it runs, unless this file is in its
# home. So it gets a temporary home with the file, where links keep the user's caches and logins in reach.
if [[ $role == --head && ! -e ~/ray_bootstrap_config.yaml ]]; then
  home=$(mktemp -d "${TMPDIR:-/tmp}/rlhf-home.XXXXXX")
  echo '{}' >"$home/ray_bootstrap_config.yaml"
  shopt -s dotglob nullglob
  entries=(~/*)
  ((${#entries[@]} == 0)) || ln -s "${entries[@]}" "$home"
  export XDG_CACHE_HOME=${XDG_CACHE_HOME:-~/.cache}
  export HOME=$home
fi

# The dashboard takes the token over plain HTTP, so it stays on loopback. A later option overrides this.
exec ray start --block "$role" --dashboard-host=127.0.0.1 "$@"
