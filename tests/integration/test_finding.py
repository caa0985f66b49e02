"""`ls MODEL` reaches every conversation: by page, by its words, by its tenant and by its pin."""

import json
import os

import pytest
from tokenizers import Tokenizer

import templates
from caches import plain
from harness import InProcess
from kvstore_client import InvalidInput
from kvstore_client.insight.conversations import find_conversations

RULES = "".join(f"Rule {number} says {number * 7919 % 1000} times no.\n" for number in range(22))
QUESTIONS = [f"Question {number} is on topic{number % 3}." for number in range(45)]
ODD_ONES = ["Wo ist mein Résumé geblieben?", "שלום עולם 👩‍👩‍👧 family", "Reauthentication\n  failed   twice"]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A store whose oldest conversation is pinned, and in which three tenants share a system prompt."""
    folder, site = tmp_path_factory.mktemp("tokenizer"), InProcess()
    templates.save_tokenizer(folder, "qwen3.5")
    tokenizer, client = Tokenizer.from_file(str(folder / "tokenizer.json")), site.client()

    def put(text, salt=None):
        store, tokens = client.for_id("model", salt=salt), tokenizer.encode(f"{RULES}{text}").ids
        store.identity.tokenizer = str(folder)
        assert store.put(tokens, plain(tokens, width=2))
        return store, tokens

    store, tokens = put(QUESTIONS[0])
    assert store.pin(tokens)
    for text in (*QUESTIONS[1:], *ODD_ONES):
        put(text)
    for salt in ("alice", "alice\nchat", "bob"):
        put(f"This one belongs to {salt.split()[-1]} alone.", salt)
    site.put = put
    yield site
    site.remove()


def ls(site, *arguments):
    done = site.cli("ls", "model", "--json", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def found(site, **options):
    return [row["preview"] for row in find_conversations(site.client(), "model", **options)["prompts"]]


def test_pages_reach_every_conversation_once(library):
    everything = ls(library)["prompts"]
    pages = [find_conversations(library.client(), "model", offset=at, limit=20) for at in (0, 20, 40)]
    assert [row["id"] for page in pages for row in page["prompts"]] == [row["id"] for row in everything]
    text = library.cli("ls", "model", "--page", "2", env=os.environ | {"COLUMNS": "60"}).stdout
    assert "Page 2 of 3. For the next, add --page 3." in text
    assert [row["id"] in text for row in everything[19:41]] == [False, *[True] * 20, False]
    assert "The last page is 3." in library.cli("ls", "model", "--page", "9").stdout


def test_the_filter_for_pins_finds_the_oldest(library):
    (row,) = ls(library, "--pinned")["prompts"]
    assert row["preview"].endswith(QUESTIONS[0]) and row["pin_scope"] == "conversation"


def test_tenants_have_labels_and_a_salt_finds_all_of_its_tenants(library):
    client = library.client()
    of_alice = ls(library, "--salt", "alice")["prompts"]
    assert [row["preview"].split()[-2] for row in of_alice] == ["chat", "alice"]
    (label,) = {row["tenant"] for row in of_alice}
    counts = {each["label"]: each["count"] for each in find_conversations(client, "model")["tenants"]}
    assert (len(counts), counts[label], counts[""] >= 48) == (3, 2, True)
    assert len(found(library, tenant=label)) == 2 and len(found(library, salt="alice\nchat")) == 1
    assert found(library, salt="carol") == []


@pytest.mark.parametrize(
    ("search", "count"),
    [
        ("TOPIC1", 15),
        ("question 7 ", 1),
        ("authentication failed twice", 1),
        ("résumé", 1),
        ("re\u0301sume\u0301", 1),
        ("עולם", 1),
        ("👩‍👧", 1),
        ("topic 1", 0),
        (".*", 0),
    ],
)
def test_a_search_finds_words_as_people_type_them(library, search, count):
    assert len(found(library, search=search)) == count


def test_a_search_finds_words_across_blocks_an_id_and_what_is_new(library):
    everything = ls(library)
    assert everything["prompts"][0]["tokens"] > 256
    for start in range(len(RULES) - 200, len(RULES) - 40, 20):
        assert (
            find_conversations(library.client(), "model", search=RULES[start : start + 40])["matching"]
            == everything["total"]
        )
    listed_id = everything["prompts"][7]["id"]
    assert [row["id"] for row in ls(library, "--search", listed_id[:8].upper())["prompts"]] == [listed_id]
    assert found(library, search="zebra") == []
    store, tokens = library.put("A zebra has come.")
    assert len(found(library, search="zebra")) == 1
    assert store.evict(tokens).records and found(library, search="zebra") == []


def test_bad_input_is_refused_by_name(library):
    with pytest.raises(InvalidInput, match="at most 200 characters"):
        found(library, search="x" * 201)
    with pytest.raises(InvalidInput, match="UTF-8"):
        found(library, search="\udcff")
    assert "give a MODEL" in library.cli("ls", "--pinned").stderr
