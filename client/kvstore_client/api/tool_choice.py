"""Applies a request's choice of tools, however its API spells it."""

import dataclasses
from collections.abc import Sequence

from kvstore_client.api.errors import invalid
from kvstore_client.chat.request import ChatRequest, ToolChoice

_MODES = {"auto": ToolChoice.AUTO, "none": ToolChoice.NONE, "required": ToolChoice.REQUIRED, "any": ToolChoice.REQUIRED}


def with_tool_choice(request: ChatRequest, mode: str, names: Sequence[str] | None, is_parallel: bool) -> ChatRequest:
    """Returns the request with its choice, which `names` may narrow to some of its tools."""
    if mode not in _MODES:
        raise invalid(f"a tool_choice of {mode} is not supported")
    known = {tool.name for tool in request.tools}
    for name in names or ():
        if name not in known:
            raise invalid(f"tool_choice names {name or 'no tool'}, which is not among the tools")
    if _MODES[mode] is ToolChoice.REQUIRED and not (known if names is None else names):
        raise invalid("tool_choice requires a call, but there is no tool that can be called")
    allowed = None if names is None else tuple(names)
    return dataclasses.replace(
        request, tool_choice=_MODES[mode], allowed_tools=allowed, parallel_tool_calls=is_parallel
    )
