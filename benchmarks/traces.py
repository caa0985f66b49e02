"""Replays traces of coding agents through stream_generate, and counts the tokens computed and the bytes written.

It takes a folder of JSON files, each with `tool_tokens`, `system_tokens` and `requests`. A request has `t`, in seconds,
and `hash_ids`, one for each 64 tokens. docs/benchmarks.md has the method, and says where to get such files.
"""

import argparse
import copy
import json
import sys
from collections import Counter
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import psutil
from mlx_lm.models import cache as lm
from mlx_lm.tokenizer_utils import TokenizerWrapper

import tiny
from common import MIB, OUTPUT, table
from harness import Daemon

HASH_TOKENS, SECONDS_BETWEEN_FILES, REPLY_TOKENS = 64, 600, 4
OPENER, LETTER = [1, 2, 3, 4], 65
# The traces have no text. This template's marks are put where they say that their tools and system prompt end.
END_OF_TOOLS, END_OF_SYSTEM = 5, 6
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\5{% endfor %}"
    "{% for m in messages %}{% if m.role == 'user' %}\6{{ m.content }}\1\2\3\4{% else %}{{ m.content }}{% endif %}"
    "{% endfor %}"
)
RAM_BYTES, DISK_BYTES = 64 * MIB, 400 * MIB
# Bytes of plain rows a token, the window, bytes of window rows a token, bytes of state: each model's, over 256.
LAYOUTS = {
    "Qwen3-Coder-30B": (384, 0, 0, 0),
    "Qwen3.6-27B": (256, 0, 0, 150 * MIB // 256),
    "Gemma 4 31B": (320, 1024, 3200, 0),
    "gpt-oss-120b": (144, 128, 144, 0),
}


class Filler(nn.Module):
    """It has a model's caches and none of its arithmetic, which would take days on a CPU."""

    def __init__(self, layout):
        super().__init__()
        self.plain_bytes, self.window, self.window_bytes, self.state_bytes = layout

    def make_cache(self):
        rings = [lm.RotatingKVCache(self.window)] if self.window else []
        return [lm.KVCache(), *rings, *([lm.ArraysCache(1)] if self.state_bytes else [])]

    @staticmethod
    def _noise(seeds, num_bytes):
        """Incompressible, so that bytes written count rows."""
        mixed = (seeds[..., None] + 1) * (mx.arange(num_bytes // 4, dtype=mx.uint32) * 2 + 1) * 1640531527
        return (mixed ^ (mixed >> 15)) * 668265263

    def __call__(self, inputs, cache):
        seeds = (inputs * 31 + mx.arange(inputs.shape[1]) + cache[0].offset).astype(mx.uint32)
        for layer in cache:
            if isinstance(layer, lm.ArraysCache):
                layer[0] = self._noise(seeds[:, -1], self.state_bytes)
            else:
                rows = self._noise(seeds[None], (self.plain_bytes if layer is cache[0] else self.window_bytes) // 2)
                layer.update_and_fetch(rows, rows + 1)
        logits = (mx.arange(128) == LETTER).astype(mx.float32)[None, None]
        return mx.depends(logits, [layer.state[0] if hasattr(layer, "keys") else layer[0] for layer in cache])


class Traces:
    """The requests of a folder in order of time, each as the numbers of its blocks."""

    def __init__(self, folder):
        numbers, timed, marks = {}, [], {}
        for index, path in enumerate(sorted(Path(folder).glob("*.json"))):
            trace = json.loads(path.read_text())
            tools, system = trace.get("tool_tokens", 0), trace.get("system_tokens", 0)
            ends = {tools // HASH_TOKENS: END_OF_TOOLS, (tools + system) // HASH_TOKENS: END_OF_SYSTEM}
            for request in trace["requests"]:
                if request.get("hash_ids"):
                    blocks = [numbers.setdefault((index, each), len(numbers)) for each in request["hash_ids"]]
                    timed.append((index * SECONDS_BETWEEN_FILES + request["t"], blocks))
                    marks |= {blocks[count - 1]: mark for count, mark in ends.items() if 0 < count <= len(blocks)}
        if not timed:
            sys.exit(f"{folder} has no traces")
        self.requests = [blocks for _, blocks in sorted(timed, key=lambda each: each[0])]
        self._tokens = np.random.default_rng(0).integers(200, 150_000, (len(numbers), HASH_TOKENS))
        self._tokens[list(marks), -1] = list(marks.values())
        self.fewest = self._fewest()

    def _fewest(self):
        """The tokens that an unlimited, perfect cache would leave to compute."""
        tree, count = {}, 0
        for blocks in self.requests:
            node = tree
            for block in blocks:
                count += 0 if block in node else HASH_TOKENS
                node = node.setdefault(block, {})
            count += 1 if "opener" in node else len(OPENER)
            node["opener"] = {}
        return count

    def prompts(self):
        return (np.append(self._tokens[blocks], OPENER) for blocks in self.requests)


def replay(daemon, traces, model, salt=None):
    totals, characters = Counter(), tiny.characters()
    characters.chat_template = TEMPLATE
    tokenizer = TokenizerWrapper(characters)

    def count_writes(sign):
        totals["written"] += sign * daemon.stats()["bytes_written"]
        if sys.platform == "linux":
            # Not write_bytes, which counts up to 2 MiB of the page cache for each page that is changed in it.
            totals["by the system"] += sign * psutil.Process(daemon.process.pid).io_counters().write_chars

    count_writes(-1)
    with daemon.client() as client:
        store = client.for_model(model, salt=salt)
        for index, prompt in enumerate(traces.prompts()):
            if index == len(traces.requests) // 2:
                assert client.flush()
                count_writes(+1)
                client.close()  # The worker restarts too.
                daemon.restart()
            first, *_ = store.stream_generate(tokenizer, prompt, REPLY_TOKENS)
            totals["computed"] += len(prompt) - first.cached_tokens
        assert client.flush()
    count_writes(+1)
    return totals


def replay_on_stock(traces, model, max_bytes):
    """mlx-lm's LRUPromptCache in the same RAM, given what its server inserts: before the opener, and the reply."""
    stock, computed = lm.LRUPromptCache(max_size=10**6, max_bytes=max_bytes), 0
    for prompt in traces.prompts():
        tokens = prompt.tolist()
        cache, rest = stock.fetch_nearest_cache("model", tokens)
        cache, computed = cache or model.make_cache(), computed + len(rest)
        done = len(tokens) - len(rest)
        for held, kind in ((tokens[: -len(OPENER)], "user"), ([*tokens, *[LETTER] * REPLY_TOKENS], "assistant")):
            if done < len(held):
                for start in [*range(done, len(held) - 1, 2048), len(held) - 1]:  # One token last, as rings are kept.
                    end = min(start + 2048, len(held) - 1) if start < len(held) - 1 else len(held)
                    mx.eval(model(mx.array([held[start:end]]), cache))
                stock.insert_cache("model", held, copy.deepcopy(cache), cache_type=kind)
                done = len(held)
    return computed


def measure(traces, name, runs, width):
    """The figures by their columns' names."""
    plain_bytes, window, window_bytes, state_bytes = LAYOUTS[name]
    model = Filler((plain_bytes * width, window, window_bytes * width, state_bytes * width))
    row_bytes, figures = traces.fewest * model.plain_bytes, {"Layout": name}

    def note(suffix, totals):
        figures[f"Computed{suffix}"] = f"{totals['computed'] / traces.fewest:.3f}"
        for column, key in (("Written", "written"), ("System's count", "by the system")):
            if key in totals:
                figures[f"{column}{suffix}"] = f"{totals[key] / row_bytes:.2f}"

    with Daemon("--budget", RAM_BYTES * width, "--disk-budget", DISK_BYTES * width) as daemon:
        note("", replay(daemon, traces, model))
        if "full" in runs:
            note(", full store", replay(daemon, traces, model, salt="again"))
    if "quarter" in runs:
        with Daemon("--budget", RAM_BYTES * width, "--disk-budget", DISK_BYTES * width // 4) as daemon:
            note(", quarter disk", {"computed": replay(daemon, traces, model)["computed"]})
    if "stock" in runs:
        note(", LRUPromptCache", {"computed": replay_on_stock(traces, model, RAM_BYTES * width)})
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--layout", choices=LAYOUTS, action="append", help="By default, all.")
    further = ["full", "quarter", "stock"]
    parser.add_argument("--runs", nargs="*", choices=further, default=further, help="Besides that on an empty store.")
    parser.add_argument("--width", type=int, default=1, help="Of the models and the budgets, in 256ths. Default: 1.")
    given = parser.parse_args()
    OUTPUT.mkdir(parents=True, exist_ok=True)
    loaded = Traces(given.folder)
    rows = [measure(loaded, name, given.runs, given.width) for name in given.layout or LAYOUTS]
    title = f"{len(loaded.requests):,} requests, with {loaded.fewest:,} tokens to compute at the fewest"
    table(title, list(rows[0]), [row.values() for row in rows])
