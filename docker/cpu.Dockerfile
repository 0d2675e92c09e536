# A Ray node without GPUs, with the tested versions. From the top of the clone:
#   docker build -f docker/cpu.Dockerfile -t rlhf:cpu .
FROM python:3.11-slim-bookworm

# DeepSpeed may compile extensions, health checks use wget, and the sandbox is bubblewrap.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap g++ wget \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch would bring several GB of CUDA libraries.
WORKDIR /opt/rlhf
COPY constraints.txt ./
RUN pip install --no-cache-dir --no-deps -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
COPY . ./
RUN pip install --no-cache-dir -c constraints.txt '.[cluster,deepspeed]'

# Without ray_bootstrap_config.yaml, a starting head asks cloud metadata addresses where it runs.
RUN useradd --create-home --uid 1000 rlhf \
    && install -d -o rlhf -g rlhf /runs \
    && echo '{}' >/home/rlhf/ray_bootstrap_config.yaml
USER 1000:1000
WORKDIR /home/rlhf
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled
ENTRYPOINT ["/opt/rlhf/launch/hosts.sh"]
