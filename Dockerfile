# Any Debian or Ubuntu image with Python 3.11 or newer in its packages. Workers start from a CUDA or ROCm one.
ARG BASE=ubuntu:24.04

FROM ${BASE} AS python
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl git python3-venv tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/gpubench/venv \
    && useradd --uid 10001 --create-home gpubench \
    && install --directory --owner gpubench /var/lib/gpubench
ENV PATH=/opt/gpubench/venv/bin:$PATH GPUBENCH_HOME=/var/lib/gpubench

FROM python AS server
ARG EXTRAS=airflow,parquet,postgres
# Installed, not mounted: Airflow finds the plugin through its entry point.
COPY . /tmp/source
RUN pip install --no-cache-dir --constraint /tmp/source/requirements.txt "/tmp/source[${EXTRAS}]" \
    && rm -r /tmp/source
COPY --chown=gpubench dags /opt/gpubench/dags
USER gpubench
WORKDIR /var/lib/gpubench

# Ubuntu 24.04's glslc and headers are too old for coopmat2 and integer dot products, and llama.cpp would build
# without them, saying nothing. A newer glslang writes shaders that conda-forge's optimiser refuses.
FROM mambaorg/micromamba:2 AS vulkan
USER root
RUN micromamba create --yes --prefix /opt/vulkan --channel conda-forge \
        shaderc=2025.5 glslang=16.2 libvulkan-headers libvulkan-loader spirv-headers

# What builds llama.cpp for Vulkan, beside the base image's own compiler.
FROM server AS worker
USER root
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ccache g++ libegl1 libxext6 mesa-vulkan-drivers vulkan-tools \
    && rm -rf /var/lib/apt/lists/*
COPY --from=vulkan /opt/vulkan /opt/vulkan
ENV VULKAN_SDK=/opt/vulkan PATH=$PATH:/opt/vulkan/bin
USER gpubench
