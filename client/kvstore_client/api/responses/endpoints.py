"""Joins the Responses API to its store: a request that goes on from a stored response, and the routes that read one."""

import dataclasses
import json
from typing import Annotated, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvstore_client.api.bodies import Fields, validate
from kvstore_client.api.errors import invalid
from kvstore_client.api.media import MediaLoader
from kvstore_client.api.reply import Json, new_id, to_json
from kvstore_client.api.responses.items import Transcript, read_items
from kvstore_client.api.responses.reply import ResponsesReply
from kvstore_client.api.responses.request import ResponsesBody, translate
from kvstore_client.api.responses.store import Origin, ResponseStore, StoredResponse
from kvstore_client.api.salts import tenant_of
from kvstore_client.caching.held import HeldTokens
from kvstore_client.transport.evictions import now


class _Page(Fields):
    after: str | None = None
    limit: Annotated[int, Field(ge=1)] | None = None
    order: Literal["asc", "desc"] = "desc"


def _listed(item: Json) -> Json:
    """Returns an input item in full, as the SDK's types have it."""
    item = item | {"id": item.get("id") or new_id("item_"), "type": item.get("type") or "message"}
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        is_output = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        item["content"] = [{**part, "text": text}]
    return item


class StoredResponses:
    """Serves the parts of the API that remember. Its methods can be slow, so call them off the event loop."""

    def __init__(self, store: ResponseStore, default_tenant: str | None) -> None:
        self._store, self._default_tenant = store, default_tenant

    def begin(self, body: ResponsesBody, tenant: str | None, media: MediaLoader) -> ResponsesReply:
        """Returns the reply to a request, which stores itself when it is finished unless the request forbids that."""
        owner, begun_at = (tenant, body.cache_salt), now()
        # Without cache_write, a response is stored only if the request says so.
        is_stored = body.store and (body.cache_write or "store" in body.model_fields_set)
        self._store.hear_of_evictions()
        previous = self._store.get(body.previous_response_id, owner) if body.previous_response_id else None
        body = body.model_copy(update={"input": self._store.resolve(body.input, owner), "store": is_stored})
        translation = translate(body, tenant, media, previous.chain() if previous else ())
        # It has the text of stored responses, which an eviction since their reading would cover.
        translation = translation._replace(request=dataclasses.replace(translation.request, begun_at=begun_at))
        if not is_stored:
            return ResponsesReply(body, translation, keep=None)
        asked, input_items = translation.added, to_json([_listed(item) for item in body.input]).encode()

        def keep(response: Json, tokens: HeldTokens | None) -> None:
            # The output is read as if the client had sent it back, so both ways of going on give one prompt.
            added = Transcript(asked.messages + read_items(response["output"], media).messages, asked.tools)
            stored = StoredResponse(response["id"], owner, previous, added, to_json(response).encode(), input_items)
            stored.origin = Origin.of(tokens, previous) if tokens else None
            self._store.add(stored)

        return ResponsesReply(body, translation, keep)

    def _find(self, http: Request) -> StoredResponse:
        owner = tenant_of(http.headers, self._default_tenant), http.query_params.get("cache_salt")
        self._store.hear_of_evictions()
        return self._store.get(http.path_params["id"], owner)

    def get(self, http: Request) -> Response:
        """Returns a stored response."""
        if http.query_params.get("stream") == "true":
            raise invalid("a stored response cannot be streamed")
        return Response(self._find(http).body, media_type="application/json")

    def delete(self, http: Request) -> Response:
        """Deletes a stored response."""
        stored = self._find(http)
        self._store.delete(stored.id, stored.owner)
        return JSONResponse({"id": stored.id, "object": "response.deleted", "deleted": True})

    def input_items(self, http: Request) -> Response:
        """Returns a page of the items that a stored response's request sent."""
        page, items = validate(_Page, dict(http.query_params)), json.loads(self._find(http).input_items)
        if page.order == "desc":
            items.reverse()
        if page.after:
            ids = [item["id"] for item in items]
            if page.after not in ids:
                raise invalid(f"after: there is no item {page.after}")
            items = items[ids.index(page.after) + 1 :]
        shown = items[: page.limit]
        ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
        return JSONResponse({"object": "list", "data": shown, **ends, "has_more": len(shown) < len(items)})
