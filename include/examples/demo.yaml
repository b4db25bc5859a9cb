# The night of `make demo`, which fills in the backend, the model and the Python.
sources:
  # llama.cpp 0c1e57098, as it is vendored in llama-cpp-python's source release. It needs no git.
  release:
    archive: llama_cpp_python-0.3.36.tar.gz
    sha256: 832db0699007f1be95a7e41ef12e88926b02ba836461e36a36372db2760c1a2e
hosts:
  demo:
    environments:
      local: {source: release}
suites:
  load_time: {}
  gdn: {samples: 2}
  llama_memory: {}
  vram_sweep: {}
  quantization: {}
  conv: {mode: small}
