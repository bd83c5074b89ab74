"""Tensors, manifests, digests, deltas and their kernels: values and functions, with no server state."""
