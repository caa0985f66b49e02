"""The servers that the day is run on, each with its cache on disk switched on."""

import json
import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress

from harness import BIN, TESTS, Daemon, free_port, until

OURS = "kvstore"
NAMES = (OURS, "release", "mlx-vlm", "vllm-mlx")
MODEL_FOLDER = "default_model"
"""Every server then takes the name that ours does, and the agents' prompts are the same for all."""


class Contender:
    """Runs a server in `root`, and a daemon if it needs one. Under `release_env`, our commands are the release's."""

    def __init__(self, name, root, release_env, flags=()):
        self.name, self.port, self.daemon, self._root, self._process = name, free_port(), None, root, None
        self._env = {}
        if name in (OURS, "release"):
            self._env = release_env if name == "release" else {}
            self.daemon = Daemon("--budget", "1G", env=self._env)
            command = [BIN / "kvstore-cli", "--address", self.daemon.address, "serve", "--engine", "mlx-vlm", "--model"]
        elif name == "mlx-vlm":
            self._env = {"APC_ENABLED": "1", "APC_DISK_PATH": str(root / "cache")}
            command = [BIN / "mlx_vlm.server", "--model"]
        else:
            tools = TESTS.parent / ".tools"
            self._env = {"PYTHONPATH": f"{tools}/mlx-lm-0.31.3{os.pathsep}{tools}/vllm-mlx-server"}
            parsers = ["--enable-auto-tool-choice", "--tool-call-parser", "qwen3_xml", "--reasoning-parser", "qwen3"]
            cache = ["--continuous-batching", "--ssd-cache-dir", root / "cache"]
            command = [sys.executable, "-m", "vllm_mlx.cli", "serve", *parsers, *cache]
        address = ["--host", "127.0.0.1", "--port", self.port]
        self._command = list(map(str, [*command, MODEL_FOLDER, *address, "--trust-remote-code", *flags]))

    @property
    def engine(self):
        return "mlx-lm" if self.name == "vllm-mlx" else "mlx-vlm"

    def _is_ready(self):
        assert self._process.poll() is None, (self._root / "server.log").read_text()[-3000:]
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{self.port}/health") as response:
            health = json.load(response)
            return health.get("loaded_model") or health.get("model_loaded")

    def start(self):
        if self.daemon:
            self.daemon.start()
        with open(self._root / "server.log", "a") as log:
            env = os.environ | self._env
            self._process = subprocess.Popen(self._command, cwd=self._root, env=env, stdout=log, stderr=log)
        until(self._is_ready, 300)

    def suspend(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def stop(self):
        self.resume()
        self._process.terminate()
        self._process.wait(120)
        if self.daemon:
            self.daemon.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
        if self.daemon:
            self.daemon.remove()
