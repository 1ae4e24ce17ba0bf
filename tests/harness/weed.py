"""SeaweedFS, as an S3 server on the loopback interface of a private network."""

import json
import os
import subprocess
import sys

import pytest

from harness import systrace
from jobs.process import PATIENCE_S, Process, wait_until

ENDPOINT = "http://127.0.0.1:8333"
KEY, SECRET, BUCKET = "made-up-key", "made-up-secret", "traces"
# pyarrow has a client of its own, which is no part of systrace.
CLIENT = f"""
import sys
from pyarrow import fs, parquet
s3 = fs.S3FileSystem(
    access_key="{KEY}", secret_key="{SECRET}", endpoint_override="{ENDPOINT}", region="us-east-1",
    allow_bucket_creation=True, retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
)
exec(sys.argv[1])
"""


class Weed:
    def __init__(self, folder, network):
        if "SYSTRACE_TEST_WEED" not in os.environ:
            pytest.skip("set SYSTRACE_TEST_WEED to SeaweedFS's `weed`, or run `cargo xtask test`")
        self.folder, self.network, self.server = folder, network, None
        keys = [{"accessKey": KEY, "secretKey": SECRET}]
        users = {"identities": [{"name": "tests", "credentials": keys, "actions": ["Admin"]}]}
        (folder / "users.json").write_text(json.dumps(users))
        (folder / "data").mkdir()
        self.env = {
            "HOME": str(folder / "home"),
            "PATH": os.environ["PATH"],
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": ENDPOINT,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def start(self):
        command = [
            *(*self.network, os.environ["SYSTRACE_TEST_WEED"], "-logtostderr", "server", "-s3"),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-master.volumeSizeLimitMB=64", "-volume.max=32", "-volume.minFreeSpace=0"),
            *(f"-dir={self.folder}/data", f"-s3.config={self.folder}/users.json"),
        ]
        self.server = Process(command, {"PATH": os.environ["PATH"], "HOME": str(self.folder)})
        ready = f"""
s3.create_dir("{BUCKET}")
with s3.open_output_stream("{BUCKET}/ready") as file: file.write(b"yes")
assert s3.open_input_stream("{BUCKET}/ready").read() == b"yes"
"""
        wait_until(lambda: self.client(ready).returncode == 0, "SeaweedFS serves")

    def stop(self):
        if self.server:
            self.server.__exit__()
        self.server = None

    def client(self, code):
        return self._run([sys.executable, "-c", CLIENT, code], self.env)

    def command(self, *arguments):
        return [*self.network, systrace.binary(), *arguments]

    def run(self, *arguments, env=None):
        return self._run([systrace.binary(), *arguments], env or self.env)

    def output(self, *arguments, env=None):
        result = self.run(*arguments, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def value(self, url, query, env=None):
        [row] = json.loads(self.output("sql", url, query, "--format", "json", env=env))
        return next(iter(row.values()))

    def spools(self):
        return list((self.folder / "home/.local/state/systrace/spool").iterdir())

    def _run(self, command, env):
        command = [*self.network, *map(str, command)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE_S)
