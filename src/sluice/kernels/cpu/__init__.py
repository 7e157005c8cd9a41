"""The CPU back end: C++ kernels in `native/`, replayed on a thread pool."""
