"""Remembers what is slow to learn about a model, for as long as the model is loaded."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from kvstore_client.models.loaded import ChatModel

_P = ParamSpec("_P")
_T = TypeVar("_T")


def per_model(learn: Callable[Concatenate[ChatModel, _P], _T]) -> Callable[Concatenate[ChatModel, _P], _T]:
    """Caches a function of a model and of a few flags. Its result must not refer to the model, or it would live on."""
    known: dict[int, dict[Any, _T]] = {}
    lock = threading.Lock()

    @functools.wraps(learn)
    def cached(model: ChatModel, /, *flags: _P.args, **named: _P.kwargs) -> _T:
        key = (*flags, *named.items())
        with lock:
            if id(model) not in known:
                known[id(model)] = {}
                weakref.finalize(model, known.pop, id(model))
            results = known[id(model)]
            if key not in results:
                results[key] = learn(model, *flags, **named)
            return results[key]

    return cast(Callable[Concatenate[ChatModel, _P], _T], cached)
