"""Grids of runs, the shapes of their targets, and their tables."""
