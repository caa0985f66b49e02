"""What a live chat costs the whole machine, and what the daemon's thrift costs a worker that restarts."""

import itertools
import json
import threading
import time
from contextlib import ExitStack

from chats import BUDGETS, FIRST, GROWTH, LAYOUTS, TURNS, Chat, flags_of, saved_model, warmed
from common import interleave, table
from harness import Daemon, private_bytes, python
from release import release_env
from servers import Server

_REST_SECONDS = 4
_TOKENS_PER_SECOND = 2000  # Without arithmetic, a prefill would outrun any SSD.


class _Meter:
    """Samples how much a worker and its daemon have grown together. Shared segments count once, as the daemon's."""

    def __init__(self, pid, daemon, idle_daemon_bytes):
        self._now = lambda: private_bytes(pid) + daemon.memory_bytes()
        self._before, self.peak, self._done = private_bytes(pid) + idle_daemon_bytes, 0, threading.Event()
        self._thread = threading.Thread(target=self._sample)

    def growth(self):
        return self._now() - self._before

    def _sample(self):
        while not self._done.wait(0.005):
            self.peak = max(self.peak, self.growth())

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()


def _footprint(env, folder, args, settings):
    """The peak over the whole chat, and what is held at rest after it; each over the chat's KV."""
    chat = Chat(opener=True)  # It leaves more behind than one whose replies are kept.
    with (
        Daemon(*BUDGETS, env=env) as daemon,
        Server(folder, *flags_of(settings), address=daemon.address, env=env) as server,
        _Meter(warmed(server).process.pid, daemon, daemon.memory_bytes()) as meter,
    ):
        for _ in range(1 + TURNS):
            chat.turn(server)
        time.sleep(_REST_SECONDS)
        kv = args.kv_bytes(chat.num_tokens, settings.get("kv_bits"))
        return meter.peak / kv, meter.growth() / kv


def together():
    rows = []
    for name, (shape, settings) in LAYOUTS.items():
        with saved_model(**shape, tokens_per_second=_TOKENS_PER_SECOND) as (folder, args):
            release, now = (_footprint(env, folder, args, settings) for env in (release_env(), None))
        rows.append([name, *(f"{each:.2f}" for each in (*release, *now))])
    header = ["Layout", "The release, peak", "At rest", "Now, peak", "At rest"]
    table("Server and daemon together, over the KV of a 12,000-token chat", header, rows)


WORKER = """
import json, sys, time, mlx_lm, numpy as np
from kvstore_client import Client
folder, address, settings, length = map(json.loads, sys.argv[1:])
model, tokenizer = mlx_lm.load(folder, trust_remote_code=True)
print("loaded", flush=True)
client = Client(address)
store, started = client.for_model(model, **settings), time.perf_counter()
responses = store.stream_generate(tokenizer, np.random.default_rng(0).integers(3, 96, length), 1)
cached = next(responses).cached_tokens
seconds = time.perf_counter() - started
list(responses)
client.flush()
print(json.dumps([seconds, cached]), flush=True)
input()
"""


class _Workers:
    """One chat, each turn of which is answered by a new process that asks as soon as it can."""

    def __init__(self, env, folder, daemon, settings):
        self._env, self._arguments = env or {}, [str(folder), daemon.address, settings]
        self._daemon, self._idle_daemon_bytes, self.length = daemon, daemon.memory_bytes(), 0
        self._lengths, self._worker = itertools.count(FIRST, GROWTH), None

    def _replace(self):
        self.kill()
        self.length = next(self._lengths)
        self._worker = python(WORKER, *map(json.dumps, [*self._arguments, self.length]), env=self._env, fresh=True)
        assert self._worker.stdout.readline() == "loaded\n"

    def _await_answer(self):
        seconds, cached = json.loads(self._worker.stdout.readline())
        assert self.length == FIRST or cached >= self.length - 2 * GROWTH
        time.sleep(1)  # With the other contender's turn, long enough for the daemon to give its memory back.
        return seconds

    def turn(self):
        """Kills the last worker, and returns the next one's seconds to its first token."""
        self._replace()
        return self._await_answer()

    def peak_of_a_turn(self):
        """Returns the most that the next worker and the daemon take together. Sampling would slow a timed turn."""
        self._replace()
        with _Meter(self._worker.pid, self._daemon, self._idle_daemon_bytes) as meter:
            self._await_answer()
        return meter.peak

    def kill(self):
        if self._worker:
            self._worker.kill()
            self._worker.communicate()


def restarts():
    rows = []
    for name, (shape, settings) in LAYOUTS.items():
        with saved_model(**shape) as (folder, args), ExitStack() as stack:
            contenders = {}
            for env in (release_env(), None):
                workers = _Workers(env, folder, stack.enter_context(Daemon(*BUDGETS, env=env)), settings)
                stack.callback(workers.kill)
                contenders[workers] = workers.turn
            release, now = interleave(contenders, rounds=5, warmups=1).values()
            bits = settings.get("kv_bits")
            peaks = [f"{each.peak_of_a_turn() / args.kv_bytes(each.length, bits):.2f}" for each in contenders]
        rows.append([name, release, now, f"{now.median / release.median:.2f}", *peaks])
    header = ["Layout", "The release", "Now", "Now over the release", "The release's peak over the KV", "Now"]
    table("The first token of a chat's next turn, in a worker that replaces a killed one, in ms", header, rows)
