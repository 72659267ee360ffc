# The image that the Helm chart runs. It has not been built yet: see "The image" in docs/launching.md.

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --bin brood && install target/release/brood /brood

# brood needs only these two of CUDA's libraries, and NVIDIA's wheels hold them without the rest of the toolkit.
# CUDA 12's run on every driver from 525 on.
FROM python:3.13-slim-bookworm AS cuda
ARG NVRTC=nvidia-cuda-nvrtc-cu12==12.9.86
ARG NCCL=nvidia-nccl-cu12==2.27.7
RUN pip install --no-cache-dir --no-deps --target /wheels "$NVRTC" "$NCCL" \
    && mkdir -p /cuda/lib /cuda/licenses \
    && find /wheels \( -name 'libnvrtc*.so.*' -o -name 'libnccl.so.*' \) ! -name '*.alt.*' -exec mv -t /cuda/lib {} + \
    && mv /wheels/*.dist-info /cuda/licenses

FROM debian:bookworm-slim
# NCCL loads the verbs libraries to use InfiniBand or RoCE.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates ibverbs-providers libibverbs1 libstdc++6 \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 brood \
    && useradd --uid 10001 --gid 10001 --create-home brood \
    && install -d -o brood -g brood /runs /cache \
    && ln -s brood /usr/local/bin/coordinator \
    && ln -s brood /usr/local/bin/worker
COPY --from=cuda /cuda /opt/cuda
COPY --from=build /brood /usr/local/bin/brood

# Some Kubernetes services mount the driver at /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES is left to the runtime: set to
# `all` here, it would show every GPU of a node to a pod that asked for none.
ENV LD_LIBRARY_PATH=/opt/cuda/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    BROOD_CACHE_DIR=/cache
# Kubernetes can check runAsNonRoot only against a number.
USER 10001:10001
WORKDIR /runs
EXPOSE 7447
ENTRYPOINT ["brood"]
CMD ["--help"]
