"""Agents' conversations on every API, with a model that reasons and calls tools in each real format."""

import itertools

import pytest

import scripted
from api_clients import APIS, Chat, Messages, Responses
from scripted import say, script, step
from servers import Server, VlmServer

SERVERS = [*((Server, template) for template in scripted.TEMPLATES), (VlmServer, "qwen3.6")]
TEXT = {"type": "string"}
READ = {
    "name": "read",
    "description": "Reads a file.",
    "parameters": {"type": "object", "properties": {"path": TEXT, "lines": {"type": "integer"}}, "required": ["path"]},
}
PING = {"name": "ping", "description": "Pings.", "parameters": {"type": "object", "properties": {}}}
ARGUMENTS = {"path": 'a folder/with "quotes"/and é.txt', "lines": 3}
CALL = ("read", ARGUMENTS)
OPENER_TOKENS = 8
"""At most this many tokens open a reply, and a template may lay them out otherwise once the reply is history."""

every_api = pytest.mark.parametrize("api", APIS)
_numbers = itertools.count()


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(each, id=f"{each[0].__name__}-{each[1]}", marks=pytest.mark.xdist_group(f"api-formats-{number}"))
        for number, each in enumerate(SERVERS)
    ],
)
def server(request, common_daemon, tmp_path_factory):
    kind, template = request.param
    folder = scripted.save(
        tmp_path_factory.mktemp("formats") / template, template, "mlx-vlm" if kind is VlmServer else "mlx-lm"
    )
    with kind(folder, "--trust-remote-code", address=common_daemon.address) as server:
        server.template = template
        yield server
        assert "Traceback" not in server.log and " ERROR " not in server.log


@pytest.fixture
def system():
    """A system prompt that no other test has stored."""
    return f"You are assistant number {next(_numbers)}."


def assert_hits(turn, earlier):
    assert turn.cached_tokens >= earlier.prompt_tokens - OPENER_TOKENS
    assert "WRONG" not in turn.text


def test_a_tool_loop_is_the_same_on_every_api_and_computes_nothing_twice(server, system):
    reasons, answers = server.template != "qwen3-coder", set()
    for api, stream in itertools.product(APIS, (False, True)):
        talk = api(server, system, [READ, PING], stream)
        talk.options["extra_body"] = {"cache_salt": f"{api.__name__} {stream}"}
        first = talk.say(script(step(reasoning="I must look.", calls=[CALL]), step("It is {digest}.", "Seen."))).reply()
        assert (first.reasoning, first.text, first.calls) == ("I must look." * reasons, "", [CALL])
        second = talk.answer_calls("Three lines.").reply()
        assert (second.reasoning, second.text[:6], second.calls) == ("Seen." * reasons, "It is ", [])
        assert (second.finish, first.finish) == api.FINISHES[:2]
        assert first.cached_tokens == 0
        assert_hits(second, first)
        answers.add(second.text)
    assert len(answers) == 1  # The digest is that of the whole prompt.


@every_api
def test_the_model_sees_its_own_reasoning_and_text_before_a_call(server, system, api):
    talk = api(server, system, [READ], stream=True).say(say("Looking.", "I must look.", [CALL]))
    first = talk.reply()
    assert (first.text, first.calls) == ("Looking.", [CALL])
    second = talk.answer_calls("Three lines.").reply()
    assert_hits(second, first)
    if server.template in ("qwen3.5", "qwen3.6", "qwen3-coder"):  # The others move a call's text.
        assert second.cached_tokens >= first.prompt_tokens + first.completion_tokens - 1


@pytest.mark.parametrize(("api", "role"), [(Chat, "developer"), (Messages, "system"), (Responses, "developer")])
def test_a_later_instruction_stays_where_it_is(server, system, api, role):
    talk = api(server, system, [READ]).say(say("One."))
    first = talk.reply()
    second = talk.say("Plan before you act.", role).say(say("Two.")).reply()
    assert second.text == "Two."
    assert_hits(second, first)


@every_api
def test_a_choice_of_tools_is_enforced_and_hits(server, system, api):
    def ask(directive, *choice):
        talk = api(server, system, [READ, PING]).say(directive)
        return talk.reply(tool_choice=talk.choice(*choice))

    calling, talking = say(reasoning="Hm.", calls=[CALL]), say("No need.", "Hm.")
    free, forbidden, named = ask(calling, "auto"), ask(calling, "none"), ask(calling, "required", "ping")
    assert (free.calls, forbidden.calls, {name for name, _ in named.calls}) == ([CALL], [], {"ping"})
    for turn in (forbidden, named):
        assert turn.prompt_tokens == free.prompt_tokens
        assert_hits(turn, free)
    assert ask(talking, "required").calls


def test_the_billing_line_and_the_order_of_keys_do_not_miss(server, system):
    def ask(number, tool):
        blocks = [f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number};", system]
        return Messages(server, [{"type": "text", "text": each} for each in blocks], [tool]).say("Hello.").reply()

    reordered = {"required": ["path"], "properties": {"lines": {"type": "integer"}, "path": TEXT}, "type": "object"}
    first, second = ask(1, READ), ask(22, READ | {"parameters": reordered})
    assert second.text == first.text
    assert_hits(second, first)


def test_a_deferred_tool_is_loaded_without_a_miss(server, system):
    directive = script(step(calls=[("ping", {})]), step(calls=[CALL]))
    without, talk = (Messages(server, system, tools).say(directive) for tools in ([PING], [READ, PING]))
    talk.options["tools"][0]["defer_loading"] = True
    first = talk.reply()
    assert first.prompt_tokens == without.reply().prompt_tokens
    second = talk.answer_calls([{"type": "tool_reference", "tool_name": "read"}]).reply()
    assert second.calls == [CALL]
    assert_hits(second, first)
    assert second.prompt_tokens > without.answer_calls("").reply().prompt_tokens + 30


def test_namespaces_custom_tools_and_additional_tools(server, system):
    patch = '*** Begin Patch\n+print("é")\n*** End Patch'
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [{"type": "function", **READ}]}]
    talk = Responses(server, system, stream=True)
    talk.history.append({"type": "additional_tools", "role": "developer", "tools": tools})
    first = talk.say(script(step(calls=[("files__read", ARGUMENTS)]), step("Read."))).reply()
    assert (first.calls, talk.response.output[-1].namespace) == ([CALL], "files")
    talk.answer_calls("Three lines.").reply()
    talk.history.append(
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "patch"}]}
    )
    second = talk.say(say(calls=[("patch", {"input": patch})])).reply()
    call = talk.response.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", patch)
    assert_hits(second, first)
    talk.history.append({"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched."})
    assert_hits(talk.reply(), second)
