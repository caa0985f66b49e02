"""mlx-lm as the scheduler's engine: its loader, chat templates, samplers and stop words.

`ResponseGenerator._tokenize` is the one private name of mlx-lm's server that we use.
"""

import argparse
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx_lm
from mlx_lm import server, utils
from mlx_lm.sample_utils import make_logits_processors, make_sampler

from kvstore.wire.errors import InvalidInput
from kvstore_client.api.aliases import DEFAULT_MODEL, means_default_model
from kvstore_client.caching.lifecycle import CacheSpec
from kvstore_client.caching.planning import Prompt, opener_start
from kvstore_client.caching.resuming import Reuse
from kvstore_client.chat.boundaries import Chat, Messages
from kvstore_client.client import Client
from kvstore_client.identity.models import trace
from kvstore_client.models.mlx_lm import MlxLmModel
from kvstore_client.runtime.inbox import Request
from kvstore_client.runtime.sampling import Sampler, Token
from kvstore_client.runtime.sequence import DecodeOptions, Sequence
from kvstore_client.runtime.serving import Failure
from kvstore_client.store import ModelStore
from kvstore_client.tokens import as_tokens

# What the engine and its handler call or override, with the parameters that they expect.
_SEAMS = {
    "ResponseGenerator._tokenize": ["self", "tokenizer", "request", "args"],
    "ResponseGenerator.generate": ["self", "request", "generation_args", "progress_callback"],
    "APIHandler.handle_completion": ["self", "request", "stop_words"],
    "APIHandler.validate_model_parameters": ["self"],
    "APIHandler.handle_models_request": ["self"],
    "ModelProvider.load": ["self", "model_path", "adapter_path", "draft_model_path"],
    "Vision": ["pixel_values", "starts", "cache_key"],
    "Response": ["text", "token", "logprob", "finish_reason", "top_tokens"],
    "make_stop_sequences": ["tokenizer", "stop_words"],
    "make_text_state_machine": ["tokenizer", "stop_words"],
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


class ModelPaths(NamedTuple):
    model: str
    adapter: str | None
    draft: str | None


def resolve_model(flags: argparse.Namespace, model: str, adapter: str | None, draft: str | None) -> ModelPaths:
    """What a request means. The model of --model has --adapter-path under any name, unless the request gives one."""
    if model == DEFAULT_MODEL and flags.model is None:
        raise InvalidInput("the server was started without --model, so the request must name one")
    if flags.model is not None and (
        means_default_model(model, flags.aliases) or os.path.realpath(model) == os.path.realpath(flags.model)
    ):
        model, adapter = flags.model, adapter or flags.adapter_path
    return ModelPaths(model, adapter or None, flags.draft_model if draft == DEFAULT_MODEL else draft or None)


class Body(NamedTuple):
    """What mlx-lm's handler has read from a request."""

    request: Any
    arguments: Any
    salt: str | None
    is_streamed: bool


class Progress(NamedTuple):
    """Says how far a prefill is."""

    done: int
    total: int


class End:
    """Says that a reply is complete."""


class ModelNotFound(InvalidInput):
    """Refuses a request whose model is not there."""


def check_files(paths: ModelPaths) -> None:
    """Raises ModelNotFound unless the files are there and of an architecture that mlx-lm has. It may download them."""
    try:
        for name in filter(None, (paths.model, paths.draft)):
            folder = utils._download(name)
            config = utils.load_config(folder)
            if not config.get("model_file"):
                utils._get_classes(config)
            if not any(folder.glob("model*.safetensors")):
                raise FileNotFoundError(f"there are no weights in {folder}")
        for file in ("adapter_config.json", "adapters.safetensors") if paths.adapter else ():
            os.stat(os.path.join(paths.adapter or "", file))
    except Exception as error:  # The hub, the file system and the model's own code each have their own errors.
        raise ModelNotFound(f"cannot load {', '.join(filter(None, paths))}: {_first_line(error)}") from None


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


class _Reply:
    """Sends the handler a GenerationContext, and then a Response for each token."""

    def __init__(self, request: Request, tokenizer: Any, prompt: list[int], initial_state: str) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._arguments = request.body.arguments
        stop_words = self._arguments.stop_words
        self._stop_matcher = server.make_stop_sequences(tokenizer, stop_words).matcher()
        self._detokenizer = tokenizer.detokenizer
        self._count = 0
        self._context = server.GenerationContext(
            has_tool_calling=tokenizer.has_tool_calling,
            has_thinking=tokenizer.has_thinking,
            tool_parser=tokenizer.tool_parser,
            text_sm=server.make_text_state_machine(tokenizer, stop_words),
            initial_state=initial_state,
            prompt=prompt,
        )
        self._has_begun = False

    def _begin(self) -> None:
        """Lets the handler send a stream's status, which until now could be an error's."""
        if not self._has_begun:
            self._has_begun = True
            self._request.send(self._context)

    def on_progress(self, done: int) -> None:
        self._begin()
        total = len(self._context.prompt)
        self._request.send(Progress(min(done, total), total))

    def on_start(self, reuse: Reuse) -> None:
        self._context.prompt_cache_count = reuse.length
        self._begin()

    def on_end(self, error: Exception | None) -> None:
        self._request.send(Failure.of(error) if error else End())

    def on_token(self, token: Token) -> bool:
        self._count += 1
        finish_reason = "length" if self._count >= self._arguments.max_tokens else None
        if self._stop_matcher.advance(token.id):
            finish_reason = "stop"
        else:
            self._detokenizer.add_token(token.id)
        if finish_reason:
            self._detokenizer.finalize()
        # Reading it would wait for the step that is running, so only a request that asks pays for that.
        logprob = token.logprobs[token.id].item() if self._arguments.logprobs else 0.0
        text = self._detokenizer.last_segment
        self._request.send(server.Response(text, token.id, logprob, finish_reason, self._top_tokens(token.logprobs)))
        return finish_reason is not None

    def _top_tokens(self, logprobs: mx.array) -> tuple[dict[str, Any], ...]:
        count = self._arguments.top_logprobs
        if count <= 0:
            return ()
        best = mx.argpartition(-logprobs, kth=count - 1)[:count]
        ids: Any = best.tolist()
        values: Any = logprobs[best].tolist()
        ranked = sorted(zip(ids, self._tokenizer.convert_ids_to_tokens(ids), values, strict=True), key=lambda t: -t[2])
        return tuple({"id": number, "token": text, "logprob": value} for number, text, value in ranked)


class MlxLmEngine:
    def __init__(self, provider: Any, client: Client) -> None:
        self._provider, self._client = provider, client
        self.flags: argparse.Namespace = provider.cli_args
        self.loaded: ModelPaths | None = None
        self._store: ModelStore | None = None
        self._vocabulary_size = 0

    def load(self, model: Any) -> None:
        self.loaded = self._store = None
        provider, flags = self._provider, self._provider.cli_args
        try:
            provider.load(*model)
        except Exception as error:  # The hub, the file system and the model's own code each have their own errors.
            names = ", ".join(filter(None, model))
            raise InvalidInput(f"cannot load {names}: {_first_line(error)}") from None
        store = self._client.for_model(
            provider.model,
            name=" + ".join(filter(None, (model.model, model.adapter))),
            draft_model=provider.draft_model,
            kv_bits=flags.kv_bits,
            kv_group_size=flags.kv_group_size,
            quantized_kv_start=flags.quantized_kv_start,
            group=provider.pipeline_group or provider.tensor_group,
        )
        store.identity.note_tokenizer(provider.tokenizer)
        self._vocabulary_size = trace(provider.model, server.make_prompt_cache(provider.model), 1).shape[-1]
        self.loaded, self._store = model, store

    def check_quantizing(self) -> None:
        """Raises InvalidInput if the loaded model cannot run on the quantized cache that the flags ask for."""
        assert self._store
        settings = self._store.settings
        for model in filter(lambda each: each is not None, (self._provider.model, self._provider.draft_model)):
            try:
                cache = server.make_prompt_cache(model)
                trace(model, cache, 2)
                cache = [settings.quantized(layer) for layer in cache]
                trace(model, cache, 1)
            except Exception as error:
                flags = f"--kv-bits {settings.kv_bits} with --kv-group-size {settings.kv_group_size}"
                raise InvalidInput(f"this model cannot run on {flags}: {_first_line(error)}") from None

    def prepare(self, request: Request) -> Callable[[], Sequence]:
        provider, (completion, arguments, salt, is_streamed) = self._provider, request.body
        tokenizer = provider.tokenizer
        tokenize = server.ResponseGenerator._tokenize  # It reads nothing of its object but this.
        tokens, segments, kinds, initial_state, vision = tokenize(
            SimpleNamespace(model_provider=provider), tokenizer, completion, arguments
        )
        if not tokens:
            raise InvalidInput("the prompt is empty")
        as_array, chat = as_tokens(tokens), self._chat(completion, arguments, len(tokens))
        prompt = Prompt(
            tokens=as_array,
            ids=as_tokens(vision.cache_key) if vision else as_array,
            opener=opener_start(tokenizer, tokens),
            system_end=len(segments[0]) if kinds[0] == "system" else 0,
            media=(lambda start: self._embed(tokens, vision, start)) if vision else None,
            ends_with_user=chat is not None and chat.messages[-1].get("role") == "user",
            message_checkpoints=chat.checkpoints if chat else None,
        )
        reply = _Reply(request, tokenizer, tokens, initial_state)

        def sequence() -> Sequence:
            assert self._store
            store, module, draft = self._store.with_salt(salt), provider.model, provider.draft_model
            spec = CacheSpec(store.scope, store.settings, store.step_rule, lambda: store.settings.new_cache(module))
            sampler = self._sampler(arguments, tokenizer)
            options = DecodeOptions(sampler, arguments.max_tokens, arguments.num_draft_tokens, is_streamed)
            return Sequence(
                MlxLmModel(module), spec, prompt, options, reply, None if draft is None else MlxLmModel(draft)
            )

        return sequence

    def _chat(self, completion: Any, arguments: Any, num_tokens: int) -> Chat | None:
        tokenizer = self._provider.tokenizer
        if completion.request_type != "chat" or not tokenizer.has_chat_template:
            return None
        options = self._provider.cli_args.chat_template_args | (arguments.chat_template_kwargs or {})

        def render(messages: Messages, add_generation_prompt: bool) -> str:
            text: str = tokenizer.apply_chat_template(
                messages, add_generation_prompt=add_generation_prompt, tools=completion.tools, tokenize=False, **options
            )
            return text

        return Chat(
            completion.messages, num_tokens, render, lambda text: len(tokenizer.encode(text, add_special_tokens=False))
        )

    def _embed(self, tokens: list[int], vision: Any, start: int) -> mx.array | None:
        images = [pixels for first, pixels in zip(vision.starts, vision.pixel_values, strict=True) if first >= start]
        if not images:
            return None
        embeddings: mx.array = self._provider.model.embed_inputs(mx.array(tokens[start:]), pixel_values=images)
        mx.eval(embeddings)
        return embeddings

    def _sampler(self, arguments: Any, tokenizer: Any) -> Sampler:
        sampling, logits, size = arguments.sampling, arguments.logits, self._vocabulary_size
        # MLX does not check indices, so such an id would write outside the logits, perhaps into another request's.
        if outside := [token for token in logits.logit_bias or () if not 0 <= token < size]:
            raise InvalidInput(f"logit_bias has the token {outside[0]}, and this model's are 0 to {size - 1}")
        if sampling.temperature and sampling.top_k >= size:
            raise InvalidInput(f"top_k must be less than this model's {size} tokens")
        sample = make_sampler(
            sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            xtc_probability=sampling.xtc_probability,
            xtc_threshold=sampling.xtc_threshold,
            xtc_special_tokens=[*tokenizer.encode("\n"), *tokenizer.eos_token_ids],
        )
        return Sampler(sample, make_logits_processors(**vars(logits)), arguments.seed)
