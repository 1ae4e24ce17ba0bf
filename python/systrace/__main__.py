"""`python -m systrace`, for an environment whose commands are not on the PATH."""

import os
import signal
import sys

from systrace._binary import binary

if __name__ == "__main__":
    # Python ignores these, which a launched job would inherit.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(binary(), [binary(), *sys.argv[1:]])
