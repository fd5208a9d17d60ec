"""Hamiltonian chains on a density, seen through a map."""
