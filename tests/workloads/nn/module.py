"""As much of `torch.nn.Module` as systrace goes by, for the Pythons that have no PyTorch."""

import time


class Module:
    def __init__(self, children):
        self.training = True
        self.__dict__["_modules"] = children

    def _wrapped_call_impl(self, *path):
        if path:
            self._modules[path[0]]._wrapped_call_impl(*path[1:])
        else:
            time.sleep(0.03)
