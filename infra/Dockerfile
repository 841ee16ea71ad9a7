# Build it from the repository's root:
#   docker build -f infra/Dockerfile -t latefleet:0.3.0 .
# For GPU workers, add: --build-arg TORCH_INDEX=https://pypi.org/simple
# That torch is built for CUDA 13, and needs NVIDIA's driver 580 or later on the nodes.
FROM debian:bookworm-slim

# Triton compiles its launcher with gcc and Python's headers.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 latefleet \
    && python3 -m venv /opt/latefleet
ENV PATH=/opt/latefleet/bin:/usr/local/nvidia/bin:$PATH

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /src
COPY constraints.txt ./
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt --index-url "$TORCH_INDEX" --no-deps torch
COPY pyproject.toml README.md LICENSE ./
COPY cluster cluster
COPY coordinator coordinator
COPY latefleet latefleet
COPY shard_worker shard_worker
RUN pip install --no-cache-dir --only-binary :all: --constraint constraints.txt .

USER 1000
WORKDIR /home/latefleet
# Without this file, a Ray head contacts cloud metadata servers to find out which cloud it runs on.
RUN echo '{}' > ray_bootstrap_config.yaml
# GKE mounts the GPU driver's libraries in /usr/local/nvidia. Elsewhere NVIDIA's runtime adds them.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NUMBA_CACHE_DIR=/home/latefleet/.cache/numba
CMD ["latefleet", "--help"]
