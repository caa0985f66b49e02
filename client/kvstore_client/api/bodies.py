"""Reads a request's body within limits, and parses it into a typed request."""

import functools
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request

from kvstore.wire.limits import MIB
from kvstore_client.api.errors import invalid
from kvstore_client.chat.events import ErrorKind, RequestError
from kvstore_client.chat.json_values import levels, without_lone_surrogates

MAX_BODY_BYTES = 128 * MIB
MAX_VALUES = 4_000_000
MAX_DEPTH = 100

Schema = TypeVar("Schema", bound=pydantic.BaseModel)


def drop_nulls(value: Any) -> Any:
    """Returns an object without its null fields, and any other value as it is."""
    if isinstance(value, dict) and None in value.values():
        return {key: each for key, each in value.items() if each is not None}
    return value


class Fields(pydantic.BaseModel):
    """Holds a JSON object's fields. A null counts as absent, and unknown fields are kept in `model_extra`."""

    model_config = pydantic.ConfigDict(extra="allow", allow_inf_nan=False, hide_input_in_errors=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return drop_nulls(value)


def text_means(key: str, **others: str) -> pydantic.BeforeValidator:
    """Returns a validator that reads a bare text as an object, which has it under `key`."""
    return pydantic.BeforeValidator(lambda value: {key: value, **others} if isinstance(value, str) else value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Item = TypeVar("_Item")
Many = Annotated[list[_Item], pydantic.Field(fail_fast=True), pydantic.BeforeValidator(_as_list)]
"""A list, for which one text may stand. It stops at its first bad item: a million errors would fill the memory."""


async def read_body(request: Request) -> bytearray:
    """Returns a request's body. One that declares too great a length is refused unread."""
    too_large = RequestError(ErrorKind.TOO_LARGE, f"a request's body can have at most {MAX_BODY_BYTES // MIB} MiB")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return body


def validate(schema: type[Schema], value: Any) -> Schema:
    """Returns a JSON value as a typed object, or raises an error that names the field at fault."""
    try:
        return schema.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        place, message = ".".join(map(str, first["loc"])), first["msg"].removeprefix("Value error, ")
        raise invalid(f"{place}: {message}" if place else message) from None


def _from_json(body: bytes | bytearray) -> Any:
    parse = functools.partial(pydantic_core.from_json, allow_inf_nan=False, cache_strings="keys")
    try:
        return parse(body)
    except ValueError:  # Looking for surrogates takes longer than parsing, and few bodies have one.
        return parse(without_lone_surrogates(body))


def parse_body(schema: type[Schema], body: bytes | bytearray) -> Schema:
    """Returns a body as a typed request. It can be slow, so call it off the event loop."""
    # The parser holds the GIL, and a small value takes twenty times its text in memory.
    if len(body) > MAX_VALUES and sum(map(body.count, b",[{")) > MAX_VALUES:
        raise RequestError(ErrorKind.TOO_LARGE, f"a body can have at most {MAX_VALUES:,} commas and opening brackets")
    try:
        value = _from_json(body)
    except ValueError as error:
        raise invalid(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(value, dict):
        raise invalid("the body must be a JSON object")
    if any(depth > MAX_DEPTH for depth, _ in enumerate(levels(value), 1)):
        raise invalid(f"the body is nested more than {MAX_DEPTH} levels deep")
    return validate(schema, value)
