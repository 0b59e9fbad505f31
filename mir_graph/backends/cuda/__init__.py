"""The CUDA backend. Nothing outside this package imports `cuda.*`."""
