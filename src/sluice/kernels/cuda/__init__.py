"""The CUDA back end: C++ in `source/`, compiled at run time by NVRTC."""
