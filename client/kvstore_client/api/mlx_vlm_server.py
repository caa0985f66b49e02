"""mlx-vlm's own server, with our batch generator in place of its prefix cache."""

import functools
import importlib
import json
import logging
import os
import signal
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any

import mlx_vlm.server
import uvicorn
from fastapi import HTTPException
from fastapi.datastructures import Headers
from fastapi.responses import JSONResponse
from mlx_lm.tokenizer_utils import TokenizerWrapper
from mlx_vlm import apc
from mlx_vlm.prompt_utils import apply_chat_template
from mlx_vlm.server import cli, generation, request_normalization
from mlx_vlm.server.runtime import runtime
from transformers import PreTrainedTokenizerBase

from kvstore.wire.errors import InvalidInput
from kvstore_client.adapters.vlm_batches import (
    StoredBatchGenerator,
    StoredModel,
    StoredPrompt,
    joined_salt,
    unknown_classes,
)
from kvstore_client.api.access import AllowedOrigins
from kvstore_client.api.aliases import DEFAULT_MODEL, means_default_model
from kvstore_client.api.help import reword_help
from kvstore_client.api.salts import check_salt
from kvstore_client.caching.live import LiveCaches
from kvstore_client.caching.planning import CheckpointPlan, PlannedCheckpoint, Prompt, opener_start
from kvstore_client.chat.boundaries import Chat, Messages
from kvstore_client.client import Client
from kvstore_client.models.media import ids_of_request
from kvstore_client.tokens import as_tokens

log = logging.getLogger("kvstore_client")

_REMEMBERED_CHATS = 64
_LANGUAGE_MODEL = "text_generation"
_SERVED = "_KVSTORE_SERVED"
"""With --reload the server is another process, which learns the model, its aliases and the origins from here."""
_stock_arguments = request_normalization._build_gen_args

Rendered = tuple[Messages, Callable[[Messages, bool], str]]


class _Chats:
    """mlx-vlm queues a prompt as text alone. This remembers the messages behind the latest, to place checkpoints by."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_text: OrderedDict[int, Rendered] = OrderedDict()

    def apply_template(self, processor: Any, config: Any, messages: Any, *arguments: Any, **options: Any) -> Any:
        def render(others: Messages, add_generation_prompt: bool) -> str:
            changed = options | {"add_generation_prompt": add_generation_prompt}
            return str(apply_chat_template(processor, config, list(others), **changed))

        text = apply_chat_template(processor, config, messages, *arguments, **options)
        if isinstance(text, str) and messages and all(isinstance(each, dict) for each in messages):
            with self._lock:
                self._by_text[hash(text)] = list(messages), render
                if len(self._by_text) > _REMEMBERED_CHATS:
                    self._by_text.popitem(last=False)
        return text

    def get(self, text: str) -> Rendered | None:
        return self._by_text.get(hash(text))

    def clear(self) -> None:
        with self._lock:
            self._by_text.clear()


_chats = _Chats()


def _arguments(request: Any, processor: Any = None, tenant_id: str | None = None, **options: Any) -> Any:
    """A tenant is named by mlx-vlm's headers, by `cache_salt` as on the other engine, or by both."""
    salt = getattr(request, "cache_salt", None)
    try:
        check_salt(salt)
        tenant = joined_salt(tenant_id, salt)
        check_salt(tenant, "the tenant")
    except InvalidInput as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, str(error)) from None
    return _stock_arguments(request, processor, tenant, **options)


