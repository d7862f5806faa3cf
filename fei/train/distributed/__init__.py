"""Data parallelism over devices and MPI ranks."""
