"""Runs mlx-lm's own server on the store. All that touches that server's internals is in this file."""

import functools
import inspect
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx_lm
from mlx_lm import server
from mlx_lm.models import cache as lm

from kvstore.errors import InvalidInput
from kvstore.limits import MAX_TEXT_CHARS
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.batching import make_batchable
from kvstore_client.checkpoints import Stop, opener_start, plan_stops
from kvstore_client.client import Client
from kvstore_client.generation import SETTING_NAMES, Turn
from kvstore_client.prompt_cache import StorePromptCache
from kvstore_client.store import ModelStore
from kvstore_client.tokens import Tokens, as_tokens

log = logging.getLogger("kvstore_client")

# What this file calls, overrides or replaces, with the parameters that it expects.
_SEAMS = {
    "ResponseGenerator.__init__": ["self", "model_provider", "prompt_cache"],
    "ResponseGenerator._tokenize": ["self", "tokenizer", "request", "args"],
    "ResponseGenerator._is_batchable": ["self", "args"],
    "ResponseGenerator._serve_single": ["self", "request", "stream"],
    "ResponseGenerator.generate": ["self", "request", "generation_args", "progress_callback"],
    "APIHandler.handle_completion": ["self", "request", "stop_words"],
    "APIHandler.validate_model_parameters": ["self"],
    "ModelProvider.load": ["self", "model_path", "adapter_path", "draft_model_path"],
    "_run_http_server": ["host", "port", "response_generator", "server_class", "handler_class"],
    "_make_vision": ["prompt", "urls", "pixel_values", "token_id"],
    "stream_generate": ["model", "tokenizer", "prompt", "max_tokens", "draft_model", "stream", "kwargs"],
}


def check_version() -> None:
    for name, parameters in _SEAMS.items():
        found: Any = server
        for step in name.split("."):
            found = getattr(found, step, None)
        if found is None or list(inspect.signature(found).parameters) != parameters:
            raise InvalidInput(
                f"`serve` does not fit mlx-lm {mlx_lm.__version__}, whose server has another {name}; "
                "it is written for 0.32.2: pip install mlx-lm==0.32.2"
            )


@dataclass
class _Job:
    """One request, from its tokens to its last save."""

    store: ModelStore
    prompt: list[int]
    tokens: Tokens
    opener: int
    system_end: int
    segments: list[list[int]]
    segment_types: list[str]
    cached_tokens: int = 0
    turn: Turn | None = None


class _FirstToken(int):
    """The server hands its cache nothing of a request but the tokens, so the first of them carries the job."""

    job: _Job


class _Provider(server.ModelProvider):  # type: ignore[misc]
    """Keeps the store of whichever model is loaded."""

    def __init__(self, cli_args: Any, client: Client) -> None:
        super().__init__(cli_args)
        self._client = client
        self.store: ModelStore | None = None

    def reset(self) -> None:
        self.store = None
        super().reset()

    def has_loaded(self, wanted: Any) -> bool:
        key = (
            self._model_map.get(wanted.model, wanted.model),
            self._adapter_map.get(wanted.model, wanted.adapter),
            self._draft_model_map.get(wanted.draft, wanted.draft),
        )
        return self.store is not None and self.model_key == key

    def load(self, model_path: str, adapter_path: str | None = None, draft_model_path: str | None = None) -> Any:
        loaded = super().load(model_path, adapter_path, draft_model_path)
        if self.store is None:
            self.store = self._client.for_model(
                self.model,
                name=" + ".join(str(path) for path in self.model_key[:2] if path),
                draft_model=self.draft_model,
                kv_bits=self.cli_args.kv_bits,
                kv_group_size=self.cli_args.kv_group_size,
                quantized_kv_start=self.cli_args.quantized_kv_start,
                group=self.pipeline_group or self.tensor_group,
            )
        return loaded


