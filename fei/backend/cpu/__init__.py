"""The JIT C backend: graph passes, fusion, code generation, hand-written kernels and their compiler."""
