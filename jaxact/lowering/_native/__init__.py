"""Loads and calls the C++ kernels. `src/` has their runtime, and the headers that they share."""
