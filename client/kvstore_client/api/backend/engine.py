"""Turns a `ChatRequest` into a sequence of the model that is loaded, and that sequence's news into events."""

import argparse
import dataclasses
import gc
import importlib
import json
import logging
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from huggingface_hub import hf_hub_download

from kvstore.wire.errors import InvalidInput, Unavailable
from kvstore.wire.limits import MAX_TOKENS
from kvstore_client import tokenizing
from kvstore_client.api.backend.ahead import WorkAhead
from kvstore_client.api.backend.defaults import with_defaults
from kvstore_client.api.backend.flags import MLX_LM
from kvstore_client.api.backend.served import Served
from kvstore_client.api.errors import as_request_error, warn_ignored
from kvstore_client.caching.held import HeldTokens
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.resuming import Reuse
from kvstore_client.chat import events
from kvstore_client.chat.constraints import make_processors
from kvstore_client.chat.events import ErrorKind, PromptTooLong, RequestError
from kvstore_client.chat.prompts import prepare_prompt, too_long
from kvstore_client.chat.replies import Reply
from kvstore_client.chat.request import ChatRequest
from kvstore_client.client import Client
from kvstore_client.models.loaded import LoadedModel, ModelPaths, context_length, first_line
from kvstore_client.models.options import Media
from kvstore_client.runtime.admission import InsufficientMemory
from kvstore_client.runtime.ahead import Preparation
from kvstore_client.runtime.inbox import Request
from kvstore_client.runtime.prefill import trace
from kvstore_client.runtime.sampling import Sampler, Token
from kvstore_client.runtime.sequence import DecodeOptions, Sequence

log = logging.getLogger("kvstore_client")

_SAMPLERS_OF_MLX_VLM = ("top_n_sigma", "p_less", "typical_p")


class Body(NamedTuple):
    """Holds what a connection asks of the engine."""

    chat: ChatRequest
    only_counts: bool = False


def _as_request_error(error: Exception, is_the_callers: bool) -> RequestError:
    """Returns the error for the client. It holds no traceback, which would keep a model alive."""
    if isinstance(error, RequestError):
        return error.with_traceback(None)
    message = str(error).strip() or type(error).__name__
    if isinstance(error, Unavailable):
        return RequestError(ErrorKind.UNAVAILABLE, message)
    if is_the_callers or isinstance(error, InvalidInput):
        return RequestError(ErrorKind.INVALID, message)  # It may quote the prompt, so it is not logged.
    internal = as_request_error(error)
    error.__traceback__ = None
    return internal


class _Listener:
    def __init__(self, request: Request, reply: Reply, held: HeldTokens, note_start: Callable[[Reuse], None]) -> None:
        self._request, self._reply, self._held, self._note_start = request, reply, held, note_start
        self._num_tokens = len(held.prompt)
        self.seq: Callable[[], Sequence | None] = lambda: None
        """A weak reference, since the sequence has this listener."""

    def on_progress(self, done: int) -> None:
        log.info("Prompt processing progress: %d/%d", done, self._num_tokens)
        self._request.send(events.Progress(min(done, self._num_tokens), self._num_tokens))

    def on_start(self, reuse: Reuse) -> None:
        if seq := self.seq():  # Only its model knows under which ids a prompt with media is stored.
            self._held.prompt = seq.prompt.ids
        self._request.send(events.Started(reuse.length))
        self._note_start(reuse)

    def on_token(self, token: Token) -> bool:
        self._held.reply.append(token.id)
        return self._reply.on_token(token)

    def on_end(self, error: Exception | None) -> None:
        if isinstance(error, InsufficientMemory):
            log.warning("%s", error)
            error = PromptTooLong(self._num_tokens, error.most_tokens, str(error))
        self._request.send(_as_request_error(error, is_the_callers=False) if error else None)


