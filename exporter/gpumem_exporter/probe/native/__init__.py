"""The tracer: a preloaded C library that records a process's calls to the CUDA driver."""
