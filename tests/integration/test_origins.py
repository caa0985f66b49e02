"""No web page but one that the owner allows can use `serve`, on either engine."""

import json

import httpx2
import pytest

import tiny
import tiny_vlm
from kvstore.wire.errors import InvalidInput
from kvstore_client.api.access import AllowedOrigins
from servers import Server, VlmServer, user

pytestmark = pytest.mark.xdist_group("origins")

ALLOWED = "https://chat.example"


@pytest.fixture(scope="module", params=[Server, VlmServer])
def server(request, common_daemon, tmp_path_factory):
    save = tiny_vlm.save if request.param is VlmServer else tiny.save
    folder = save("llama", tmp_path_factory.mktemp("origins") / "llama")
    flags = ("--allowed-origins", f"{ALLOWED}/, Studio.example")
    with request.param(folder, *flags, address=common_daemon.address) as server:
        server.await_listening()
        yield server


def ask(server, method="POST", path="/v1/chat/completions", **headers):
    body = json.dumps({"model": "default_model", "messages": [user("A guess.")], "max_tokens": 1})
    with httpx2.Client(trust_env=False, timeout=60) as http:
        headers = {"Content-Type": "application/json"} | {
            name.replace("_", "-"): each for name, each in headers.items()
        }
        return http.request(method, f"http://127.0.0.1:{server.port}{path}", content=body, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "https://other.example", "Content_Type": "text/plain"},
        {"Origin": "null"},
        {"Origin": "http://localhost.other.example"},
        {"Origin": "http://127.0.0.1.other.example"},
        {"Origin": f"{ALLOWED}:444"},
        {"Origin": "http://["},
        {"Host": "other.example:8080"},
        {"Host": "other.example", "Origin": "http://other.example"},
    ],
)
def test_other_sites_and_other_hosts_names_are_refused(server, common_daemon, headers):
    asked = common_daemon.stats()["tokens_asked"]
    for method, path in (("POST", "/v1/chat/completions"), ("OPTIONS", "/v1/chat/completions"), ("GET", "/v1/models")):
        response = ask(server, method, path, **headers)
        assert (response.status_code, "--allowed-origins" in response.text) == (403, True)
        assert "access-control-allow-origin" not in response.headers
    assert common_daemon.stats()["tokens_asked"] == asked


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Host": "localhost:8080"},
        {"Host": "[::1]:8080"},
        {"Host": "0.0.0.0:8080"},
        {"Host": "studio.example:8080"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "http://[::1]:3000"},
        {"Origin": ALLOWED},
        {"Origin": "https://studio.example:8443"},
    ],
)
def test_programs_local_pages_and_allowed_ones_are_served(server, headers):
    response = ask(server, **headers)
    assert response.status_code == 200
    if origin := headers.get("Origin"):
        assert response.headers["access-control-allow-origin"] in (origin, "*")


def test_a_star_allows_all_and_a_path_is_refused():
    assert AllowedOrigins("*").refusal("https://other.example", "other.example", "127.0.0.1") is None
    assert AllowedOrigins("").refusal(None, "studio.local:8080", "192.168.1.5") is None
    assert AllowedOrigins("").refusal(None, "studio.local:8080", "::ffff:127.0.0.1")
    with pytest.raises(InvalidInput, match="--allowed-origins"):
        AllowedOrigins("https://chat.example/app")
