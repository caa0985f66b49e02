"""Real daemons for tests and benchmarks."""

import errno
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil

import forking
from kvstore.engine.store import Config, Store
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.options import resolve
from kvstore_client import Client
from kvstored.listeners import Listeners

MIB = 1 << 20
EVERYTHING = pb.EvictRequest(everything=True)
TESTS = Path(__file__).parent
BIN = Path(sys.executable).parent
_COMMANDS_THAT_LOAD_MLX = {"serve", "warm", "import", "export", "demo", "doctor"}
_IMPORTS_MLX_LM = re.compile(r"\b(from|import) ([\w.]+, )*(mlx_lm|tiny|caches)\b")
_reserved_ports = []


def free_port():
    """Returns a TCP port that nobody will take before the caller's server listens on it.

    The system never picks one this low, and a UDP socket of the same number keeps other callers off it.
    """
    while True:
        port, reservation = 20_000 + secrets.randbelow(12_000), socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            reservation.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _reserved_ports.append(reservation)
            return port


def until(condition, seconds=60):
    """Waits for a condition, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def private_bytes(pid):
    """A process's own memory. On Linux that is without mapped files and shared segments."""
    if sys.platform == "linux":
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) * 1024
    return psutil.Process(pid).memory_info().rss


def short_folder():
    """Socket paths must be short, and macOS's temporary directory is not."""
    return Path(tempfile.mkdtemp(prefix="kvs", dir="/tmp"))


def python(code, *arguments, fresh=False, **options):
    """Starts another worker process, which can import the test helpers.

    One that imports mlx-lm is a fork where it can be, unless `fresh` is set.
    """
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    variables = options.pop("env", {})
    is_fork = (
        not fresh
        and _IMPORTS_MLX_LM.search(code)
        and options.keys() <= {"stderr", "bufsize"}
        and forking.can_fork_with(forking.MLX_LM, variables)
    )
    options |= {
        "env": os.environ | {"PYTHONPATH": path} | variables,
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
    }
    command = [sys.executable, "-c", code, *map(str, arguments)]
    if is_fork:
        return forking.Fork(command, forking.MLX_LM, text=True, **options)
    return subprocess.Popen(command, text=True, **options)


def cli(*arguments, **options):
    """Runs `kvstore-cli` to its end. It is a fork where it can be, unless `fresh=True` is given."""
    loads_mlx = _COMMANDS_THAT_LOAD_MLX.intersection(map(str, arguments))
    return forking.run(
        [BIN / "kvstore-cli", *arguments], forking.MLX_LM if loads_mlx else forking.COMMAND_LINE, **options
    )


class Site:
    """A directory and an address."""

    def __init__(self):
        self.folder = short_folder()
        self.dir = self.folder / "store"
        self.address = f"unix:{self.folder}/s"
        self._clients = []

    def client(self, **options):
        self._clients.append(Client(self.address, **options))
        return self._clients[-1]

    def store(self, name="model", **options):
        return self.client(**options).for_id(name)

    def stats(self):
        with Client(self.address) as client:
            return client.stats()

    def evict(self, request):
        with Client(self.address) as client:
            return client.link.evict(request)

    def resize(self, **budgets):
        with Client(self.address) as client:
            return client.link.resize(pb.ResizeRequest(**budgets))

    def flush(self):
        with Client(self.address) as client:
            return client.flush()

    def check(self):
        with Client(self.address) as client:
            return list(list(client.link.check())[-1].problems)

    def disk_bytes(self):
        total = 0
        for path in self.dir.iterdir():
            try:
                total += path.stat().st_blocks * 512
            except FileNotFoundError:
                continue
        return total

    def cli(self, *arguments, **options):
        return cli("--address", self.address, *arguments, **options)

    def remove(self):
        for client in self._clients:
            client.close()
        shutil.rmtree(self.folder)


class Daemon(Site):
    def __init__(self, *flags, env=None):
        super().__init__()
        self.flags, self.env, self.process = flags, env or {}, None

    def command(self, *flags):
        ours = ["--dir", self.dir, "--listen", self.address, "--budget", "256M", "--disk-budget", "1G"]
        return [sys.executable, "-m", "kvstored", *map(str, [*ours, *self.flags, *flags])]

    def start(self, *flags):
        with open(self.folder / "log", "a") as log:
            self.process = forking.start(self.command(*flags), forking.DAEMON, log, self.env)
        with Client(self.address) as client:
            until(lambda: client.wait_ready(0.2) or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log
        return self

    def stop(self, status=0):
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        assert self.process.wait(120) == status, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, *flags, status=0):
        self.stop(status)
        return self.start(*flags)

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def memory_bytes(self):
        """Anonymous memory, and the pages of its shared segments whoever touched them. Linux only."""
        proc = Path(f"/proc/{self.process.pid}")
        segments = {}
        for descriptor in (proc / "fd").iterdir():
            try:
                if "memfd:kvstore" in os.readlink(descriptor):
                    stat = descriptor.stat()
                    segments[stat.st_ino] = stat.st_blocks * 512
            except FileNotFoundError:
                continue
        return private_bytes(self.process.pid) + sum(segments.values())

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.remove()

    def remove(self):
        if self.running:
            self.kill()
        super().remove()


class Home:
    """A user who has nothing yet, and whose service managers are stand-ins that the test writes into `bin`."""

    def __init__(self):
        self.folder = short_folder()
        (self.folder / "bin").mkdir()
        self.address = f"unix:{self.folder}/s"
        unset = dict.fromkeys(("XDG_STATE_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"), "")
        ours = {"HOME": str(self.folder), "PATH": str(self.folder / "bin"), "KVSTORE_ADDRESS": self.address}
        self.env = os.environ | unset | ours

    def cli(self, *arguments, **variables):
        return cli(*arguments, env=self.env | variables)

    def status(self):
        done = self.cli("status", "--json")
        return json.loads(done.stdout) if done.returncode == 0 else None

    def remove(self):
        self.cli("stop")
        shutil.rmtree(self.folder)


class InProcess(Site):
    """The same service on threads of this process, for tests that reach in to stall its disk."""

    def __init__(self, budget=64 * MIB, disk_budget=256 * MIB, under_pressure=lambda: False, shared=None):
        super().__init__()
        self._shared = shared
        self.budget, self.disk_budget, self._under_pressure = budget, disk_budget, under_pressure
        self.start()

    def start(self):
        self._stack = ExitStack()
        listeners = Listeners(resolve({"listen": [self.address]}, {}), self._stack)
        self.core = Store(Config(self.dir, self.budget, self.disk_budget, None, self._shared), self._under_pressure)
        self._stack.callback(self.core.close)
        self._stack.callback(listeners.stop)
        listeners.start(self.core)

    def stop(self):
        self._stack.close()

    def remove(self):
        self.stop()
        super().remove()
