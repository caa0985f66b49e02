"""The app on uvicorn, before a service that plays given events: for what no model does at will, such as to stall."""

import asyncio
import json
import logging
import socket
import threading
from contextlib import contextmanager

import anthropic
import httpx2
import openai
import pydantic
import pytest
import uvicorn
from anthropic.types import Message, RawMessageStreamEvent
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from harness import until
from kvstore_client.api.access import AllowedOrigins
from kvstore_client.api.app import ApiOptions, create_app
from kvstore_client.api.service import ModelInfo
from kvstore_client.chat.events import (
    Accepted,
    CallArguments,
    CallStarted,
    ErrorKind,
    Finished,
    FinishReason,
    Logprob,
    Logprobs,
    Progress,
    PromptTooLong,
    Reasoning,
    RequestError,
    Started,
    Text,
)

pytestmark = pytest.mark.xdist_group("api-wire")

KEY, SECRET = "sesame", "the private prompt"
HELLO = [{"role": "user", "content": SECRET}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/completions": {"prompt": SECRET},
    "/v1/messages": {"messages": HELLO},
    "/v1/responses": {"input": HELLO},
}
START = [Accepted(10), Progress(4, 10), Started(4)]
END = Finished(FinishReason.END, 2)
ODD = 'é "\\\n\u2028😀'


class Player:
    """Plays `steps`: events, errors to raise, and seconds to wait."""

    is_stopping, loaded_model = False, "org/model"

    def __init__(self):
        self.steps, self.requests, self.running = [], [], 0

    def models(self):
        return [ModelInfo("org/model", 4096, "org/model")]

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            for step in self.steps:
                if isinstance(step, Exception):
                    raise step
                if isinstance(step, float):
                    await asyncio.sleep(step)
                else:
                    yield [step]
        finally:
            self.running -= 1


class Site:
    def __init__(self, player, port):
        self.player, self.port = player, port
        url, options = f"http://127.0.0.1:{port}", {"api_key": KEY, "max_retries": 0}
        self.http = httpx2.Client(base_url=url, trust_env=False, timeout=30)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", http_client=self.http, **options)
        self.anthropic = anthropic.Anthropic(base_url=url, http_client=self.http, **options)

    def play(self, *steps):
        self.player.steps = steps

    def post(self, path, **fields):
        return self.http.post(path, json=BODIES[path] | fields, headers={"x-api-key": KEY})

    def events(self, path, **fields):
        lines = self.post(path, stream=True, **fields).text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]

    @contextmanager
    def raw(self, line, *headers, body=b""):
        with socket.create_connection(("127.0.0.1", self.port), 30) as connection:
            head = "\r\n".join([f"{line} HTTP/1.1", "Host: localhost", f"x-api-key: {KEY}", *headers, "", ""])
            connection.sendall(head.encode() + body)
            yield connection


@pytest.fixture(scope="module")
def site():
    player = Player()
    options = ApiOptions(AllowedOrigins(""), KEY, is_loopback=False, default_tenant="home", keepalive_seconds=0.2)
    server = uvicorn.Server(uvicorn.Config(create_app(player, options), log_config=None, access_log=False))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        site = Site(player, listener.getsockname()[1])
        with site.http:
            yield site
        server.should_exit = True
        thread.join()


def test_every_body_and_event_has_its_sdks_type(site):
    chosen = Logprob(7, "é", -0.5, (Logprob(7, "é", -0.5), Logprob(8, "b", float("-inf"))))
    thought, said = [Reasoning(ODD), Reasoning("!")], [Logprobs((chosen,)), Text(ODD)]
    calls = [CallStarted("f"), CallArguments('{"a"'), CallArguments(":1}"), CallStarted("f"), CallArguments("{}")]
    site.play(*START, *thought, *said, *calls, Finished(FinishReason.TOOL_CALLS, 9, 2))
    chat = ChatCompletion.model_validate(site.post("/v1/chat/completions", logprobs=True).json())
    (entry,) = chat.choices[0].logprobs.content
    assert (entry.id, entry.bytes, [each.logprob for each in entry.top_logprobs]) == (7, [195, 169], [-0.5, -9999])
    assert (chat.choices[0].message.content, chat.usage.completion_tokens_details.reasoning_tokens) == (ODD, 2)
    chunks = [ChatCompletionChunk.model_validate(each).choices[0] for each in site.events("/v1/chat/completions")]
    assert [each.index for chunk in chunks for each in chunk.delta.tool_calls or ()] == [0, 0, 0, 1, 1]
    assert [chunk.logprobs.content for chunk in chunks if chunk.logprobs] == [[entry]]

    message = Message.model_validate(site.post("/v1/messages").json())
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (6, 4)
    assert pydantic.TypeAdapter(list[RawMessageStreamEvent]).validate_python(site.events("/v1/messages"))

    assert Response.model_validate(site.post("/v1/responses").json()).output[1].content[0].logprobs[0].token == "é"
    events = pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(site.events("/v1/responses"))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[-1].response.output
    assert "".join(each.delta for each in events if each.type == "response.reasoning_summary_text.delta") == ODD + "!"

    site.play(*START, *said, *said, END)
    logprobs = Completion.model_validate(site.post("/v1/completions", logprobs=2).json()).choices[0].logprobs
    assert (logprobs.token_logprobs, logprobs.text_offset, logprobs.top_logprobs[0]["é"]) == ([-0.5] * 2, [0, 1], -0.5)


