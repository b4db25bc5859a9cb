# The night of `make demo`, which fills in the source, the backend, the model and the Python.
hosts:
  demo:
    environments:
      local: {}
suites:
  load_time: {}
  gdn: {samples: 2}
  output: {}
  server: {prompt: 128, generation: 16}
  llama_memory: {}
  vram_sweep: {}
  quantization: {}
  conv: {mode: small}
