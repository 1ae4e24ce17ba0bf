"""Asks the simulated driver directly, with no need for torch."""

import ctypes


def count(name):
    """The simulator's own tally: the ground truth."""
    function = ctypes.CDLL("libcuda.so.1").simgpu_count
    function.restype = ctypes.c_uint64
    return function(name.encode())
