"""Asks the server at a port what it runs."""

import http.client
import json
import os
from contextlib import closing
from typing import Any
from urllib.parse import quote

from kvstore.wire.addresses import TcpAddress
from kvstore.wire.errors import KVStoreError, Unavailable
from kvstore_client.api.aliases import DEFAULT_MODEL, full_name
from kvstore_client.launch.agents import Endpoint

_ANSWER_SECONDS = 30.0
_CONTEXT_IF_UNKNOWN = 131_072
_LOOPBACK_OF = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


class Probe:
    """Talks to the address of serve's --host and --port, past any proxy. Raises Unavailable if no server is there."""

    def __init__(self, host: str, port: int, api_key: str | None) -> None:
        self.address, self._api_key = TcpAddress(_LOOPBACK_OF.get(host, host), port), api_key

    def is_listening(self) -> bool:
        """Returns whether `serve` has the port. Raises KVStoreError if another program has it, which is sent no key."""
        try:
            with closing(self._connect(_ANSWER_SECONDS)) as connection:
                connection.request("GET", "/health")
                health = json.load(connection.getresponse())
        except ConnectionRefusedError:
            return False
        except (ConnectionError, TimeoutError, http.client.HTTPException, ValueError):
            health = None
        except OSError as error:
            raise KVStoreError(f"cannot reach {self.address}: {error.strerror}") from None
        if not (isinstance(health, dict) and health.get("server") == "kvstore"):
            raise KVStoreError(f"another program, or an older kvstore, listens at {self.address}; give another --port")
        return True

    def await_model(self, model: str | None) -> Endpoint:
        """Returns once the server can answer for `model`, or for its own if that is None."""
        listed = {each["id"]: each for each in self._ask("/v1/models")["data"]}
        if own := listed.get(DEFAULT_MODEL):
            name, root = DEFAULT_MODEL, own["root"]
            if model and root not in (full_name(model), listed.get(model, {}).get("root")):
                # Each request for the other model would swap the two.
                raise KVStoreError(
                    f"the server at {self.address} runs {root}; leave out --model to use it, or give another --port"
                )
        elif model:
            name = root = full_name(model)
        else:
            raise KVStoreError(f"the server at {self.address} has no model of its own; give --model")
        # A count waits for the model as any request does, and needs its chat template, but computes nothing.
        self._ask("/v1/messages/count_tokens", {"model": name, "messages": [{"role": "user", "content": "Hello"}]})
        context = self._ask(f"/v1/models/{quote(name)}")["context_length"] or _CONTEXT_IF_UNKNOWN
        return Endpoint(f"http://{self.address}", name, os.path.basename(root), context, self._api_key)

    def _connect(self, timeout: float | None) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(self.address.host, self.address.port, timeout=timeout)

    def _ask(self, path: str, body: object = None) -> Any:
        headers = {"Content-Type": b"application/json", "x-api-key": (self._api_key or "").encode()}
        try:
            with closing(self._connect(None)) as connection:  # A download and a load take as long as they take.
                connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
                response = connection.getresponse()
                answer = json.load(response)
        except (OSError, http.client.HTTPException):
            raise Unavailable(f"the server at {self.address} has stopped") from None
        if response.status == http.client.UNAUTHORIZED:
            raise KVStoreError(f"the server at {self.address} wants its key; set KVSTORE_API_KEY, or give --api-key")
        if response.status != http.client.OK:
            kind = Unavailable if response.status == http.client.SERVICE_UNAVAILABLE else KVStoreError
            raise kind(f"the server at {self.address} says: {answer['error']['message']}")
        return answer
