"""Gradient-boosted trees on shared bins and summed histograms.

The kernels work on single numbers, in arrays that their callers allocate. Numba compiles each NumPy function
that a kernel calls, for seconds and for tens of megabytes that a site's process never gets back.
"""
