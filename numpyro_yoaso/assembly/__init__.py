"""Puts the parts together for one call of a kernel. Only `kernels` imports it."""
