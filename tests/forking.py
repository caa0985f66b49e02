"""Starts processes as forks of one that has done their imports, which are most of a short test's time.

Each is still a process of its own, which runs the real entry point. Benchmarks do not use this, and nor does a Mac,
where a fork cannot use Metal. A fork has its parent's command line and modules: a test of either needs a new process.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib.util
import inspect
import json
import os
import pathlib
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types

import patience

is_on = False
"""The tests turn it on."""
OBJECTS_BETWEEN_COLLECTIONS = 20_000
"""At Python's 700, collecting takes a tenth of the time of a process that runs tiny models."""

# What a parent imports. Each set costs one more parent.
DAEMON = ("kvstored.listeners", "kvstored.main")
COMMAND_LINE = ("kvstore_client.cli.main", "kvstore_client.cli.views", "kvstore_client.client", "grpc._channel")
MLX_LM = (
    "mlx_lm.server",
    "transformers.models.llama.configuration_llama",
    *COMMAND_LINE,
    "kvstore_client.api.backend.run",
    "kvstore_client.models.mlx_lm_loading",
    "kvstore_client.store",
    "uvicorn.protocols.http.auto",
    "uvicorn.protocols.websockets.auto",
    "anyio._backends._asyncio",
    "numpy.random",
)
MLX_VLM = (*MLX_LM, "mlx_vlm.server", "cv2")
# The files that the identities of most tests' models follow.
_MODEL_CODE = (
    "mlx/utils",
    *(f"mlx/nn/layers/{name}" for name in ("activations", "base", "embedding", "linear", "normalization")),
    *(f"mlx_lm/models/{name}" for name in ("base", "cache", "gated_delta", "gemma3_text", "llama", "qwen3_next")),
)
_VLM_CODE = (
    *(f"mlx_vlm/{name}" for name in ("generate/ar", "generate/common", "turboquant")),
    *(f"mlx_vlm/models/{name}" for name in ("base", "cache", "rope_utils", "qwen3_5/language")),
)

# Prefixes of variables. A fork comes too late to change those that the interpreter or an import has read.
_READ_AT_START = ("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "TMPDIR", "OPENBLAS_", "GRPC_")
_READ_BY_MODEL_LIBRARIES = ("HOME", "XDG_", "HF_")
_READ_ON_USE = ("AWS_", "MLX_HOSTFILE", "MLX_RANK")
_SET_IN_PASSING = {"GRPC_VERBOSITY", "LD_LIBRARY_PATH"}  # By the command line, and by importing OpenCV.
_FIRST_ENV = dict(os.environ)


def can_fork(imports, env):
    """Returns whether a process with this whole environment can be a fork of one that has these imports."""
    prefixes = _READ_AT_START + (_READ_BY_MODEL_LIBRARIES if MLX_LM[0] in imports else ())
    changed = {name for name, _ in env.items() ^ _FIRST_ENV.items()} - _SET_IN_PASSING
    return is_on and not any(name.startswith(prefixes) for name in changed)


def can_fork_with(imports, variables):
    """Returns whether a daemon, server or worker with these added variables can be a fork.

    Most variables rule it out, so that a test of how one is read gets a new process.
    """
    return all(name.startswith(_READ_ON_USE) for name in variables) and can_fork(imports, os.environ)


_PARENTS = (DAEMON, COMMAND_LINE, MLX_LM, MLX_VLM)
_SHARED_FOLDER = "FORKING_PARENTS"
"""The variable that tells pytest's workers where the parents' sockets are."""


@functools.cache
def _folder():
    folder = tempfile.mkdtemp(prefix="kvs-forks", dir="/tmp")
    atexit.register(shutil.rmtree, folder)
    return folder


@functools.cache
def _address(imports):
    """Returns the socket of a parent, which it starts unless that is shared."""
    name = str(_PARENTS.index(imports))
    if _SHARED_FOLDER in _FIRST_ENV:
        return os.path.join(_FIRST_ENV[_SHARED_FOLDER], name)
    env = _FIRST_ENV | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address := os.path.join(_folder(), name))
        listener.listen()
        warms = _SHARED_FOLDER in os.environ  # That pays only over a whole run.
        command = [sys.executable, __file__, name, str(listener.fileno()), *["warm"] * warms]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[listener.fileno()], env=env
        )
    atexit.register(process.communicate)  # It ends with its input. Waiting lets `time` count the CPU of its forks.
    return address


def share_parents():
    """Starts the parents, for all the workers that pytest is about to start."""
    os.environ[_SHARED_FOLDER] = _folder()
    for imports in _PARENTS:
        _address(imports)


