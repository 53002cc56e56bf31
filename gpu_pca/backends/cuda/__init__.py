"""The CUDA backend. Only `driver` and `kernel_files` can be imported without CuPy; no import starts CUDA."""
