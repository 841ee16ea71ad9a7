# Build it from the repository's root:
#   docker build -f infra/Dockerfile -t latefleet:0.3.0 .
# For GPU workers, add: --build-arg TORCH_INDEX=https://pypi.org/simple
FROM python:3.11-slim-bookworm

# KubeRay's probes call wget, and Triton compiles its launcher with gcc.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 latefleet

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
RUN pip install --no-cache-dir --constraint constraints.txt .

USER 1000
WORKDIR /home/latefleet
# Without this file, a Ray head contacts cloud metadata servers to find out which cloud it runs on.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    HF_HUB_DISABLE_TELEMETRY=1 \
    NUMBA_CACHE_DIR=/home/latefleet/.cache/numba
CMD ["latefleet", "--help"]
