"""A real SeaweedFS on loopback, for tests and benchmarks."""

import http.client
import json
import os
import shutil
import subprocess
import uuid
from contextlib import closing
from pathlib import Path

from harness import free_port, short_folder, until

AVAILABLE = shutil.which("weed") is not None
_PARTS = ("master", "volume", "filer", "s3")


class Seaweed:
    """Its S3 gateway is a process of its own, which a test can stop and start again in a moment.

    The master cannot: for 15 seconds after its start it turns away every put but the first, which then waits or fails.
    """

    def __init__(self):
        self.folder, self._storage, self.gateway = short_folder(), None, None
        self._ports = {f"{part}.port{kind}": free_port() for part in _PARTS for kind in ("", ".grpc")}
        self.endpoint = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "test-access-key",
            "AWS_SECRET_ACCESS_KEY": "test-secret-key",
            "AWS_REGION": "us-east-1",
        }
        keys = [{"accessKey": "test-access-key", "secretKey": "test-secret-key"}]
        identity = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def _run(self, command, flags):
        arguments = [f"-{name}={value}" for name, value in (flags | {"ip.bind": "127.0.0.1"}).items()]
        env = os.environ | {"WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}  # One volume holds 30 GB.
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen(["weed", command, *arguments], stdout=log, stderr=log, cwd=self.folder, env=env)

    def _start_storage(self):
        flags = {name: port for name, port in self._ports.items() if not name.startswith("s3")} | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "500ms",
            "master.heartbeatInterval": "100ms",
            "filer": "true",
            "filer.localSocket": self.folder / "filer.sock",
        }
        self._storage = self._run("server", flags)
        # The first request makes the volume. Only the second shows that the master's 15 seconds are over.
        for _ in range(2):
            until(self._master_gives_room, 120)

    def start_gateway(self):
        """Returns once puts work."""
        flags = {
            "filer": f"127.0.0.1:{self._ports['filer.port']}.{self._ports['filer.port.grpc']}",
            "port": self._ports["s3.port"],
            "port.grpc": self._ports["s3.port.grpc"],
            "port.iceberg": 0,
            "config": self.folder / "s3.json",
            "localSocket": self.folder / "s3.sock",
        }
        self.gateway = self._run("s3", flags)
        until(self._writable, 120)

    def _master_gives_room(self):
        assert self._storage.poll() is None, (self.folder / "log").read_text()
        try:
            with closing(http.client.HTTPConnection("127.0.0.1", self._ports["master.port"], timeout=30)) as master:
                master.request("GET", "/dir/assign?collection=bucket")
                return master.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False

    def _writable(self):
        from obstore.exceptions import BaseError

        assert self.gateway.poll() is None, (self.folder / "log").read_text()
        try:
            self.raw("s3://bucket").put("ready", os.urandom(100_000))  # An administrator's put makes the bucket.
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

    @property
    def processes(self):
        return list(filter(None, (self.gateway, self._storage)))

    def kill_gateway(self):
        self.gateway.kill()
        self.gateway.wait()

    def remove(self):
        for process in self.processes:
            process.kill()
            process.wait()
        for part in _PARTS:  # No flag moves these, and only an orderly stop removes them.
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    def __enter__(self):
        try:
            self._start_storage()
            self.start_gateway()
        except BaseException:
            self.remove()
            raise
        return self

    def __exit__(self, *_):
        self.remove()