class _Cache(StorePromptCache):
    def __init__(self, provider: _Provider) -> None:
        args = provider.cli_args
        super().__init__(lambda key: provider.store, args.prompt_cache_size, args.prompt_cache_bytes or 1 << 63)  # type: ignore[arg-type, return-value]
        self._step: int = args.prefill_step_size
        self.sequential = False
        self._turn: Turn | None = None

    def fetch_nearest_cache(self, model: Any, tokens: Any, *, salt: str | None = None) -> tuple[Any, Any]:
        job, ids = tokens[0].job, as_tokens(tokens)
        store, hit = job.store, self.restore(job.store, ids)
        if not hit.reason.is_miss:  # The store has logged those.
            log.info("restored %d of %d tokens: %s", hit.length, len(ids), hit.reason)
        cache = hit.cache or store.settings.new_cache(store.identity.model)
        keep = functools.partial(self.keep, store)
        turn = Turn(store.identity.model, store.settings, job.tokens, ids, cache, hit.length, keep)
        turn.stops = plan_stops(ids, cache, hit.length, hit.matched, job.opener, self._step, job.system_end)
        job.cached_tokens, job.turn = hit.length, turn
        if self.sequential:
            self._turn = turn
            return cache, tokens[hit.length :]
        if store.settings.kv_bits:
            # A batch cannot change format midway, so the float beginning is computed here, as stock would.
            steps = turn.prefill(self._step, mx.default_stream(mx.default_device()))
            while any(type(layer) is lm.KVCache for layer in cache) and next(steps, None):
                pass
            cache = make_batchable(cache, store.settings.kv_bits, store.settings.kv_group_size)
        turn.cache = []  # The batch has its own copy from here on.
        # The server skips what is cached, and calls insert_cache at the end of each segment that has a type.
        ends = sorted({at for at in (turn.position, *turn.stops) if at >= max(turn.position, 1)})
        job.segments[:] = [job.prompt[a:b] for a, b in zip([0, *ends], [*ends, len(ids)], strict=True)]
        job.segment_types[:] = ["user"] * len(ends)
        return cache, tokens[turn.position :]

    def insert_cache(self, model: Any, tokens: Any, prompt_cache: list[Any], **_: Any) -> None:
        if not self.sequential:  # There, the turn has saved for itself.
            turn = tokens[0].job.turn
            stops = turn.stops.get(len(tokens), [Stop(pb.Checkpoint.REPLY, len(tokens))])
            turn.save(as_tokens(tokens), prompt_cache, stops)

    def stream_generate(self, tokenizer: Any, max_tokens: int, **options: Any) -> Iterator[Any]:
        """Stands in for mlx-lm's on the sequential path, where the stock server saves only at the end."""
        turn, self._turn = self._turn, None
        assert turn
        for name in ("model", "prompt", "prompt_cache", *SETTING_NAMES):
            options.pop(name, None)
        return turn.generate(tokenizer, max_tokens, options)


class _Generator(server.ResponseGenerator):  # type: ignore[misc]
    def _tokenize(self, tokenizer: Any, request: Any, args: Any) -> Any:
        if not hasattr(request, "tokenized"):
            prompt, segments, types, state, vision = super()._tokenize(tokenizer, request, args)
            if not prompt:
                raise ValueError("The prompt is empty.")
            store = self.model_provider.store.with_salt(request.cache_salt)
            system_end = len(segments[0]) if types[0] == "system" else 0
            request.job = _Job(
                store, prompt, as_tokens(prompt), opener_start(tokenizer, prompt), system_end, segments, types
            )
            for tokens in (prompt, vision.cache_key) if vision else (prompt,):
                tokens[0] = _FirstToken(tokens[0])
                tokens[0].job = request.job
            request.tokenized = prompt, segments, types, state, vision
        return request.tokenized

    def _is_batchable(self, args: Any) -> bool:
        provider = self.model_provider
        if not provider.has_loaded(args.model):
            return False  # The server asks before it loads, and would get the last model's answer.
        if self.cli_args.kv_bits is None:
            return bool(super()._is_batchable(args))
        if not provider.is_batchable or args.seed is not None:
            return False
        try:
            prompt = self._tokenize(provider.tokenizer, args.request, args)[0]
        except Exception:
            return False  # The sequential path reports it.
        return bool(len(prompt) > max(self.cli_args.quantized_kv_start, 1))

    def _serve_single(self, request: Any, stream: Any) -> None:
        self.prompt_cache.sequential = True
        try:
            super()._serve_single(request, stream)
        finally:
            self.prompt_cache.sequential = False
            if job := getattr(request[1], "job", None):
                job.turn = None

    def generate(self, request: Any, generation_args: Any, progress_callback: Any = None) -> Any:
        generation_args.request = request
        context, responses = super().generate(request, generation_args, progress_callback)
        if context.prompt_cache_count > request.job.cached_tokens:
            context.prompt_cache_count = request.job.cached_tokens  # Less a float beginning that was computed.
        return context, responses


class _Handler(server.APIHandler):  # type: ignore[misc]
    def validate_model_parameters(self) -> None:
        super().validate_model_parameters()
        salt = self.body.get("cache_salt")
        if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= MAX_TEXT_CHARS):
            raise ValueError(f"cache_salt must be text of 1 to {MAX_TEXT_CHARS} characters")

    def handle_completion(self, request: Any, stop_words: list[str]) -> None:
        request.cache_salt = self.body.get("cache_salt")
        super().handle_completion(request, stop_words)


def serve(client: Client, arguments: list[str], find_daemon: Callable[[], None]) -> None:
    """Takes the stock server's arguments, and returns after SIGINT or SIGTERM."""

    def run(host: str, port: int, provider: _Provider) -> None:
        find_daemon()
        cache = _Cache(provider)
        server.stream_generate = cache.stream_generate
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        generator = _Generator(provider, cache)
        try:
            if mx.distributed.init().rank() == 0:
                server._run_http_server(host, port, generator, handler_class=_Handler)
            else:
                generator.join()
        except KeyboardInterrupt:
            pass
        finally:
            generator.stop_and_join()
            client.close()

    server.run, server.ModelProvider = run, lambda args: _Provider(args, client)
    # The daemon holds the older caches, so fewer need stay live than the stock ten.
    sys.argv = ["kvstore-cli serve", "--prompt-cache-size", "4", *arguments]
    server.main()
