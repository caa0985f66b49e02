"""What does not depend on a model's format: tenants, stored responses, overflow, bad bodies and the SDKs' options."""

import json
import socket
import time

import anthropic
import httpx2
import openai
import pydantic
import pytest

import scripted
import tiny_vlm
from api_clients import APIS, MODEL, Chat, Messages, Responses
from harness import EVERYTHING, until
from kvstore.v1 import kvstore_pb2 as pb
from scripted import say
from servers import Server, VlmServer, anthropic_api, user

pytestmark = pytest.mark.xdist_group("api-serve")

CONTEXT = 20_000
SECRET = "periwinkle"
SALTED = {"cache_salt": "chat"}
OVERFLOW = rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum"
TOO_LONG = "word " * (CONTEXT + 1)

every_api = pytest.mark.parametrize("api", APIS)


@pytest.fixture(scope="module", params=[Server, VlmServer])
def server(request, common_daemon, tmp_path_factory):
    engine = "mlx-vlm" if request.param is VlmServer else "mlx-lm"
    folder = scripted.save(tmp_path_factory.mktemp("api") / engine, "qwen3.6", engine)
    flags = ("--trust-remote-code", "--max-context", CONTEXT, "--log-level", "DEBUG")
    with request.param(folder, *flags, address=common_daemon.address) as server:
        server.await_listening()
        yield server
        assert "Traceback" not in server.log and SECRET not in server.log


def test_tenants_share_nothing_and_one_salt_has_many_spellings(server):
    def hits(api, headers=None, **fields):
        talk = api(server, f"The {SECRET} of tenants.").say("Hello.")
        return talk.reply(extra_headers=headers, extra_body=fields).cached_tokens > 0

    assert not hits(Chat, {"X-Tenant-Id": "a"})
    assert hits(Messages, {"X-APC-Tenant": "a"}) and hits(Responses, cache_salt="a")
    assert not hits(Messages, {"X-Tenant-Id": "b"}) and not hits(Responses)
    assert not hits(Chat, {"X-Tenant-Id": "a"}, cache_salt="b")
    assert hits(Responses, {"X-APC-Tenant": "a"}, cache_salt="b")
    with pytest.raises(openai.BadRequestError, match="cache_salt"):
        hits(Chat, cache_salt="a\nb")


def test_an_evicted_tenant_is_not_served_or_stored_again(server, common_daemon):
    def ask(tenant):
        talk = Responses(server, f"The {SECRET} of evictions.").say("Hello.")
        cached = talk.reply(store=True, extra_headers={"X-Tenant-Id": tenant}, extra_body=SALTED).cached_tokens
        return cached, talk.response

    def retrieve(tenant):
        return server.api.responses.retrieve(
            stored[tenant].id, extra_headers={"X-Tenant-Id": tenant}, extra_query=SALTED
        )

    stored = {tenant: ask(tenant)[1] for tenant in ("alice", "bob")}
    common_daemon.evict(pb.EvictRequest(tenant={"salt": "alice"}))
    with pytest.raises(openai.NotFoundError):
        retrieve("alice")
    assert retrieve("bob") and ask("bob")[0] > 0
    assert [ask("alice")[0] > 0 for _ in range(2)] == [False, True]
    common_daemon.evict(EVERYTHING)
    assert ask("bob")[0] == 0
    with pytest.raises(openai.NotFoundError):
        retrieve("bob")


def test_an_evicted_chat_takes_its_stored_responses_and_no_others(server, common_daemon):
    def ask(text, previous=openai.omit):
        talk = Responses(server, "One prompt is evicted.").say(text)
        talk.reply(store=True, previous_response_id=previous, extra_body={"cache_salt": "one prompt"})
        return talk.response.id

    def is_stored(response_id):
        url = f"http://127.0.0.1:{server.port}/v1/responses/{response_id}"
        return httpx2.get(url, params={"cache_salt": "one prompt"}, trust_env=False).is_success

    common_daemon.evict(EVERYTHING)
    kept, first = ask("Stay."), ask(f"The {SECRET} is here.")
    second = ask("And a longer message follows it.", first)
    with common_daemon.client() as client:
        (model,) = until(lambda: client.stats()["models"])

        def longest():
            return max(client.link.list(model["id"]).prompts, key=lambda each: each.tokens)

        ask("Stay.")  # It waits for the saves before it.
        common_daemon.evict(pb.EvictRequest(target={"name": model["id"], "prompt": longest().id}))
    assert [is_stored(each) for each in (kept, first, second)] == [True, False, False]


