"""What the page can ask for. Each takes the JSON object of its request, and returns that of its reply."""

from collections.abc import Callable
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.client import Client, as_dict
from kvstore_client.insight.conversations import find_conversations
from kvstore_client.insight.misses import about_the_rest, explain_all
from kvstore_client.insight.requests import workers_in
from kvstore_client.insight.status import problems_in

Json = dict[str, Any]

_MISSES_ON_A_PAGE = 5
_CONVERSATIONS_ON_A_PAGE = 10
_MAX_NUMBER = 2**31


def _text(request: Json, name: str) -> str | None:
    value = request.get(name)
    if not isinstance(value, str | None):
        raise InvalidInput(f"{name} must be text")
    return value


def _number(request: Json, name: str) -> int:
    value = request.get(name)
    if type(value) is not int or not 0 <= value < _MAX_NUMBER:
        raise InvalidInput(f"{name} must be a whole number, from 0 to {_MAX_NUMBER - 1}")
    return value


def _target(request: Json) -> pb.Target:
    model, prompt = _text(request, "model"), _text(request, "prompt")
    if not model or prompt == "":
        raise InvalidInput("give a model, with or without a prompt")
    return pb.Target(name=model, prompt=prompt)


def _last_offset(num_rows: int, limit: int) -> int:
    """Returns where the last page starts. The page that was asked for may have been evicted."""
    return max(num_rows - 1, 0) // limit * limit


def _misses(client: Client, offset: int) -> Json:
    response, limit = client.link.miss_groups(), _MISSES_ON_A_PAGE
    rows = explain_all(response)
    offset = min(offset, _last_offset(len(rows), limit))
    page = {"rows": rows[offset : offset + limit], "offset": offset, "limit": limit, "matching": len(rows)}
    return page | {"remark": about_the_rest(response, bool(rows))}


def _overview(client: Client, request: Json) -> Json:
    stats = as_dict(client.link.stats(with_history=True))
    return {"stats": stats, "problems": problems_in(stats), "misses": _misses(client, _number(request, "offset"))}


def _requests(client: Client, _: Json) -> Json:
    status = client.link.status()
    return {"workers": workers_in(status), "host": status.host}


def _conversations(client: Client, request: Json) -> Json:
    def page_at(offset: int) -> Json:
        found = find_conversations(
            client,
            _target(request).name,
            search=_text(request, "search") or "",
            tenant=_text(request, "tenant"),
            pinned=request.get("pinned") is True,
            offset=offset,
            limit=_CONVERSATIONS_ON_A_PAGE,
        )
        return found | {"offset": offset, "limit": _CONVERSATIONS_ON_A_PAGE}

    page = page_at(_number(request, "offset"))
    last = _last_offset(page["matching"], _CONVERSATIONS_ON_A_PAGE)
    return page_at(last) if page["offset"] > last else page


def _pin(client: Client, request: Json) -> Json:
    pin = pb.PinRequest(target=_target(request), seconds=_number(request, "seconds"), never_shortens=True)
    return as_dict(client.link.pin(pin))


def _preview(client: Client, request: Json) -> Json:
    target = _target(request)
    preview = as_dict(client.link.preview_evict(pb.EvictRequest(target=target)))
    return preview | {
        "conversations": 1 if target.prompt else find_conversations(client, target.name, limit=1)["total"]
    }


CALLS: dict[str, Callable[[Client, Json], Json]] = {
    "overview": _overview,
    "requests": _requests,
    "conversations": _conversations,
    "pin": _pin,
    "preview": _preview,
    "evict": lambda client, request: as_dict(client.link.evict(pb.EvictRequest(target=_target(request)))),
}
