"""vllm-mlx with its prefix cache on the store. It takes the arguments of `vllm-mlx`."""

from vllm_mlx import scheduler
from vllm_mlx.memory_cache import MemoryAwarePrefixCache

from kvstore_client import Client, StorePromptCache


class StoredPrefixCache(MemoryAwarePrefixCache):
    """Keeps the scheduler's caches in the store.

    The base class keeps no entries. It is there for the counters and settings that the scheduler reads.
    """

    def __init__(self, model, config=None):
        super().__init__(model, config)
        store = Client().for_model(model)
        self._caches = StorePromptCache(lambda _: store)
        self.running_requests = {}

    def fetch(self, tokens):
        cache, rest = self._caches.fetch_nearest_cache("model", tokens)
        self._last_match_type = "prefix" if cache else "miss"
        self._stats.hits += bool(cache)
        self._stats.misses += not cache
        self._stats.tokens_saved += len(tokens) - len(rest)
        return cache, rest

    def store(self, tokens, cache, evict_prefixes=True):
        if self._may_hold_padding(tokens):
            return False
        self._caches.insert_cache("model", tokens, cache)
        return True

    def _may_hold_padding(self, tokens):
        """Returns True if these tokens may be a padded request's. The scheduler does not say whose cache it stores."""
        for request in self.running_requests.values():
            if getattr(request, "was_padded", False):
                known = [*request.prompt_token_ids, *request.output_token_ids]  # It may lack the latest token.
                if known[: len(tokens)] == list(tokens[: len(known)]):
                    return True
        return False

    def clear(self):
        self._caches.trim_to(n_sequences=0)


def create_batch_generator(self, sampling_params):
    """Returns the scheduler's batch generator, made to mark each request whose prompt it pads.

    mlx-lm pads a prefill step on the right, to its longest prompt. That can spoil recurrent state, windows, and
    rotations that depend on where the step ends, and the cache shows no sign of it afterwards.
    """
    generator = create_stock_batch_generator(self, sampling_params)
    if not isinstance(self.memory_aware_cache, StoredPrefixCache):
        return generator
    self.memory_aware_cache.running_requests = self.running
    batch = generator._prompt_batch
    prefill = batch.prompt

    def mark_and_prefill(steps):
        longest = max(map(len, steps), default=0)
        for uid, step in zip(batch.uids, steps, strict=True):
            request = self.running.get(self.uid_to_request_id.get(uid))
            if request is not None and len(step) < longest:
                request.was_padded = True
        prefill(steps)

    batch.prompt = mark_and_prefill
    return generator


create_stock_batch_generator = scheduler.Scheduler._create_batch_generator
scheduler.Scheduler._create_batch_generator = create_batch_generator
scheduler.MemoryAwarePrefixCache = StoredPrefixCache

if __name__ == "__main__":
    from vllm_mlx.cli import main

    main()
