"""The dashboard's guards and calls, without a browser."""

import http.client
import json
import threading
from urllib.parse import urlsplit

import pytest

from caches import plain
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.dashboard.api import CALLS
from kvstore_client.dashboard.server import Dashboard


def test_only_its_own_page_with_the_token_gets_an_answer(daemon):
    daemon.store().put([1], plain([1]))
    with Dashboard(daemon.client(), 0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        link = urlsplit(server.link)

        def status(method, path, body='{"model": "model"}', **headers):
            connection = http.client.HTTPConnection(link.netloc)
            connection.request(method, path, body if method == "POST" else None, headers)
            return connection.getresponse().status

        origin, evict = f"http://{link.netloc}", f"{link.path}evict"
        refused = [
            status("GET", "/"),
            status("GET", "/wrong/main.js"),
            status("GET", link.path, Host="elsewhere.test"),
            status("POST", "/evict", Origin=origin),
            status("POST", evict),
            status("POST", evict, Origin="http://127.0.0.1:1"),
            status("POST", evict, Origin="http://elsewhere.test", Host="elsewhere.test"),
        ]
        assert refused == [403] * 7
        assert [status("GET", link.path + name) for name in ("", "evict", "../server.py")] == [200, 404, 404]
        bodies = ("", "[]", "{}", '{"model": 1}', '{"model": "model", "prompt": ""}', '{"model": "\\ud800"}')
        assert [status("POST", evict, body, Origin=origin) for body in bodies] == [400] * 6
        wrong = [
            {"offset": -1},
            {"offset": 2**40},
            {"offset": "1"},
            {"search": 5},
            {"search": "\ud800"},
            {"tenant": []},
        ]
        for fields in wrong:
            body = json.dumps({"model": "model", "offset": 0} | fields)
            assert status("POST", f"{link.path}conversations", body, Origin=origin) == 400, fields
        once = urlsplit(server.one_time_link()).path
        assert [status("GET", once), status("GET", once)] == [303, 403]
        assert daemon.stats()["models"]
        assert (status("POST", evict, Origin=origin), daemon.stats()["models"]) == (200, [])
        server.shutdown()


@pytest.mark.parametrize("of_model", [False, True])
def test_pinning_again_cuts_no_longer_pin_short(in_process, of_model):
    client = in_process().client()
    assert client.for_id("model").put([1], plain([1]))
    listed_id = None if of_model else client.link.list("model").prompts[0].id
    until = client.link.pin(pb.PinRequest(target=pb.Target(name="model", prompt=listed_id), seconds=10**6)).until
    CALLS["pin"](client, {"model": "model", "prompt": listed_id, "seconds": 60})
    assert client.link.list("model").prompts[0].pinned_until > until - 60
