"""workloads/ddp.py under real torchruns."""

import json
import sys

from harness import job

SCRIPT = job.SCRIPT.with_name("ddp.py")


def environment():
    return job.environment() | {"GLOO_SOCKET_IFNAME": "lo"}


class Cluster:
    def __init__(self, folder, python=sys.executable):
        self.faults, self.python = folder / "faults.json", python
        self.plant()

    def plant(self, **fault):
        draft = self.faults.with_suffix(".draft")
        draft.write_text(json.dumps(fault))
        draft.replace(self.faults)

    def node(self, number, nodes, workers, *options):
        return [
            *(self.python, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"),
            *(f"--nnodes={nodes}", f"--node-rank={number}", f"--nproc-per-node={workers}"),
            *(*options, SCRIPT, self.faults),
        ]


def workers(node, count, attempt=0):
    """Waits until they train, and returns their pids by rank."""
    lines = [node.stdout.wait_for("training: ", attempt * count + it) for it in range(count)]
    assert None not in lines, str(node)
    return dict(map(int, line.split()) for line in lines)