class ChatEngine:
    """Loads models with the library that --engine names, and prepares their requests.

    A request gets events, and then None or a RequestError; one that only counts gets the count in place of events.
    """

    def __init__(self, flags: argparse.Namespace, client: Client, live: LiveCaches, works_ahead: bool) -> None:
        self._flags, self._client, self._live, self._works_ahead = flags, client, live, works_ahead
        name = "mlx_lm_loading" if flags.engine == MLX_LM else "mlx_vlm.loading"
        self._library = importlib.import_module(f"kvstore_client.models.{name}")
        self.paths: ModelPaths | None = None
        self.context_length: int | None = None
        self._served: Served | None = None
        self._work_ahead: WorkAhead | None = None
        client.link.evictions.listen(self._forget_inputs)

    def _forget_inputs(self) -> None:
        """Drops all the text and media that are remembered only to spare some work, whichever prompt was evicted."""
        tokenizing.forget()
        if served := self._served:
            served.loaded.forget_media()

    def check_files(self, paths: ModelPaths) -> None:
        """Raises RequestError unless a model's files are there, so that a wrong name costs no swap."""
        try:
            self._library.check_files(paths)
        except Exception as error:  # The hub, the file system and the model's own code each have their own errors.
            raise _cannot_load(paths, error) from None

    def context_length_of(self, name: str) -> int | None:
        """Returns a model's context from its configuration, if that is on this machine."""
        if self._flags.max_context:
            return int(self._flags.max_context)
        try:
            file = Path(name, "config.json")
            found = file if file.exists() else Path(hf_hub_download(name, file.name, local_files_only=True))
            return context_length(json.loads(found.read_text()))
        except (OSError, ValueError):
            return None

    def name_of(self, model: Hashable) -> str:
        assert isinstance(model, ModelPaths)
        return " + ".join(filter(None, (model.model, model.adapter)))

    def load(self, model: Hashable) -> None:
        assert isinstance(model, ModelPaths)
        self.end_work_ahead()
        self.paths = self._served = None
        gc.collect()
        mx.clear_cache()
        load = self._library.LoadedMlxLm if self._flags.engine == MLX_LM else self._library.LoadedMlxVlm
        try:
            loaded: LoadedModel = load(model, self._flags)
        except Exception as error:  # As above.
            raise _cannot_load(model, error) from None
        store = self._client.for_model(loaded.model.module, name=self.name_of(model), **loaded.store_options)
        store.identity.note_tokenizer(loaded.tokenizer)
        store.settle()  # The daemon learns of the tokenizer.
        self.context_length = self._flags.max_context or loaded.context_length
        self.paths, self._served = model, Served(loaded, store, self.context_length or MAX_TOKENS)
        if self._works_ahead:
            self._work_ahead = WorkAhead(self._served, self._live, self._flags.default_tenant)

    def end_work_ahead(self) -> None:
        """Leaves what is still to be computed to the model's next server."""
        if self._work_ahead:
            self._work_ahead.leave_to_next_server()
        self._work_ahead = None

    def next_job_ahead(self) -> Preparation | None:
        return self._work_ahead.next_job() if self._work_ahead else None

    def check_quantizing(self) -> None:
        """Raises InvalidInput if the loaded model cannot run on the quantized cache that the flags ask for."""
        assert self._served
        loaded, store = self._served.loaded, self._served.store
        for model in filter(None, (loaded.model, loaded.draft)):
            try:
                own = loaded.cache_format(MAX_TOKENS)
                cache = own[0] if own else model.new_cache()
                trace(model, cache, 2)
                if not own:
                    trace(model, [store.settings.quantized(layer) for layer in cache], 1)
            except Exception as error:
                flags = f"--kv-bits {self._flags.kv_bits:g} with --kv-group-size {self._flags.kv_group_size}"
                raise InvalidInput(f"this model cannot run on {flags}: {first_line(error)}") from None

    def refuse(self, request: Request, error: Exception) -> None:
        request.send(_as_request_error(error, is_the_callers=True))

    def prepare(self, request: Request) -> Callable[[], Sequence | None]:
        served, work_ahead = self._served, self._work_ahead
        assert served
        loaded, context = served.loaded, served.context_length
        chat = _with_media_expanded(with_defaults(request.body.chat, self._flags), loaded)
        evictions = self._client.link.evictions
        if evictions.checked_at < chat.begun_at:  # Here, the model's thread does not wait for it.
            evictions.refresh()
        # Its text may be what was evicted while it waited.
        to_tokenize = dataclasses.replace(chat, cache_write=False) if evictions.any_since(chat.begun_at) else chat
        if request.body.only_counts:
            request.send(_count_tokens(to_tokenize, loaded, context))
            return lambda: request.send(None)
        prompt = prepare_prompt(to_tokenize, loaded, context)
        num_tokens = len(prompt.ids)
        room = context - num_tokens
        if room < 1:
            raise too_long(num_tokens, context)
        _check_vocabulary(chat, loaded.vocabulary_size)
        for name in _SAMPLERS_OF_MLX_VLM if self._flags.engine == MLX_LM else ():
            if getattr(chat.sampling, name):
                warn_ignored("field", name)
        assert chat.max_tokens is not None
        is_bound = not 0 <= chat.max_tokens <= room
        max_tokens = room if is_bound else chat.max_tokens
        held = HeldTokens(served.scope(chat.salt).for_request(chat.begun_at), prompt.ids)
        heard: list[events.Event] = []

        def send(event: events.Event) -> None:
            heard.append(event)
            request.send(event)

        def note_start(reuse: Reuse) -> None:
            if work_ahead and chat.cache_write:
                work_ahead.note_request(chat, prompt.ids, reuse, heard, held)

        listener = _Listener(request, Reply(chat, loaded, prompt, send, max_tokens, is_bound), held, note_start)
        constraints = make_processors(chat, loaded, prompt)

        def sequence() -> Sequence:
            sampling = loaded.sampling(chat.sampling)
            sampler = Sampler(
                sampling.sample, [*sampling.processors, *constraints], chat.sampling.seed, sampling.sample_at
            )
            needs_logits = bool(sampler.processors) or chat.top_logprobs is not None
            media = loaded.media_for(prompt.media, chat.sampling, sampling, max_tokens, needs_logits)
            options = DecodeOptions(sampler, max_tokens, chat.num_draft_tokens or 0, chat.is_streamed)
            spec = served.cache_spec(chat.salt, num_tokens).for_request(chat.begun_at, chat.cache_write)
            request.send(events.Accepted(num_tokens, held))
            seq = Sequence(
                loaded.model, spec, dataclasses.replace(prompt, media=media), options, listener, loaded.draft
            )
            listener.seq = weakref.ref(seq)
            return seq

        return sequence


