# A head and two CPU workers on one machine.
#   export RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
#   docker compose -f docker/compose.yaml up --build --wait
#   rlhf submit RECIPE --address http://127.0.0.1:8265 output_dir=/runs/NAME cluster.pools.main.cpus=4
name: rlhf

x-node: &node
  build: {context: .., dockerfile: docker/cpu.Dockerfile}
  init: true
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?export a long random string, as the top of compose.yaml shows}
    HF_HOME: /runs/.huggingface  # a model is downloaded once
  shm_size: 4gb  # for Ray's object store, which would not fit in Docker's 64 MB
  volumes: [runs:/runs]

services:
  head:
    <<: *node
    # A published port cannot reach the container's loopback. The host's side is loopback still.
    command: [head, --num-cpus=0, --object-store-memory=2000000000, --dashboard-host=0.0.0.0]
    ports: ["127.0.0.1:8265:8265"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8265/api/gcs_healthz"]
      interval: 5s
      start_period: 2m
  worker:
    <<: *node
    command: [worker, "head:6379", --num-cpus=2, --object-store-memory=2000000000]
    deploy: {replicas: 2}
    depends_on:
      head: {condition: service_healthy}

volumes:
  runs:
