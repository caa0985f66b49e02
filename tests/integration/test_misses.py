"""The text behind a miss, and who gets to see it."""

import json
import os

import pytest

import tiny
from caches import plain
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client.caching.settings import Settings
from kvstore_client.insight.misses import explained_misses

RULES = " ".join(f"Rule {number} says {number * 7919 % 1000} times no." for number in range(40))
TOOLS = [
    json.dumps({"name": name, "description": f"It can {name} any {name}able file of yours."})
    for name in ("read", "grep", "edit")
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tiny.characters().save_pretrained(folder)
    return str(folder)


def ask(store, text):
    tokens = list(text.encode())
    hit = store.get(tokens)
    store.put(tokens, plain(tokens, width=2))
    return hit


CAUSES = [
    ("clock", "The time is 2027-01-01 09:15:02. ", "The time is 2027-01-01 09:15:48. "),
    ("clock", "Today is Friday, January 1, 2027. ", "Today is Saturday, January 2, 2027. "),
    ("clock", "Today Date: 26 Jul 2024\n", "Today Date: 27 Jul 2024\n"),
    ("nonce", "Session 3f2b8c1e-9d4a-4e6b-8a1c-0b5d7e9f2a4c. ", "Session a71c09e2-55b0-4c1d-9e3f-6d8b2a4c7e10. "),
    ("nonce", "Trace req_8fK2mQ9xL4pZ7w. ", "Trace req_Zt5Rb1Nc8Vy3Hd. "),
    (
        "billing_header",
        "x-anthropic-billing-header: cc_version=2.1.4; cch=1a2b3;\n",
        "x-anthropic-billing-header: cc_version=2.1.4; cch=9f8e7;\n",
    ),
    ("reordered_tools", "\n".join(TOOLS), "\n".join([TOOLS[0], TOOLS[2], TOOLS[1]])),
    ("edited", "You work in the garden. ", "You work in the kitchen. "),
    ("clock", "Today is Monday. ", "Today is Tuesday. "),
    ("clock", "It is 9:05. ", "It is 9:06. "),
    ("clock", "Today is January 2nd. ", "Today is January 3rd. "),
    ("edited", "See John 3:16. ", "See John 3:17. "),
    ("edited", "It has 1234567 people. ", "It has 1234999 people. "),
    ("edited", "You have 12 files. ", "You have 13 files. "),
]


def test_the_usual_causes_are_named(in_process, tokenizer):
    client = in_process().client()
    for number, (cause, first, second) in enumerate(CAUSES):
        store = client.for_id(f"model {number}")
        for text in (first, second):
            ask(store, f"[system]{text}{RULES}")
        (miss,) = (
            row for row in explained_misses(client, 100, tokenizer) if row["model"] == f"model {number}" and row["fork"]
        )
        fork = miss["fork"]
        assert (miss["cause"], miss["tokens_lost"] > len(RULES)) == (cause, True), first
        assert fork["before"] + fork["stored"] in f"[system]{first}{RULES}"
        assert fork["before"] + fork["asked"] in f"[system]{second}{RULES}"
        assert fork["asked"][0] != fork["stored"][0]


def test_a_clock_is_one_row_and_fifty_questions_are_none(in_process, tokenizer):
    client = in_process().client()
    store = client.for_id("model")
    for minute in range(4):
        ask(store, f"It is 10:{minute * 13:02}. {RULES}")
    store.put(list(f"{RULES} What?".encode()), plain(list(f"{RULES} What?".encode()), width=2))
    for number in range(50):
        ask(store, f"{RULES} {('Why', 'Who', 'Where', 'How')[number % 4]} is {chr(65 + number)}?")
    (clock,) = explained_misses(client, 10, tokenizer)
    assert (clock["cause"], clock["count"]) == ("clock", 3)


def test_text_shows_only_on_request_stays_text_and_goes_with_an_eviction(daemon, tokenizer):
    client, hostile = daemon.client(), "\x1b[2J[bold]secret"
    store = client.for_id("model", salt="a")
    store.identity.tokenizer = tokenizer
    ask(store, f"{RULES} first {hostile}. And then some more.")
    hit = ask(store, f"{RULES} other {hostile}. And then some more.")
    for command in (("misses",), ("ls", "model")):
        text = daemon.cli(*command, env=os.environ | {"COLUMNS": "80"}).stdout
        assert (r"first \x1b[2J[bold]secret" in text, "\x1b" in text) == (True, False), text
        assert max(map(len, text.splitlines())) <= 80
    elsewhere = [hit.reason, store.with_salt("b").get(list(RULES.encode())).reason, str(client.stats()), daemon.log]
    assert not any("secret" in text or "Rule" in text for text in [*elsewhere, str(client.link.list("model"))])
    daemon.cli("evict", "--older-than", "30d")
    assert "secret" in daemon.cli("misses", "--json").stdout
    daemon.cli("evict", "--salt", "a")
    assert "secret" not in daemon.cli("misses", "--json").stdout


def test_without_a_tokenizer_it_shows_ids_and_says_how_to_get_text(daemon, tokenizer):
    store = daemon.store()
    for text in ("abc", "abd!"):
        ask(store, text + RULES)
    text = daemon.cli("misses").stdout
    assert ("97 98 │100 33" in text, "--tokenizer" in text) == (True, True)
    assert "ab│d!" in daemon.cli("misses", "--tokenizer", tokenizer).stdout
    assert "no tokenizer.json" in daemon.cli("ls", "model", "--tokenizer", "/no/such/folder").stderr


@pytest.mark.parametrize("request_", [{"everything": True}, {"tenant": {"salt": "a"}}])
def test_an_eviction_takes_the_text_of_prompts_that_had_gone_already(in_process, request_):
    client = in_process(disk_budget=0).client()
    for text in ("my password is one", "my password is two"):
        ask(client.for_id("model", salt="a"), text)
    client.link.evict(pb.EvictRequest(everything=True, ram_only=True))
    assert not client.stats()["models"]
    client.link.evict(pb.EvictRequest(**request_))
    assert not any(group.asked for group in client.link.miss_groups().groups)


def test_what_is_stored_under_other_settings_is_lost_as_far_as_it_matches(in_process):
    client, tokens = in_process().client(), list(RULES.encode())
    client.for_id("model").put(tokens, plain(tokens, width=2))
    other = client.for_id("model")
    other.settings = Settings(kv_bits=4)
    other.get(tokens[:700] + [1] * 900)
    (row,) = explained_misses(client, 10)
    assert (row["kind"], row["tokens_lost"]) == ("other_settings", 700)
