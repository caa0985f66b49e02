"""vllm-mlx with its prefix cache on the store. It takes the arguments of `vllm-mlx`."""

from vllm_mlx import scheduler
from vllm_mlx.memory_cache import MemoryAwarePrefixCache

from kvstore_client import Client, StorePromptCache


class StoredPrefixCache(MemoryAwarePrefixCache):
    """The base class keeps no entries. It is there for the counters and settings that the scheduler reads."""

    def __init__(self, model, config=None):
        super().__init__(model, config)
        store = Client().for_model(model)
        self._caches = StorePromptCache(lambda _: store)

    def fetch(self, tokens):
        cache, rest = self._caches.fetch_nearest_cache("model", tokens)
        self._last_match_type = "prefix" if cache else "miss"
        self._stats.hits += bool(cache)
        self._stats.misses += not cache
        self._stats.tokens_saved += len(tokens) - len(rest)
        return cache, rest

    def store(self, tokens, cache, evict_prefixes=True):
        self._caches.insert_cache("model", tokens, cache)
        return True

    def clear(self):
        self._caches.trim_to(n_sequences=0)


scheduler.MemoryAwarePrefixCache = StoredPrefixCache

if __name__ == "__main__":
    from vllm_mlx.cli import main

    main()