class Fork(subprocess.Popen):
    """A Popen of a Python script, `python -m` or `python -c`. Of the options, the streams, `cwd` and `env` apply."""

    def __init__(self, command, imports, **options):
        self._imports = imports
        super().__init__(list(map(str, command)), **options)

    def _execute_child(self, command, _executable, _preexec_fn, _close_fds, _pass_fds, cwd, env, *others):
        """Replaces Popen's fork and exec. Popen has made the pipes, and goes on to manage them."""
        pipes = others[3:9]
        stdin, _, _, stdout, _, stderr = pipes
        streams = [number if given == -1 else given for number, given in enumerate((stdin, stdout, stderr))]
        request = json.dumps([command, os.path.abspath(cwd or "."), dict(os.environ if env is None else env)])
        self._news, self._reading = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), threading.Lock()
        self._news.connect(_address(self._imports))
        socket.send_fds(self._news, [request.encode()], streams)
        self._close_pipe_fds(*pipes)
        self.pid = int(self._news.recv(32))

    def _await_end(self, timeout):
        if self.returncode is None and self._reading.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            try:
                self._read_end(timeout)
            finally:
                self._reading.release()
        return self.returncode

    def _read_end(self, timeout):
        if self.returncode is None:  # Another thread may have read it.
            poller = select.poll()
            poller.register(self._news, select.POLLIN)
            if poller.poll(None if timeout is None else max(timeout, 0) * 1000):
                with self._news:
                    self.returncode = int(self._news.recv(32))

    def poll(self):
        return self._await_end(0)

    def wait(self, timeout=None):
        if self._await_end(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    _wait = wait  # Popen calls this after a KeyboardInterrupt.


def start(command, imports, log, env):
    """Starts a daemon or a server, with `env` added to its environment."""
    command, env = list(map(str, command)), env or {}
    options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": os.environ | env}
    return Fork(command, imports, **options) if can_fork_with(imports, env) else subprocess.Popen(command, **options)


def run(command, imports, fresh=False, input="", timeout=200, **options):
    """Runs a command to its end, and captures its output as text. With `fresh` it is never a fork."""
    is_forkable = options.keys() <= {"cwd", "env"} and can_fork(imports, options.get("env") or os.environ)
    if fresh or not is_forkable:
        command = list(map(str, command))
        return subprocess.run(command, input=input, timeout=timeout, capture_output=True, text=True, **options)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Fork(command, imports, text=True, **pipes, **options) as process:
        try:
            stdout, stderr = process.communicate(input, timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def _tell(news, number):
    with contextlib.suppress(ConnectionError):
        news.send(b"%d" % number)


def _await_request(listener):
    """Returns a request, in each new process. This one tells the test its pid, and later how it ended."""
    ended, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wakeup)
    children = {}
    while True:
        ready = select.select([sys.stdin, listener, ended], [], [])[0]
        if sys.stdin in ready:
            os._exit(0)
        if ended in ready:
            os.read(ended, 4096)
            while children and (end := os.waitpid(-1, os.WNOHANG))[0]:
                with children.pop(end[0]) as news:
                    _tell(news, os.waitstatus_to_exitcode(end[1]))
        if listener in ready:
            news = listener.accept()[0]
            request, streams, _, _ = socket.recv_fds(news, 1 << 20, 3)
            if not (pid := os.fork()):
                break
            for stream in streams:  # Or a pipe would stay open after the new process has closed it.
                os.close(stream)
            children[pid] = news
            _tell(news, pid)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for each in (listener, news, *children.values()):
        each.close()
    for standard, stream in enumerate(streams):
        os.dup2(stream, standard)
    for descriptor in (ended, wakeup, *streams):
        os.close(descriptor)
    return json.loads(request)


def _read_model_code(imports):
    """Fills the cache from which a model's identity is made. That would be half of each server's start."""
    from kvstore_client.identity import source

    libraries = pathlib.Path(sys.modules["mlx_lm"].__file__).parent.parent
    for pattern in _MODEL_CODE + _VLM_CODE * (imports == MLX_VLM):
        for path in libraries.glob(f"{pattern}.py"):
            for code in source._with_nested(compile(path.read_bytes(), str(path), "exec", dont_inherit=True)):
                if code.co_flags & inspect.CO_OPTIMIZED and "<" not in code.co_qualname:
                    source.read(code)


def _main():
    imports, listener = _PARENTS[int(sys.argv[1])], socket.socket(fileno=int(sys.argv[2]))
    del sys.path[0]
    gc.disable()  # Imports leave little garbage, and collections would take a fifth of their time.
    for name in imports:
        if importlib.util.find_spec(name.partition(".")[0]):  # Some come with an extra.
            importlib.import_module(name)
    if MLX_LM[0] in imports:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
        if "warm" in sys.argv:
            _read_model_code(imports)
    if imports != COMMAND_LINE:  # Its tests have a daemon that is paused, and wait for the limits.
        patience.lengthen_limits()
    assert len(os.listdir("/proc/self/task")) == 1, "a fork would lack the threads that these imports started"
    # Or each fork would copy the whole heap: in its first collection, and as it frees the modules at its exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(vars(each)) for each in list(sys.modules.values())]))
    gc.freeze()
    gc.enable()
    command, cwd, env = _await_request(listener)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    if command[1:2] == ["-m"]:
        sys.argv = command[2:]
        runpy.run_module(command[2], run_name="__main__", alter_sys=True)
    elif command[1:2] == ["-c"]:
        sys.argv = ["-c", *command[3:]]
        sys.path[:0] = ["", *filter(None, env.get("PYTHONPATH", "").split(os.pathsep))]
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(command[2], vars(main))
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _main()
