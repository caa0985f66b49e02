"""A real SeaweedFS on loopback, for tests and benchmarks."""

import json
import os
import shutil
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

from harness import free_port, short_folder, until

AVAILABLE = shutil.which("weed") is not None


class Seaweed:
    def __init__(self):
        self.folder, self.process = short_folder(), None
        self.ports = {
            f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        }
        self.endpoint = f"http://127.0.0.1:{self.ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_REGION": "us-east-1",
        }
        keys = [{"accessKey": "test-access-key", "secretKey": "test-secret-key"}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def start(self):
        flags = self.ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "master.raftHashicorp": "true",
            "master.electionTimeout": "500ms",
            "master.heartbeatInterval": "100ms",
            "volume.max": 64,
            "s3": "true",
            "s3.config": self.folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
        }
        with open(self.folder / "log", "a") as log:
            command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        until(self._writable, 120)
        return self

    def _writable(self):
        from obstore.exceptions import BaseError

        assert self.process.poll() is None, (self.folder / "log").read_text()
        bucket, data = self.raw("s3://bucket"), os.urandom(100_000)
        try:
            bucket.put("ready", data)  # An administrator's put makes the bucket.
            with ThreadPoolExecutor(8) as pool:  # A new server can fail puts that come together.
                list(pool.map(bucket.put, [f"ready-{number}" for number in range(32)], [data] * 32))
        except (BaseError, OSError):
            return False
        return True

    def raw(self, url):
        """A plain obstore client."""
        from obstore.store import S3Store

        config = {name.lower(): value for name, value in self.env.items()}
        return S3Store.from_url(
            url, config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )

    @staticmethod
    def new_url():
        return f"s3://bucket/{uuid.uuid4().hex}"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)