def test_no_work_ahead_or_save_follows_an_eviction_or_a_request_without_cache_write(server, common_daemon):
    def begin(api):
        return api(server, "Nothing is written. " * 9).say(say("Yes.", "Some thought.")), {"cache_write": False}

    Chat(server, "Evicted before the server is idle. " * 9).say(say("Yes.", "Some thought.")).reply()
    common_daemon.evict(EVERYTHING)
    for api in (*APIS, Chat):
        talk, private = begin(api)
        options = {"store": openai.omit} if api is Responses else {}
        assert talk.reply(extra_body=private, **options).cached_tokens == 0
        if api is Responses:
            with pytest.raises(openai.NotFoundError):
                server.api.responses.retrieve(talk.response.id)
    assert [server.complete("Once. " * 9, cache_write=False).cached_tokens for _ in range(2)] == [0, 0]
    logged = len(server.log)
    time.sleep(0.6)  # Longer than a server waits before it works ahead.
    assert common_daemon.stats()["models"] == [] and "ahead" not in server.log[logged:]
    begin(Chat)[0].reply()
    assert all(begin(api)[0].reply(extra_body=private).cached_tokens for api in APIS)


def test_three_ways_to_go_on_from_a_response_give_one_prompt(server):
    tool = {"name": "ls", "description": "Lists.", "parameters": {"type": "object", "properties": {}}}
    talk = Responses(server, "Be brief.", [tool], stream=True).say(say("Looking.", "Hm.", [("ls", {})]))
    first, stored = talk.reply(store=True), talk.response
    asked, result = talk.history[0], talk.result(talk.call_ids[0], "Two files.")
    chained = Responses(server, "Be brief.", [tool]).reply(input=[result], previous_response_id=stored.id)
    assert chained.cached_tokens >= first.prompt_tokens + first.completion_tokens - 1
    references = [{"type": "item_reference", "id": item.id} for item in stored.output]
    referring = Responses(server, "Be brief.", [tool]).reply(input=[asked, *references, result])
    assert chained.text == referring.text == talk.answer_calls("Two files.").reply().text


def test_a_stored_response_belongs_to_its_tenant(server):
    mine, other = (server.api.with_options(default_headers={"X-Tenant-Id": name}).responses for name in "ab")
    made = mine.create(model=MODEL, input=[user("One."), user("Two."), user("Three.")])
    posing = server.api.with_options(default_query={"cache_salt": "a"}).responses
    for api in (other, posing, server.api.responses):
        for attempt in (api.retrieve, api.delete, api.cancel, api.input_items.list):
            with pytest.raises(openai.NotFoundError):
                attempt(made.id)
        for fields in ({"previous_response_id": made.id}, {"input": [{"id": made.output[0].id}]}):
            with pytest.raises(openai.NotFoundError):
                api.create(**{"model": MODEL, "input": "Go on."} | fields)
    assert mine.retrieve(made.id) == made
    assert [item.content[0].text for item in mine.input_items.list(made.id, limit=2)] == ["Three.", "Two.", "One."]
    mine.delete(made.id)
    for gone in (made, mine.create(model=MODEL, input="One.", store=False)):
        with pytest.raises(openai.NotFoundError):
            mine.retrieve(gone.id)


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_has_the_words_that_make_each_agent_compact(server, stream):
    with pytest.raises(anthropic.BadRequestError, match=OVERFLOW) as caught:
        Messages(server, "S", stream=stream).say(TOO_LONG).reply()
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    with pytest.raises(openai.BadRequestError, match=OVERFLOW) as caught:
        Chat(server, "S", stream=stream).say(TOO_LONG).reply()
    assert (caught.value.code, caught.value.type) == ("context_length_exceeded", "invalid_request_error")
    if stream:
        *_, last = server.api.responses.create(model=MODEL, input=TOO_LONG, stream=True)
        assert (last.type, last.response.error.code) == ("response.failed", "context_length_exceeded")
    else:
        with pytest.raises(openai.BadRequestError, match=OVERFLOW) as caught:
            server.api.responses.create(model=MODEL, input=TOO_LONG)
        assert caught.value.code == "context_length_exceeded"


