# The image that the Helm chart runs. "The image" in docs/launching.md says how much of it has been tried.
ARG RUST_IMAGE=docker.io/library/rust:1.95-bookworm
ARG PYTHON_IMAGE=docker.io/library/python:3.13-slim-bookworm

FROM $RUST_IMAGE AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && python3 -m venv /maturin \
    && /maturin/bin/pip install --no-cache-dir 'maturin>=1.9,<2'
WORKDIR /src
COPY . .
ARG PROFILE=release
RUN /maturin/bin/maturin build --profile "$PROFILE" --out /wheels

FROM $PYTHON_IMAGE
# NCCL loads the verbs libraries to use InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers libibverbs1 libstdc++6 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 brood \
    && useradd --uid 10001 --gid 10001 --create-home brood \
    && install -d -o brood -g brood /runs /cache \
    && ln -s brood /usr/local/bin/coordinator \
    && ln -s brood /usr/local/bin/worker
# brood needs only these two of CUDA's libraries. CUDA 12's run on every driver from 525 on.
ARG NVRTC=nvidia-cuda-nvrtc-cu12==12.9.86
ARG NCCL=nvidia-nccl-cu12==2.27.7
# What rewards import, such as `math-verify`.
ARG PACKAGES=
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    python3 -m pip install --no-cache-dir /wheels/*.whl "$NVRTC" "$NCCL" $PACKAGES

# Some Kubernetes services mount the driver at /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES is left to the runtime: set to
# `all` here, it would show every GPU of a node to a pod that asked for none.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    BROOD_CACHE_DIR=/cache
# Kubernetes can check runAsNonRoot only against a number.
USER 10001:10001
WORKDIR /runs
EXPOSE 7447
ENTRYPOINT ["brood"]
CMD ["--help"]
