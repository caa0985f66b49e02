"""Replays a coding agent's conversations through stream_generate, and counts tokens and bytes.

Three conversations of 33 turns share their first 10,000 tokens, and grow from 12,000 tokens by 2,242
a turn, on two workers. Each turn drops the last prompt's final 4 tokens. One conversation is edited at
turn 10, one prefill is cancelled at turn 15, and the daemon restarts at turn 20.
"""

import contextlib

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models import cache as lm

import tiny
from common import MIB, table, tokens_for
from harness import Daemon

SYSTEM, FIRST, GROWTH, TURNS, REPLY = 10_000, 12_000, 2242, 33, 16
OPENER = [1, 2, 3, 4]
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
        logits = (mx.arange(128) == 65).astype(mx.float32)[None, None]
        return mx.depends(logits, [layer.state[0] if hasattr(layer, "keys") else layer[0] for layer in cache])


class Cancelled(Exception):
    pass


def _common(a, b):
    size = min(len(a), len(b))
    return int(np.argmax(np.append(a[:size] != b[:size], True)))


def _replay(layout):
    model, seen = Filler(layout), []
    totals = dict.fromkeys(("possible", "reused", "distinct", "written", "turns", "intervals"), 0)

    def turn(store, prompt, cancel=False):
        known = max((_common(prompt, each) for each in seen), default=0)
        positions = []

        def progress(done, total):
            positions.append(done)
            if cancel and len(positions) == 2:
                raise Cancelled

        with contextlib.suppress(Cancelled):
            list(store.stream_generate(tiny.tokenizer(), prompt, REPLY, prompt_progress_callback=progress))
        seen.append(prompt[: positions[-1]] if cancel else np.append(prompt, [65] * REPLY))
        totals["possible"] += min(known, len(prompt) - 1)
        totals["reused"] += positions[0]
        totals["distinct"] += len(seen[-1]) - known
        totals["turns"] += 1
        totals["intervals"] += (len(prompt) - positions[0]) // 8192
        daemon.flush()  # An agent pauses between turns, so everything reaches the disk.

    with Daemon("--budget", "512M", "--disk-budget", "8G") as daemon:
        workers = [daemon.client().for_model(model) for _ in range(2)]
        histories = [np.append(tokens_for(SYSTEM), tokens_for(FIRST - SYSTEM, chat)) for chat in (1, 2, 3)]
        for number in range(TURNS):
            if number == 20:
                totals["written"] += daemon.stats()["bytes_written"]
                daemon.restart()
            for chat in range(3):
                if (number, chat) == (10, 0):
                    histories[chat][len(histories[chat]) * 2 // 3] += 1
                prompt, store = np.append(histories[chat], OPENER), workers[(number + chat) % 2]
                if (number, chat) == (15, 1):
                    turn(store, prompt, cancel=True)
                turn(store, prompt)
                histories[chat] = np.append(histories[chat], tokens_for(GROWTH, 100 + number * 3 + chat))
        totals["written"] += daemon.stats()["bytes_written"]
    return totals


def agent(_):
    rows = []
    for name, layout in LAYOUTS.items():
        plain_bytes, _, window_bytes, state_bytes = layout
        totals = _replay(layout)
        distinct = totals["distinct"] * (plain_bytes + window_bytes)
        checkpoints = (2 * totals["turns"] + totals["intervals"]) * state_bytes
        sizes = [f"{size / MIB:.0f}" for size in (totals["written"], distinct, checkpoints)]
        rows.append(
            [
                name,
                f"{totals['reused'] / totals['possible']:.2%}",
                *sizes,
                f"{(totals['written'] - checkpoints) / distinct:.3f}",
            ]
        )
    header = [
        "Layout",
        "Reused, of a perfect cache",
        "MiB written",
        "MiB of distinct rows",
        "MiB of checkpoints allowed",
        "Written less those, over distinct",
    ]
    table("The agent workload, at 1/256 of the widths", header, rows)
