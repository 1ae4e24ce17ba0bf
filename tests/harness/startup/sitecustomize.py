"""Every Python that a test starts runs this first."""

import gc

# With the usual 700, a quarter of PyTorch's import goes to collections that find nothing.
gc.set_threshold(200_000)
