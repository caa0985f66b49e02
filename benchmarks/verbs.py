"""Each verb on a store of the usual size, and on one ten times as large."""

import itertools
import time

import numpy as np
from mlx_lm.models import cache as lm

from common import MIB, interleave, plain_layer, table, timed, tokens_for
from harness import Daemon
from kvstore_client import StorePromptCache

SALTS, PROMPTS, PINNED_BLOCKS = 250, 500, 3200
SYSTEM = tokens_for(300)


def narrow(length):
    return [plain_layer(0, length, heads=1, width=2)]


def narrow_hybrid(length):
    state = lm.ArraysCache(1)
    state[0] = narrow(4)[0].keys
    return [state, *narrow(length)]


def sibling(seed):
    return np.append(SYSTEM, tokens_for(100, seed + 1))


class Filled:
    """A daemon that has one model under many salts, and another with many prompts behind one system prompt."""

    def __init__(self, daemon, scale):
        self.daemon, self.scale, self.client = daemon, scale, daemon.client(timeout=60)
        self.chats, self.cache = self.client.for_id("chats"), narrow_hybrid(400)
        self.seeds, self.stored = itertools.count(), []
        self.turns, self.history = StorePromptCache(self.client.for_id, max_size=0), SYSTEM
        for _ in range(PROMPTS * scale):
            self.put()
        self.fill_salts()

    def fill_salts(self):
        for salt in range(SALTS * self.scale):
            self.client.for_id("salted", salt=str(salt)).put(sibling(0), self.cache)
        assert self.client.flush()

    def put(self):
        self.stored.append(sibling(next(self.seeds)))
        assert self.chats.put(self.stored[-1], self.cache)

    def put_and_flush(self):
        self.put()
        assert self.client.flush()

    def get(self):
        assert self.chats.get(np.append(self.stored[-1], 1)).length == 400

    def lookup(self):
        assert self.chats.lookup(self.stored[-1]).longest == 400

    def chat_turn(self):
        self.history = np.append(self.history, tokens_for(5, 10**6 + len(self.history)))
        for tokens, kind in ((self.history, "user"), (np.append(self.history, [1, 2]), "assistant")):
            self.turns.insert_cache("chats", tokens, narrow_hybrid(len(tokens)), cache_type=kind)
        assert self.client.flush()

    def pin_and_unpin(self):
        assert self.chats.pin(self.stored[-1]) == self.chats.unpin(self.stored[-1]) > 0

    def stats(self):
        assert len(self.client.stats()["models"]) == 2

    def ls(self):
        assert self.daemon.cli("ls", "salted", "--json").returncode == 0

    def check(self):
        assert self.daemon.check() == []


def _row(name, times):
    usual, large = times.values()
    return [name, usual, large, f"{large.median / usual.median:.1f}"]


def _beside_pins():
    """A put that must evict, where the oldest records of both tiers are pinned."""
    flags = ("--budget", "1100M", "--disk-budget", "1100M")
    with Daemon(*flags) as few, Daemon(*flags) as many:
        cache, seeds, contenders = [plain_layer(0, 4096)], itertools.count(1), {}
        for daemon, blocks in ((few, PINNED_BLOCKS), (many, 10 * PINNED_BLOCKS)):
            pinned, store = daemon.store("pinned", timeout=60), daemon.store()
            for seed in range(blocks // 3200):
                assert pinned.put(tokens_for(3200 * 256, seed), narrow(3200 * 256))
            assert pinned.pin()

            def put(daemon=daemon, store=store):
                started = time.perf_counter()
                assert store.put(tokens_for(4096, next(seeds)), cache) and daemon.flush()
                return time.perf_counter() - started

            while min(daemon.stats()[tier]["evictions"] for tier in ("ram", "ssd")) == 0:
                put()
            contenders[daemon] = put
        return _row(f"Put and flush {4096 * 4096 // MIB} MiB in a full store", interleave(contenders, rounds=31))


def verbs():
    with Daemon() as few, Daemon() as many:
        stores, rows = [Filled(few, 1), Filled(many, 10)], []
        for verb in ("get", "lookup", "put", "put_and_flush", "chat_turn", "pin_and_unpin", "stats"):
            contenders = {store: lambda call=getattr(store, verb): timed(call)[0] for store in stores}  # noqa: B008
            rows.append(_row(verb.replace("_", " ").capitalize(), interleave(contenders, rounds=21)))
        for name, verb in (("`kvstore-cli ls` of the salted model", Filled.ls), ("Check", Filled.check)):
            contenders = {store: lambda store=store, verb=verb: timed(lambda: verb(store))[0] for store in stores}
            rows.append(_row(name, interleave(contenders, rounds=3, warmups=0)))
    rows.append(_beside_pins())
    table("Each verb as the store grows, in ms", ["", "Usual size", "Ten times that", "Ratio"], rows)