def test_a_huge_text_is_refused_and_its_count_is_close(server):
    huge = TOO_LONG * 40
    with pytest.raises(openai.BadRequestError, match=OVERFLOW):
        Chat(server, "S").say(huge).reply()
    counted = server.api.responses.input_tokens.count(model=MODEL, input=huge).input_tokens
    part = server.api.responses.input_tokens.count(model=MODEL, input=TOO_LONG[:CONTEXT]).input_tokens
    assert counted == pytest.approx(part * len(huge) / CONTEXT, rel=0.02)


def test_a_sampler_that_only_one_engine_has_is_no_error(server):
    assert Chat(server, "S").say(say("Yes.")).reply(extra_body={"typical_p": 0.9, "top_k": -1}).text == "Yes."


def test_counts_are_those_of_the_prompt_and_the_context_is_listed(server):
    with anthropic_api(server) as api:
        count = api.beta.messages.count_tokens
        short = count(model=MODEL, system="S", messages=[user("Hi.")], thinking={"type": "adaptive"}).input_tokens
        assert count(model=MODEL, messages=[user(TOO_LONG)]).input_tokens > CONTEXT
    counted = server.api.responses.input_tokens.count(model=MODEL, instructions="S", input="Hi.", reasoning={})
    assert short == counted.input_tokens == Chat(server, "S").say("Hi.").reply().prompt_tokens
    assert server.api.models.retrieve(MODEL).context_length == CONTEXT


@every_api
def test_a_limit_and_a_stop_word_end_a_reply(server, api):
    talk = api(server, "S", stream=True).say(say("one two three four five six seven eight nine ten"))
    cut = talk.reply(**talk.limit(6))
    assert (cut.completion_tokens, cut.finish) == (6, api.FINISHES[2])
    talk = api(server, "S", stream=True).say(say("one two three"))
    stopped = talk.reply(extra_body={"stop_sequences" if api is Messages else "stop": [" three"]})
    assert (stopped.text, stopped.finish) == ("one two", "stop_sequence" if api is Messages else api.FINISHES[0])


def test_template_arguments_and_a_budget_reach_the_model(server):
    directive = say("Yes.", "one two three four five six seven eight nine ten")
    for is_enabled in (False, True):
        fields = {"chat_template_kwargs": {"enable_thinking": is_enabled}}
        turn = Chat(server, "S").say(directive).reply(reasoning_effort=None, extra_body=fields)
        assert (bool(turn.reasoning), turn.text) == (is_enabled, "Yes.")
    turn = Messages(server, "S").say(directive).reply(thinking={"type": "enabled", "budget_tokens": 3})
    assert turn.reasoning.startswith("one") and "six" not in turn.reasoning


def test_any_template_argument_reaches_the_template(server):
    def length(**arguments):
        talk = Chat(server, "S").say("One.").say("Done.", "assistant").say("Two.")
        talk.history[1]["reasoning"] = "Some long thoughts."
        return talk.reply(extra_body={"chat_template_kwargs": arguments}).prompt_tokens

    assert length(preserve_thinking=False) < length(preserve_thinking=True)


class Verdict(pydantic.BaseModel):
    is_ripe: bool


def test_structured_output_is_enforced_through_each_sdks_parser(server):
    asked = [user(say("Not JSON at all."))]
    chat = server.api.chat.completions.parse(model=MODEL, messages=asked, response_format=Verdict)
    response = server.api.responses.parse(model=MODEL, input=asked, text_format=Verdict)
    with anthropic_api(server) as api:
        message = api.messages.parse(model=MODEL, messages=asked, max_tokens=99, output_format=Verdict)
    parsed = chat.choices[0].message.parsed, response.output_parsed, message.parsed_output
    assert [type(each) for each in parsed] == [Verdict] * 3