class _Generator(generation.ResponseGenerator):  # type: ignore[misc]
    """The thread of one loaded model. A swap or another adapter makes a new one, and so a new identity."""

    _stored: StoredModel | None = None

    def _initialize_model(self) -> None:
        super()._initialize_model()
        if runtime.distributed_worker is not None:
            log.warning("nothing is stored by a distributed worker")
        elif generation.is_diffusion_model(self.model):
            log.warning("nothing is stored for a diffusion model")
        elif unknown := unknown_classes(self.model):
            log.warning("nothing is stored for this model: there is no codec for its %s", unknown[0])
        else:
            self._client = Client()
            name = " + ".join(filter(None, (self.model_path, self.adapter_path)))
            self._stored = StoredModel(self._client.for_model(self.model, name=name), LiveCaches())
            self._stored.store.identity.note_tokenizer(self.tokenizer)
            is_usual = isinstance(self.tokenizer, PreTrainedTokenizerBase)
            self._thinking = TokenizerWrapper(self.tokenizer) if is_usual else None

    def _run_impl(self) -> None:
        try:
            super()._run_impl()
        finally:
            worker, self._stored = self._stored, None
            _chats.clear()
            if worker:
                self._client.link.saver.drain()
                worker.live.save_again()
                self._client.close()
                worker.live.trim_to(n_sequences=0)

    def generate(self, prompt: str, images: Any = None, audio: Any = None, args: Any = None, **options: Any) -> Any:
        if args is not None:
            args.rendered = _chats.get(prompt)
        return super().generate(prompt, images, audio, args, **options)

    def _new_batch(self, args: Any) -> Any:
        batch = super()._new_batch(args)
        if self._stored:
            batch.attach(self._stored)
        return batch

    def _start_batch_request(self, request: Any, batch_gen: Any, active: dict[int, Any]) -> Any:
        ask, earlier = self._ask(request) if self._stored else None, set(active)
        batch_gen = super()._start_batch_request(request, batch_gen, active)
        if ask:
            batch_gen.prompts |= dict.fromkeys(active.keys() - earlier, ask)
        return batch_gen

    def _ask(self, request: Any) -> StoredPrompt | None:
        inputs, arguments = request.raw_inputs, request.args
        ids = ids_of_request(
            self.model.config, inputs, len(request.images or ()), bool(request.audio or request.videos)
        )
        if ids is None:
            log.info("this prompt is not stored: no tokens stand for its media")
            return None
        tokens, rendered = as_tokens(inputs["input_ids"]), getattr(arguments, "rendered", None)
        prompt = Prompt(
            tokens,
            ids,
            opener_start(self._thinking, tokens),
            ends_with_user=rendered is not None and rendered[0][-1].get("role") == "user",
            message_checkpoints=functools.partial(self._plan, rendered, len(ids), arguments.cache_checkpoint_len),
        )
        return StoredPrompt(prompt, arguments.tenant_id)

    def _plan(self, rendered: Rendered | None, num_tokens: int, stable_tokens: int, start: int) -> CheckpointPlan:
        """`stable_tokens` are those before a request's `transient_context`, or 0."""
        plan = {stable_tokens: PlannedCheckpoint()}
        if rendered:
            messages, render = rendered
            chat = Chat(
                messages, num_tokens, render, lambda text: len(self.tokenizer.encode(text, add_special_tokens=False))
            )
            with self._tokenizer_lock:
                plan |= chat.checkpoints(start, finds_system_prompt=True)
        return plan


def _add_aliases(app: Any, model: str, aliases: list[str]) -> None:
    load, list_loaded = mlx_vlm.server.get_cached_model, app._served_model_entries

    def load_by_any_name(name: str, *arguments: Any, **options: Any) -> Any:
        is_default = "model_kind" not in options and means_default_model(name, aliases)
        return load(model if is_default else name, *arguments, **options)

    def list_with_aliases() -> list[Any]:
        return [*list_loaded(), *(app._model_info(name, int(time.time())) for name in (DEFAULT_MODEL, *aliases))]

    mlx_vlm.server.get_cached_model, app._served_model_entries = load_by_any_name, list_with_aliases


def _only_for(origins: AllowedOrigins, app: Any) -> Any:
    """Wraps the whole app, WebSockets too, since its own CORS middleware answers every origin."""

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        refusal = None
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            refusal = origins.refusal(headers.get("origin"), headers.get("host"), scope["server"][0])
        await (JSONResponse({"error": refusal}, HTTPStatus.FORBIDDEN) if refusal else app)(scope, receive, send)

    return guarded


def create_app() -> Any:
    """For uvicorn, in the process that serves."""
    app: Any = importlib.import_module("mlx_vlm.server.app")
    app.ResponseGenerator = _Generator
    model, aliases, allowed_origins = json.loads(os.environ[_SERVED])
    if model:
        _add_aliases(app, model, aliases)
    generation.BatchGenerator = StoredBatchGenerator
    request_normalization._build_gen_args = _arguments
    mlx_vlm.server.apply_chat_template = _chats.apply_template
    apc.from_env = lambda **_: None
    return _only_for(AllowedOrigins(allowed_origins), mlx_vlm.server.app)


def _end_if_the_model_fails_to_load() -> None:
    """mlx-vlm loads it in the background, and would go on without it."""
    while _LANGUAGE_MODEL not in runtime.preload_failures:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def serve(arguments: list[str], aliases: list[str], allowed_origins: str, find_daemon: Callable[[], None]) -> None:
    """Takes the stock server's arguments, and returns after SIGINT or SIGTERM."""

    def run(_: str, **options: Any) -> None:
        model = os.environ.get("MLX_VLM_PRELOAD_MODEL")
        if aliases and not model:
            raise InvalidInput("--alias needs --model")
        os.environ[_SERVED] = json.dumps([model, aliases, allowed_origins])
        find_daemon()
        signal.signal(signal.SIGTERM, lambda *_: None)  # uvicorn raises it again once it has shut down.
        threading.Thread(target=_end_if_the_model_fails_to_load, name="kvstore-preload", daemon=True).start()
        uvicorn.run(f"{__name__}:create_app", factory=True, **options)
        if failure := runtime.preload_failures.get(_LANGUAGE_MODEL):
            raise InvalidInput(f"cannot load {model}: {failure['error'].strip().splitlines()[0]}")

    # mlx-vlm's `main` is the only way to its flags. It parses them, and calls this.
    cli.uvicorn, cli.DEFAULT_SERVER_HOST = SimpleNamespace(run=run), "127.0.0.1"
    sys.argv = ["kvstore-cli serve --engine mlx-vlm", *arguments]
    reword_help(cli, "mlx-vlm", {"host": "Host for the HTTP server (default: 127.0.0.1)"})
    cli.main()
