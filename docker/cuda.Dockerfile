# A Ray node with DeepSpeed and vLLM. From the top of the clone:
#   docker build -f docker/cuda.Dockerfile -t rlhf:cuda .
# A node of several needs the host's network and its RDMA devices, and may lock any amount of memory:
#   docker run --gpus all --network host --ipc host --device /dev/infiniband --cap-add IPC_LOCK \
#     --ulimit memlock=-1 -e NCCL_NET=IB --env-file TOKEN_FILE rlhf:cuda worker HEAD:6379
# DeepSpeed and vLLM compile kernels at run time, so this has nvcc, of the CUDA that torch was built with.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Health checks use wget, and the sandbox is bubblewrap.
# NCCL reaches InfiniBand and RoCE through libibverbs and its providers. Without them it takes TCP.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap g++ python3-dev python3-venv wget \
        ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

# vLLM decides the versions of torch and transformers, so constraints.txt does not apply.
ARG PINS="vllm==0.36.0 ray==2.61.0 deepspeed==0.20.3 peft==0.22.0"
WORKDIR /opt/rlhf
COPY . ./
RUN pip install --no-cache-dir $PINS '.[cluster,deepspeed,vllm]'
# vLLM's FlashInfer kernels, several GB, which each new container would download or compile as it starts.
RUN PIP_NO_CACHE_DIR=1 flashinfer download-kernels

# The base's own user has the id 1000.
# Without ray_bootstrap_config.yaml, a starting head asks cloud metadata addresses where it runs.
RUN userdel --remove ubuntu \
    && useradd --create-home --uid 1000 rlhf \
    && install -d -o rlhf -g rlhf /runs \
    && echo '{}' >/home/rlhf/ray_bootstrap_config.yaml
USER 1000:1000
WORKDIR /home/rlhf
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    VLLM_NO_USAGE_STATS=1 \
    FLASHINFER_NO_DOWNLOAD=1 \
    NCCL_DEBUG=WARN
ENTRYPOINT ["/opt/rlhf/launch/hosts.sh"]
