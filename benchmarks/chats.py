"""One long conversation, through `kvstore-cli serve` and `stream_generate`, beside mlx-lm's own."""

import json
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import filler
import tiny
from common import WARM_POOL_BYTES, Times, table, timed, tokens_for
from harness import Daemon, private_bytes, python
from servers import Server
from shapes import SHAPES

FIRST, GROWTH, TURNS, REPLY = 12_000, 200, 6, 8
FOUR_BITS = {"kv_bits": 4, "quantized_kv_start": 0}
LAYOUTS = {
    "plain": ({}, {}),
    "window": ({"ring_layers": 48}, {}),
    "hybrid": ({"recurrent_layers": 48}, {}),
    "4-bit": ({}, FOUR_BITS),
}
BUDGETS = ("--budget", "4G", "--disk-budget", "20G")


@contextmanager
def peak_growth(pid):
    """Yields a list whose one element becomes the most that the process grew by, sampled each millisecond."""
    before, peak, done = private_bytes(pid), [0], threading.Event()

    def sample():
        while not done.wait(0.001):
            peak[0] = max(peak[0], private_bytes(pid) - before)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield peak
    finally:
        done.set()
        sampler.join()


@contextmanager
def saved_model(**shape):
    with tempfile.TemporaryDirectory() as folder:
        yield (
            Path(folder, "model"),
            filler.save(Path(folder, "model"), tiny.characters(), pool_bytes=WARM_POOL_BYTES, **shape),
        )


def text_of(length, seed):
    return "".join(chr(ord("b") + token % 24) for token in tokens_for(length, seed))


def flags_of(settings):
    flags = [word for name, value in settings.items() for word in (f"--{name.replace('_', '-')}", value)]
    return ["--trust-remote-code", "--log-level", "WARNING", *flags]


def await_stored(daemon):
    """A real model would have taken long enough over a first prompt for the store to have caught up."""
    received = None
    while received != (received := daemon.stats()["bytes_received"]):
        daemon.flush()
        time.sleep(2)


class Chat:
    """An agent: each turn adds the reply and a tool's result. With `opener`, the history lacks the prompt's end."""

    def __init__(self, length=FIRST, opener=False):
        self.messages = [{"role": "user", "content": text_of(length, 0)}]
        self._options = {"chat_template_kwargs": {"opener": opener}, "max_tokens": REPLY}
        self.num_tokens = self.cached_tokens = 0

    def turn(self, server):
        seconds, (text, length, self.cached_tokens) = timed(lambda: server.chat(self.messages, **self._options))
        result = text_of(GROWTH, len(self.messages))
        self.messages += [{"role": "assistant", "content": text}, {"role": "tool", "content": result}]
        self.num_tokens = length + REPLY
        time.sleep(0.3)  # The tool runs.
        return seconds

    def first_turn(self, server, daemon):
        self.turn(server)
        await_stored(daemon)

    def later_turns(self, server, daemon):
        self.first_turn(server, daemon)
        return Times(self.turn(server) for _ in range(TURNS))


def warmed(server):
    server.chat([{"role": "user", "content": "Hello"}], max_tokens=1)
    return server


def _served(folder, args, settings, opener):
    """Stock's times and peak, ours, and our peak in the first turn after a restart."""
    results = []
    with Daemon(*BUDGETS) as daemon:
        for where in ({"stock": True}, {"address": daemon.address}):
            chat = Chat(opener=opener)
            with (
                Server(folder, *flags_of(settings), **where) as server,
                peak_growth(warmed(server).process.pid) as peak,
            ):
                times = chat.later_turns(server, daemon)
            results += [times, peak[0] / args.kv_bytes(chat.num_tokens, settings.get("kv_bits"))]
        with Server(folder, *flags_of(settings), **where) as server, peak_growth(warmed(server).process.pid) as peak:
            chat.turn(server)
            assert chat.cached_tokens > FIRST
    return [*results, peak[0] / args.kv_bytes(chat.num_tokens, settings.get("kv_bits"))]


def shapes():
    rows = []
    for name, (layers, heads, width, value_width) in SHAPES.items():
        with saved_model(plain_layers=layers, heads=heads, width=width, value_width=value_width) as (folder, args):
            stock, stock_peak, ours, peak, restarted = _served(folder, args, {}, opener=True)
        rows.append([name, stock, ours, *(f"{each:.2f}" for each in (stock_peak, peak, restarted))])
    header = ["Shape", "mlx_lm.server, ms", "kvstore-cli serve", "Stock's peak over KV", "Ours", "After its restart"]
    table("A later turn on other shapes", header, rows)


WORKER = """
import json, sys, time, mlx_lm, numpy as np
from mlx_lm.models.cache import make_prompt_cache
from kvstore_client import Client
folder, address, settings, first, growth, turns, reply = map(json.loads, sys.argv[1:])
model, tokenizer = mlx_lm.load(folder, trust_remote_code=True)
store = address and Client(address).for_model(model, **settings)
def answer(history, new, cache):
    if store:
        return [each.token for each in store.stream_generate(tokenizer, history, reply)]
    return [each.token for each in mlx_lm.stream_generate(model, tokenizer, new, reply, prompt_cache=cache, **settings)]
answer([5], [5], make_prompt_cache(model))
print(flush=True)
input()
history, cache, seconds = np.zeros(0, int), make_prompt_cache(model), []
for turn in range(turns + 1):
    new = np.random.default_rng(turn).integers(3, 96, growth if turn else first)
    history, started = np.append(history, new), time.perf_counter()
    history = np.append(history, answer(history, new.tolist(), cache))
    seconds.append(time.perf_counter() - started)
    time.sleep(0.3)
print(json.dumps([seconds[1:], len(history)]), flush=True)
input()
"""


def _generated(folder, args, settings, address, first=FIRST, turns=TURNS):
    """The times of the later turns, and the peak over the KV."""
    arguments = [str(folder), address, settings, first, GROWTH, turns, REPLY]
    with python(WORKER, *map(json.dumps, arguments)) as worker:
        worker.stdout.readline()
        with peak_growth(worker.pid) as peak:
            print(file=worker.stdin, flush=True)
            seconds, num_tokens = json.loads(worker.stdout.readline())
        print(file=worker.stdin, flush=True)
    return Times(seconds), peak[0] / args.kv_bytes(num_tokens, settings.get("kv_bits"))


def generate():
    rows = []
    for name, (shape, settings) in LAYOUTS.items():
        with saved_model(**shape) as (folder, args), Daemon(*BUDGETS) as daemon:
            theirs, ours = (_generated(folder, args, settings, address) for address in (None, daemon.address))
            _, restarted = _generated(folder, args, settings, daemon.address, turns=0)
            rows.append([name, theirs[0], ours[0], *(f"{each:.2f}" for each in (theirs[1], ours[1], restarted))])
    header = ["Layout", "mlx-lm, ms a turn", "kvstore", "mlx-lm, peak over KV", "kvstore", "After a restart"]
    table("The same chat through stream_generate, beside mlx-lm's on one cache", header, rows)
