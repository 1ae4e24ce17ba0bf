"""Starts jobs and systrace, and talks to them, for the tests, the benchmarks and the soak.

It is part of the GPU check's bundle, so it needs only Python 3.10, and never imports PyTorch.
"""
