"""Jobs whose arithmetic and allocations are known."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode


def matmul():
    weight = torch.ones(5, 7, requires_grad=True)
    F.linear(torch.ones(2, 3, 7), weight, torch.ones(5)).sum().backward()
    torch.ones(4, 3, 6) @ torch.ones(4, 6, 2)
    torch.baddbmm(torch.ones(4, 3, 2), torch.ones(4, 3, 9), torch.ones(4, 9, 2))


def convolution():
    F.conv2d(torch.ones(2, 4, 9, 9), torch.ones(6, 2, 3, 3), stride=2, padding=1, groups=2)
    F.conv1d(torch.ones(2, 3, 11), torch.ones(5, 3, 2), dilation=2)
    F.conv_transpose2d(torch.ones(1, 4, 5, 5), torch.ones(4, 3, 2, 2), stride=2)


def attention():
    keys = torch.ones(2, 3, 10, 8)
    F.scaled_dot_product_attention(torch.ones(2, 3, 6, 8), keys, keys)


CASES = {case.__name__: case for case in (matmul, convolution, attention)}


def arithmetic():
    """Each case runs in a range of its name."""
    while True:
        for name, case in CASES.items():
            with torch.profiler.record_function(name):
                case()
        yield {}


def counted_flops(name):
    # The counter has no formula for the CPU's fused attention, so it gets the plain products.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        CASES[name]()
    return counter.get_total_flops()


def allocations():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    while True:
        # The device's allocator rounds up to 512 bytes.
        block = torch.empty(25 * 512, dtype=torch.uint8, device=device)
        entry = {"address": block.data_ptr(), "bytes": block.numel()}
        del block
        yield entry
