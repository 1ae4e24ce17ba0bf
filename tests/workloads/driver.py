"""Asks the loaded libraries directly."""

import ctypes


def count(name):
    """The simulator's own tally: the ground truth."""
    function = ctypes.CDLL("libcuda.so.1").simgpu_count
    function.restype = ctypes.c_uint64
    return function(name.encode())


def has_observer():
    """`at::hasGlobalCallbacks`, of the libtorch that is loaded."""
    function = ctypes.CDLL("libtorch_cpu.so")._ZN2at18hasGlobalCallbacksEv
    function.restype = ctypes.c_bool
    return function()