def _cannot_load(paths: ModelPaths, error: Exception) -> RequestError:
    return RequestError(ErrorKind.NOT_FOUND, f"cannot load {', '.join(filter(None, paths))}: {first_line(error)}")


def _count_tokens(chat: ChatRequest, loaded: LoadedModel, context: int) -> int:
    try:
        return len(prepare_prompt(chat, loaded, context).ids)
    except PromptTooLong as error:
        return error.num_tokens


def _with_media_expanded(chat: ChatRequest, loaded: LoadedModel) -> ChatRequest:
    def expanded(message: Any) -> Any:
        if not any(isinstance(part, Media) and part.kind == "video" for part in message.content):
            return message
        parts = (
            each for part in message.content for each in (loaded.expand(part) if isinstance(part, Media) else [part])
        )
        return dataclasses.replace(message, content=tuple(parts))

    return dataclasses.replace(chat, messages=tuple(map(expanded, chat.messages)))


def _check_vocabulary(chat: ChatRequest, size: int) -> None:
    """Refuses ids that the model lacks. MLX does not check indices, so one could reach another request's logits."""
    sampling = chat.sampling
    if outside := [token for token in sampling.logit_bias or () if not 0 <= token < size]:
        raise InvalidInput(f"logit_bias has the token {outside[0]}, and this model's are 0 to {size - 1}")
    if sampling.temperature and (sampling.top_k or 0) >= size:
        raise InvalidInput(f"top_k must be less than this model's {size} tokens")
