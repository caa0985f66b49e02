"""Starts daemons and servers as forks of a process that has done their imports, which are most of a short test's time.

Each is still a process of its own, which runs the real entry point. Benchmarks do not use this, and nor does a Mac,
where a fork cannot use Metal.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys

is_on = False
"""The tests turn it on."""


@functools.cache
def _parent(imports):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "GRPC_VERBOSITY": "NONE"}
    with theirs:
        subprocess.Popen([sys.executable, "-P", __file__, *imports], stdin=theirs, env=env)
    atexit.register(ours.close)
    return ours


class _Fork:
    """What the tests use of a Popen."""

    def __init__(self, command, imports, log, env):
        self.args, self.returncode = command, None
        self._news, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(_parent(imports), [json.dumps([command, env]).encode()], [theirs.fileno(), log.fileno()])
        self.pid = int(self._news.recv(32))

    def _await_end(self, timeout):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._news, select.POLLIN)
            if poller.poll(None if timeout is None else timeout * 1000):
                with self._news:
                    self.returncode = int(self._news.recv(32))
        return self.returncode

    def poll(self):
        return self._await_end(0)

    def wait(self, timeout=None):
        if self._await_end(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def start(command, imports, log, env):
    """`command` is a script or `python -m`, with arguments. With an `env`, which imports may read, it is no fork."""
    command = list(map(str, command))
    if is_on and not env:
        return _Fork(command, imports, log, dict(os.environ))
    return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {}))


def _await_request():
    """Returns in each new process. One between it and this waits for it, and tells the test how it ended."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 2)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            break
        for descriptor in descriptors:
            os.close(descriptor)
    requests.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    news, log = descriptors
    if pid := os.fork():
        with contextlib.suppress(BrokenPipeError):
            os.write(news, b"%d" % pid)
            os.write(news, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    nothing = os.open(os.devnull, os.O_RDONLY)
    for standard, source in enumerate((nothing, log, log)):
        os.dup2(source, standard)
    for descriptor in (nothing, news, log):
        os.close(descriptor)
    return json.loads(request)


def _main():
    for name in sys.argv[1:]:
        importlib.import_module(name)
    assert len(os.listdir("/proc/self/task")) == 1, "a fork would lack the threads that these imports started"
    gc.freeze()  # Or each fork's first collection would copy the whole heap.
    command, env = _await_request()
    os.environ.clear()
    os.environ.update(env)
    if command[1] == "-m":
        sys.argv = command[2:]
        runpy.run_module(command[2], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _main()