@pytest.mark.filterwarnings("ignore:deprecated")
def test_logprobs_and_completions(server):
    nulls = dict.fromkeys(("temperature", "top_p", "stop", "seed", "n", "max_tokens", "tools", "logit_bias"))
    options = {"model": MODEL, "messages": [user(say("one two"))], "reasoning_effort": "none"} | nulls
    whole = server.api.chat.completions.create(**options, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [(each.token, each.top_logprobs[0].token) for each in whole[:2]] == [("one", "one"), (" two", " two")]
    chunks = server.api.chat.completions.create(**options, logprobs=True, top_logprobs=2, stream=True)
    streamed = [each for chunk in chunks if chunk.choices[0].logprobs for each in chunk.choices[0].logprobs.content]
    assert [each.id for each in streamed] == [each.id for each in whole]
    options = {"model": MODEL, "prompt": say("<think>raw</think>")}
    assert server.api.completions.create(**options).choices[0].text == "<think>raw</think>"
    assert (
        "".join(each.choices[0].text for each in server.api.completions.create(**options, stream=True))
        == "<think>raw</think>"
    )


@pytest.mark.parametrize("path", ["/chat/completions", "/v1/messages?beta=true", "/responses"])
def test_a_bad_body_gets_a_status_and_is_not_logged(server, path):
    secret = SECRET.encode()
    wrong_type = json.dumps({"messages": [{"role": [SECRET]}], "input": [{"role": [SECRET]}]}).encode()
    with httpx2.Client(trust_env=False, timeout=60) as http:
        for body in (secret, b'{"a":"\xff%s"}' % secret, b"[" * 100_000 + secret, b'["%s"]' % secret, wrong_type):
            answer = http.post(f"http://127.0.0.1:{server.port}{path}", content=body)
            assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    with post(server, path, secret, length=10**12) as connection:
        assert connection.recv(4096).split()[1] == b"413"
    assert SECRET not in server.log


def post(server, path, body, length=None):
    connection = socket.create_connection(("127.0.0.1", server.port), 60)
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_events_flow_while_a_request_waits_and_a_hang_up_frees_its_place(launch, common_daemon, tmp_path):
    flags = ("--trust-remote-code", "--decode-concurrency", 1, "--prompt-concurrency", 1)
    folder, env = scripted.save(tmp_path / "model", "qwen3.6"), {"MLX_VLM_STREAM_KEEPALIVE_INTERVAL": "0.1"}
    server = launch(folder, *flags, address=common_daemon.address, env=env)
    server.await_listening()  # The model is still loading.
    endless = json.dumps({"prompt": "Colours:", "max_tokens": 200_000, "stream": True}).encode()
    asked = {"model": MODEL, "stream": True}
    hello = [user(say("Hello."))]
    with post(server, "/v1/completions", endless) as holder, anthropic_api(server) as api:
        with holder.makefile("rb") as lines:
            assert any(b'"text":" ' in line for line in lines)
        streams = [
            server.api.chat.completions.create(messages=hello, **asked),
            api.messages.create(messages=hello, max_tokens=99, **asked),
            server.api.responses.create(input=hello, **asked),
        ]
        for stream in streams:
            assert all('"Hello' not in next(stream).to_json() for _ in range(4))
        holder.sendall(b"\r\n")
        holder.close()
        for stream in streams:
            assert any('"Hello' in event.to_json() for event in list(stream))


def test_an_image_is_one_prompt_on_every_api(launch, common_daemon, tmp_path):
    server = launch(tiny_vlm.save("qwen3_vl", tmp_path / "model"), kind=VlmServer, address=common_daemon.address)

    def ask(api, image):
        talk = api(server, "Describe it.").say([image, {"type": "text", "text": "What is this?"}])
        return talk.reply(**talk.limit(4), extra_body={"temperature": 0})

    tiny_vlm.picture(0).save(tmp_path / "image.png")
    source = {"type": "base64", "media_type": "image/png", "data": tiny_vlm.png(0)}
    first = ask(Chat, {"type": "image_url", "image_url": {"url": str(tmp_path / "image.png")}})
    same = ask(Messages, {"type": "image", "source": source})
    again, other = (ask(Responses, {"type": "input_image", "image_url": tiny_vlm.url(seed)}) for seed in (0, 1))
    assert first.text == same.text == again.text
    assert other.cached_tokens < same.cached_tokens == again.cached_tokens == first.prompt_tokens - 1
