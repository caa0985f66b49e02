"""Starts processes as forks of one that has done their imports, which are most of a short test's time.

Each is still a process of its own, which runs the real entry point. Benchmarks do not use this, and nor does a Mac,
where a fork cannot use Metal. A fork has its parent's command line and modules: a test of either needs a new process.
"""

import atexit
import contextlib
import functools
import gc
import importlib.util
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import types

is_on = False
"""The tests turn it on."""

# What a parent imports. Each set costs one more parent.
DAEMON = ("kvstored.listeners", "click")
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
)
MLX_VLM = (*MLX_LM, "mlx_vlm.server", "cv2")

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


@functools.cache
def _parent(imports):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    env = _FIRST_ENV | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"}
    with theirs:
        command = [sys.executable, "-P", __file__, *imports]
        process = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=env)
    atexit.register(_end_parent, ours, process)
    return ours


def _end_parent(requests, process):
    """Ends a parent and waits for it, so that `time` counts the CPU of its forks."""
    requests.shutdown(socket.SHUT_RDWR)
    process.wait()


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
        self._news, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(_parent(self._imports), [request.encode()], [theirs.fileno(), *streams])
        self._close_pipe_fds(*pipes)
        self.pid = int(self._news.recv(32))

    def _await_end(self, timeout):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._news, select.POLLIN)
            if poller.poll(None if timeout is None else max(timeout, 0) * 1000):
                with self._news:
                    self.returncode = int(self._news.recv(32))
        return self.returncode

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


def _reap(*_):
    """Collects ended children. Ignoring SIGCHLD would too, but would drop their CPU time."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _await_request():
    """Returns a request, in each new process. One between it and this waits for it, and tells the test how it ended."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, _reap)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    news, *streams = descriptors
    if pid := os.fork():
        for stream in streams:  # Or a pipe would stay open after the new process has closed it.
            os.close(stream)
        with contextlib.suppress(BrokenPipeError):
            os.write(news, b"%d" % pid)
            os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    for standard, stream in enumerate(streams):
        os.dup2(stream, standard)
    for descriptor in descriptors:
        os.close(descriptor)
    return json.loads(request)


def _main():
    if MLX_LM[0] in sys.argv:
        # MLX wakes a thread of its own for each operation. On busy cores each wake-up would preempt the caller, which
        # costs a third of a tiny model's time. Tests and daemons keep the usual policy: some count on prompt wake-ups.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.disable()  # Imports leave little garbage, and collections would take a fifth of their time.
    for name in sys.argv[1:]:
        if importlib.util.find_spec(name.partition(".")[0]):  # Some come with an extra.
            importlib.import_module(name)
    assert len(os.listdir("/proc/self/task")) == 1, "a fork would lack the threads that these imports started"
    gc.freeze()  # Or each fork's first collection would copy the whole heap.
    gc.enable()
    command, cwd, env = _await_request()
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