@pytest.mark.parametrize(
    ("tool", "arguments", "fields"),
    [
        ({"type": "shell"}, {"commands": ["ls"]}, {"type": "shell_call", "action": {"commands": ["ls"]}}),
        ({"type": "apply_patch"}, {"type": "delete_file", "path": "a"}, {"type": "apply_patch_call"}),
        (
            {"type": "tool_search", "execution": "client"},
            {"q": "a"},
            {"type": "tool_search_call", "execution": "client"},
        ),
    ],
)
def test_calls_of_built_in_tools_go_both_ways(site, tool, arguments, fields):
    site.play(*START, CallStarted(tool["type"]), CallArguments(json.dumps(arguments)), END)
    response = site.events("/v1/responses", tools=[tool])[-1]["response"]
    Response.model_validate(response)
    assert response["output"][0].items() >= fields.items()
    site.post("/v1/responses", input=response["output"])
    (call,) = site.player.requests[-1].messages[0].tool_calls
    assert (call.name, json.loads(call.arguments)) == (tool["type"], arguments)


def test_a_call_that_is_cut_short_says_so(site):
    site.play(*START, CallStarted("f"), CallArguments('{"a":'), Finished(FinishReason.LENGTH, 3))
    assert site.post("/v1/chat/completions").json()["choices"][0]["finish_reason"] == "length"
    message = site.post("/v1/messages").json()
    assert (message["stop_reason"], message["content"][0]["input"]) == ("max_tokens", {})
    last = site.events("/v1/responses")[-1]
    assert (last["type"], last["response"]["output"][0]["status"]) == ("response.incomplete", "incomplete")


def test_omitted_thinking_comes_back_in_its_signature(site):
    site.play(*START, Reasoning(ODD), Text("Hi."), END)
    options = {"model": "m", "max_tokens": 9, "thinking": {"type": "adaptive", "display": "omitted"}}
    with site.anthropic.messages.stream(messages=HELLO, **options) as stream:
        content = stream.get_final_message().content
    assert content[0].thinking == ""
    site.anthropic.messages.create(messages=[*HELLO, {"role": "assistant", "content": content}, *HELLO], **options)
    assert site.player.requests[-1].messages[1].reasoning == ODD


def test_each_sdk_sees_events_while_the_server_is_silent(site):
    site.play(0.6, *START, Text("A"), 0.6, Text("B"), END)
    with site.openai.chat.completions.stream(
        model="m", messages=HELLO, stream_options={"include_usage": True}
    ) as stream:
        texts = [
            event.chunk.choices[0].delta.content for event in stream if event.type == "chunk" and event.chunk.choices
        ]
        final = stream.get_final_completion()
    assert None in texts[: texts.index("A")] and None in texts[texts.index("A") : texts.index("B")]
    assert (final.choices[0].message.content, final.usage.prompt_tokens_details.cached_tokens) == ("AB", 4)

    with site.anthropic.messages.stream(model="m", max_tokens=9, messages=HELLO) as stream:
        events, final = list(stream), stream.get_final_message()
    assert [event.type for event in events[:2]] == ["message_start", "message_delta"]
    assert "" in [event.delta.text for event in events if event.type == "content_block_delta"]
    assert ([block.text for block in final.content], final.stop_reason) == (["AB"], "end_turn")
    assert (final.usage.input_tokens, final.usage.cache_read_input_tokens, final.usage.output_tokens) == (6, 4, 2)

    with site.openai.responses.stream(model="m", input="Hi.") as stream:
        types, final = [event.type for event in stream], stream.get_final_response()
    first_text = types.index("response.output_text.delta")
    assert types[:first_text].count("response.in_progress") > 1 and "response.in_progress" in types[first_text:]
    assert final.output_text == "AB"


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_stream_reports_its_prefill_and_ends_with_done(site, path):
    site.play(*START, Text("A"), END)
    text = site.post(path, stream=True, stream_options={}).text
    assert ": keepalive 4/10\n\n" in text and text.endswith("data: [DONE]\n\n") and "usage" not in text


@pytest.mark.parametrize("path", BODIES)
def test_an_early_error_has_a_status_even_in_a_stream(site, path):
    for kind, status in ((ErrorKind.INVALID, 400), (ErrorKind.NOT_FOUND, 404), (ErrorKind.UNAVAILABLE, 503)):
        site.play(Accepted(3), RequestError(kind, "why"))
        answer = site.post(path, stream=True)
        assert (answer.status_code, answer.json()["error"]["message"]) == (status, "why")


