# An AMD Strix Halo machine with five toolboxes, each holding its own llama.cpp.
# It has not been run on that hardware: `gpubench doctor` says what differs on yours.

schedule: "0 1 * * *"
timezone: UTC

x-rocm: &rocm
  kind: toolbox
  backend: hip
  bin_dir: /usr/local/bin

x-vulkan: &vulkan
  kind: toolbox
  backend: vulkan
  bin_dir: /usr/sbin

hosts:
  halo:
    gpus:
      # The only GPU needs no `device`. A desktop at rest may share it.
      radeon-8060s: {}
    models: [~/models]
    window_hours: 7
    environments:
      # Upstream no longer has the containers llama-rocm-6.4.2, llama-rocm-7beta and llama-rocm-7rc.
      # If you still do, add each like these.
      rocm-6.4.4:
        <<: *rocm
        container: llama-rocm-6.4.4
      therock-nightly:
        <<: *rocm
        container: llama-therock-nightly
      rocm-7.14:
        <<: *rocm
        container: llama-rocm-7.14
        variants:  # measured besides the plain environment, as rocm-7.14+hblt0
          hblt0:
            variables: {ROCBLAS_USE_HIPBLASLT: "0"}
      vulkan-amdvlk:
        <<: *vulkan
        container: llama-vulkan-amdvlk
      vulkan-radv:
        <<: *vulkan
        container: llama-vulkan-radv
        # refresh: ~/bin/recreate-toolbox llama-vulkan-radv  # your own command, run before each night

suites:
  load_time:
    repeats: 3
  output: {}
  server:
    repeats: 3
  gdn:
    # depths: [0, 32768]  # long context takes minutes a test
    repeats: 3
