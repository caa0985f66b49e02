"""What the page can ask for. Each takes the JSON object of its request, and returns that of its reply."""

from collections.abc import Callable
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore_client.client import Client, as_dict
from kvstore_client.insight.misses import explained_misses
from kvstore_client.insight.prompts import previews
from kvstore_client.insight.status import problems_in

Json = dict[str, Any]

_MISSES = 8
_PROMPTS = 40
_PIN_SECONDS = 86400


def _target(request: Json) -> pb.Target:
    model, prompt = request.get("model"), request.get("prompt")
    if not (isinstance(model, str) and model and (prompt is None or (isinstance(prompt, str) and prompt))):
        raise InvalidInput("give a model, with or without a prompt")
    return pb.Target(name=model, prompt=prompt)


def _overview(client: Client, _: Json) -> Json:
    stats = as_dict(client.link.stats(with_history=True))
    return {"stats": stats, "problems": problems_in(stats), "misses": explained_misses(client, _MISSES)}


def _pin(client: Client, request: Json, seconds: int) -> Json:
    return as_dict(client.link.pin(pb.PinRequest(target=_target(request), seconds=seconds)))


CALLS: dict[str, Callable[[Client, Json], Json]] = {
    "overview": _overview,
    "prompts": lambda client, request: previews(client, _target(request).name, with_forks=_PROMPTS),
    "pin": lambda client, request: _pin(client, request, _PIN_SECONDS),
    "unpin": lambda client, request: _pin(client, request, 0),
    "evict": lambda client, request: as_dict(client.link.evict(pb.EvictRequest(target=_target(request)))),
}