def test_a_late_error_ends_the_stream_as_each_sdk_expects(site):
    site.play(0.6, PromptTooLong(9, 8, "no memory"))
    with pytest.raises(openai.APIError, match="prompt is too long: 9 tokens > 8 maximum; no memory"):
        list(site.openai.chat.completions.create(model="m", messages=HELLO, stream=True))
    site.play(*START, Text("A"), RequestError(ErrorKind.INTERNAL, "broken"))
    with pytest.raises(anthropic.APIStatusError, match="broken"):
        list(site.anthropic.messages.create(model="m", max_tokens=9, messages=HELLO, stream=True))
    *_, last = site.openai.responses.create(model="m", input="Hi.", stream=True)
    assert (last.type, last.response.error.code) == ("response.failed", "server_error")


def test_an_unexpected_error_is_logged_without_its_message(site, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("kvstore_client"), "propagate", True)
    site.play(ValueError(SECRET))
    assert site.post("/v1/messages").status_code == 500
    monkeypatch.setattr(site.player, "models", lambda: {}[SECRET])
    assert site.http.get("/v1/models", headers={"x-api-key": KEY}).status_code == 500
    assert "ValueError" in caplog.text and "KeyError" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize("stray", [b"", b"\r\n"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_cancels_its_request(site, stream, stray):
    site.play(100.0)
    body = json.dumps({"messages": HELLO, "stream": stream}).encode()
    with site.raw("POST /v1/messages?beta=true", f"Content-Length: {len(body)}", body=body) as connection:
        until(lambda: site.player.running)
        connection.sendall(stray)
    until(lambda: not site.player.running)


def test_the_key_is_taken_in_either_header(site):
    for headers, status in (
        ({}, 401),
        ({"Authorization": "Bearer wrong", "x-api-key": b"\xff"}, 401),
        ({"Authorization": KEY}, 401),
        ({"Authorization": f"Bearer {KEY}", "x-api-key": "wrong"}, 200),
        ({"x-api-key": KEY}, 200),
    ):
        assert site.http.get("/v1/models", headers=headers).status_code == status
    assert site.http.post("/v1/messages").json()["error"]["type"] == "authentication_error"
    assert site.http.get("/health").json() == {"status": "ok", "server": "kvstore"}
    assert site.http.get("/health", headers={"x-api-key": KEY}).json()["loaded_model"] == "org/model"
    asking = {"Origin": "http://localhost:3000", "Access-Control-Request-Headers": "authorization"}
    preflight = site.http.options("/v1/messages", headers=asking)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (204, "authorization")


def test_headers_come_before_the_default_tenant(site):
    site.play(*START, END)
    for headers, salt in (({}, "home"), ({"X-Tenant-Id": "b"}, "b"), ({"X-APC-Tenant": "a"}, "a")):
        site.openai.responses.create(model="m", input="Hi.", extra_headers=headers)
        assert site.player.requests[-1].salt == salt


def test_a_client_cannot_override_the_tenant_that_a_proxy_names(site):
    site.play(*START, END)
    with pytest.raises(openai.BadRequestError, match="two tenants"):
        site.openai.responses.create(model="m", input="Hi.", extra_headers={"X-Tenant-Id": "b", "X-APC-Tenant": "a"})


def test_beyond_loopback_no_file_is_opened(site):
    content = [{"type": "video", "video": __file__}]
    answer = site.post("/v1/chat/completions", messages=[{"role": "user", "content": content}])
    assert (answer.status_code, "data URL" in answer.text) == (400, True)


def test_a_websocket_gets_the_status_at_which_codex_falls_back(site):
    upgrade = (
        "Connection: Upgrade",
        "Upgrade: websocket",
        "Sec-WebSocket-Version: 13",
        f"Sec-WebSocket-Key: {'A' * 22}==",
    )
    for origin, status in (("http://localhost", b"426"), ("https://other.example", b"403")):
        with site.raw("GET /v1/responses", *upgrade, f"Origin: {origin}") as connection:
            assert connection.recv(4096).split()[1] == status


def test_a_body_without_a_length_is_bounded_too(site, monkeypatch):
    monkeypatch.setattr("kvstore_client.api.bodies.MAX_BODY_BYTES", 1000)
    answer = site.http.post("/v1/messages", content=iter([b" " * 600] * 2), headers={"x-api-key": KEY})
    assert answer.status_code == 413


def test_models_and_other_paths(site):
    assert site.openai.models.retrieve("org/model").context_length == 4096
    assert [model.max_input_tokens for model in site.anthropic.models.list()] == [4096]
    for path in (
        "/v1/embeddings",
        "/audio/speech",
        "/v1/cache/reset",
        "/v1/cluster",
        "/v1/responses/compact",
        "/other",
    ):
        answer = site.http.post(path, headers={"x-api-key": KEY})
        assert (answer.status_code, "mlx_vlm.server" in answer.text) == (404, path != "/other")
