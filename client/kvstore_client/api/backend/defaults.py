"""What the server's flags say where a request says nothing, and which model a request means."""

import argparse
import dataclasses
import os
from typing import Any, TypeVar

from kvstore_client.api.access import is_loopback
from kvstore_client.api.aliases import DEFAULT_MODEL, means_default_model
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.chat.request import ChatRequest
from kvstore_client.models.loaded import ModelPaths

T = TypeVar("T")


def _filled(record: T, **defaults: Any) -> T:
    unset = {name: value for name, value in defaults.items() if getattr(record, name) is None}
    return dataclasses.replace(record, **unset)  # type: ignore[type-var]


def with_defaults(chat: ChatRequest, flags: argparse.Namespace) -> ChatRequest:
    """Returns the request with the flags' values in the fields that it left out."""
    if chat.max_tokens is None or chat.max_tokens < 0:
        max_tokens = flags.max_tokens or chat.max_tokens or flags.usual_max_tokens
    else:
        max_tokens = chat.max_tokens
    thinking = chat.thinking
    arguments = flags.chat_template_args | chat.template_arguments
    if thinking.is_enabled is not None and "enable_thinking" not in chat.template_arguments:
        arguments.pop("enable_thinking", None)  # What the request says comes before the flag.
    return dataclasses.replace(
        _filled(chat, num_draft_tokens=flags.num_draft_tokens),
        max_tokens=max_tokens,
        template_arguments=arguments,
        media_options=flags.media_options | chat.media_options,
        sampling=_filled(
            chat.sampling, temperature=flags.temp, top_p=flags.top_p, top_k=flags.top_k, min_p=flags.min_p
        ),
        thinking=_filled(
            thinking,
            is_enabled=flags.enable_thinking,
            budget=flags.thinking_budget,
            start_token=flags.thinking_start_token,
            end_token=flags.thinking_end_token,
        ),
    )


def _is_same(name: str | None, flag: str | None) -> bool:
    return name is not None and flag is not None and os.path.realpath(name) == os.path.realpath(flag)


def model_of(chat: ChatRequest, flags: argparse.Namespace) -> ModelPaths:
    """Returns what a request means. Under any name, --model has --adapter-path unless the request gives one."""
    model, adapter = chat.model or DEFAULT_MODEL, chat.adapter or None
    if any("\0" in name for name in (model, adapter or "", chat.draft_model or "")):
        raise RequestError(ErrorKind.INVALID, "a model's name cannot hold a null character")
    if model == DEFAULT_MODEL and flags.model is None:
        raise RequestError(ErrorKind.INVALID, "the server was started without --model, so the request must name one")
    if flags.model is not None and (means_default_model(model, flags.aliases) or _is_same(model, flags.model)):
        model = flags.model
        adapter = flags.adapter_path if adapter is None or _is_same(adapter, flags.adapter_path) else adapter
    draft = flags.draft_model if chat.draft_model in (None, DEFAULT_MODEL) else chat.draft_model or None
    paths = ModelPaths(model, adapter, draft)
    is_named = (model, adapter) == (flags.model, flags.adapter_path) and draft in (None, flags.draft_model)
    if not (is_named or is_loopback(flags.host)):
        raise RequestError(ErrorKind.NOT_FOUND, "beyond loopback, this server loads only the model that its flags name")
    return paths
