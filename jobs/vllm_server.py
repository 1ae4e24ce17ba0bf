"""Real `vllm serve` on the simulated GPU, on a network that leads nowhere.

Kernels compute nothing there, so the model has distilgpt2's shape and no weights to download.
"""

import http.client
import json
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from jobs.failure import require
from jobs.process import PATIENCE_S, Process, wait_until

MODEL = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 6}
OPTIONS = [
    *("--load-format=dummy", "--skip-tokenizer-init", "--dtype=float16", "--max-model-len=512"),
    *("--max-num-seqs=8", "--kv-cache-memory-bytes=200000000", "--disable-custom-all-reduce"),
    *("--no-enable-prefix-caching", "--disable-uvicorn-access-log"),
    # Decode replays whole graphs, as by default, but Inductor's minutes are saved.
    '--compilation-config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}',
]
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).with_name("vllm_plugin")),
    # FlashInfer would compile its sampler.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # The second runner has a kernel count the sampled tokens, so its requests would never end.
    "VLLM_USE_V2_MODEL_RUNNER": "0",
}
# SIOCSIFFLAGS, with IFF_UP.
WITH_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execv(sys.argv[1], sys.argv[1:])
"""


@dataclass
class Server:
    process: Process
    folder: Path  # Its own profiler writes to `profiles` there.
    # When each began and ended, on the monotonic clock.
    requests: list[tuple[float, float]] = field(default_factory=list)

    def ask(self, path: str, request: Mapping[str, Any] | None = None) -> bytes:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.settimeout(PATIENCE_S)
            connection.sock.connect(str(self.folder / "socket"))
            headers = {"Content-Type": "application/json"}
            connection.request("POST", path, json.dumps(request), headers)
            response = connection.getresponse()
            answer = response.read()
        require(response.status == 200, f"{path} gave {response.status}: {answer!r}")
        return answer

    def complete(self, prompt_tokens: int, tokens: int) -> None:
        request = {"prompt": [1] * prompt_tokens, "max_tokens": tokens, "temperature": 0}
        start = time.monotonic()
        answer = json.loads(self.ask("/v1/completions", {**request, "ignore_eos": True}))
        self.requests.append((start, time.monotonic()))
        require(answer["usage"]["completion_tokens"] == tokens, f"a short answer: {answer}")

    @contextmanager
    def under_load(self, clients: int) -> Iterator[None]:
        """Each client sends one request after another."""
        is_over = threading.Event()

        def client(number: int) -> None:
            for turn in count(number):
                self.complete(40, 40 + 7 * (turn % 9))
                if is_over.is_set():
                    return

        with ThreadPoolExecutor(clients) as pool:
            running = [pool.submit(client, it) for it in range(clients)]
            try:
                yield
            finally:
                is_over.set()
            for it in running:
                it.result()


@contextmanager
def serve(
    python: Path,
    env: Mapping[str, str],
    options: Sequence[str] = (),
) -> Iterator[Server]:
    """`python` has vLLM, and `env` puts it on the simulated GPU."""
    with tempfile.TemporaryDirectory(prefix="vllm-") as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(MODEL))
        profiler = {"profiler": "torch", "torch_profiler_dir": str(folder / "profiles")}
        command = [
            *("unshare", "--net", sys.executable, "-c", WITH_LOOPBACK),
            *(python.with_name("vllm"), "serve", folder, f"--uds={folder / 'socket'}", *OPTIONS),
            *(f"--profiler-config={json.dumps(profiler)}", *options),
        ]
        cache = Path(os.environ.get("SYSTRACE_CACHE") or Path.home() / ".cache/systrace")
        caches = {"VLLM_CACHE_ROOT": cache / "vllm-cache", "TRITON_CACHE_DIR": cache / "triton"}
        settings = {**env, **{key: str(it) for key, it in caches.items()}, **SETTINGS}
        with Process(command, settings) as process:

            def is_up() -> bool:
                require(process.is_running(), "vLLM has ended", str(process.stdout))
                return "Application startup complete" in f"{process.stderr}{process.stdout}"

            wait_until(is_up, "vLLM serves", 3 * PATIENCE_S)
            server = Server(process, folder)
            server.complete(40, 3)
            yield server
