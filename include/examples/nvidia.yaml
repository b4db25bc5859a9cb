# One NVIDIA GPU. llama.cpp is built each night, for CUDA and for Vulkan, from the same commit.

schedule: "0 1 * * *"
timezone: UTC

sources:
  upstream:
    git: https://github.com/ggml-org/llama.cpp
  # gdn-kernel:
  #   git: https://github.com/ggml-org/llama.cpp
  #   ref: pr/20377

hosts:
  workstation:
    gpus:
      gpu0: {}  # with several, give each its `device`: a PCI address, or a UUID from `nvidia-smi -L`
    models: [~/models]
    # before: systemctl --user stop llama-server
    # after: systemctl --user start llama-server
    environments:
      cuda:
        backend: cuda
        source: upstream
        cmake: {CMAKE_CUDA_ARCHITECTURES: native}
        # python: ~/venvs/torch/bin/python  # for the vram_sweep and quantization suites
      vulkan:
        backend: vulkan
        source: upstream
      # vulkan-pr:
      #   backend: vulkan
      #   source: gdn-kernel
      #   baseline: vulkan

suites:
  load_time:
    repeats: 3
  output: {}
  server:
    repeats: 3
  gdn:
    repeats: 3
