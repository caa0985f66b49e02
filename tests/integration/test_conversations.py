"""`ls`, `evict`, `pin` and `save` agree on what a conversation is, and acting on one touches no other."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import pytest

import scripted
import tiny
from api_clients import Chat, Messages
from caches import assert_hit, prompt
from harness import EVERYTHING, InProcess, until
from kvstore.format.records import Kind
from kvstore.matching.conversations import tag_of
from kvstore.v1 import kvstore_pb2 as pb
from kvstore_client import InvalidInput, StorePromptCache
from kvstore_client.caching.planning import Headers, Prompt
from kvstore_client.caching.turns import describe_turn
from kvstore_client.insight.conversations import find_conversations
from kvstore_client.tensors.snapshot import Snapshot
from kvstore_client.tokens import as_tokens
from remains import marked, remains
from scripted import say, script, step
from servers import Server, anthropic_api
from team import ONE_SEAWEED

MAKERS = {"plain": marked, "hybrid": partial(marked, has_state=True), "windowed": partial(marked, window=512)}
USER, ASSISTANT, THINK = [90001, 90002], [90001, 90003], [90004]
HEADERS = Headers(as_tokens(USER), as_tokens(ASSISTANT), as_tokens([]))
SYSTEM = prompt(300)
READ = {"name": "read", "description": "Reads.", "parameters": {"type": "object", "properties": {"path": {}}}}

_unused_tokens = itertools.count(100_000)


def words(count):
    """Returns tokens that nothing else has."""
    return list(itertools.islice(_unused_tokens, count))


@pytest.fixture(scope="module")
def common_site():
    site = InProcess()
    yield site
    site.remove()


@pytest.fixture
def site(common_site):
    common_site.evict(EVERYTHING)
    yield common_site
    assert common_site.check() == []


def rows(site, **filters):
    with site.client() as client:
        if not client.stats()["models"]:
            return {}
        return {row.id: row for row in client.link.list("model", **filters).prompts}


def target(listed_id):
    return pb.Target(name="model", prompt=listed_id)


def pin(site, listed_id, seconds=3600):
    return site.client().link.pin(pb.PinRequest(target=target(listed_id), seconds=seconds))


def evict(site, listed_id):
    return site.evict(pb.EvictRequest(target=target(listed_id)))


@dataclass
class Talk:
    """Saves what the runtime would for a chat whose template drops all reasoning once the user speaks again."""

    store: object
    make: object = marked
    history: list = field(default_factory=lambda: list(SYSTEM))
    loop: list = field(default_factory=list)
    """The steps since the user spoke: each one's reasoning, and the rest."""
    secrets: list = field(default_factory=list)
    """What no other chat has: each as a prompt, and where that part of it begins."""
    latest: list = field(default_factory=list)

    def save(self, tokens, role, asked, opener, is_ahead=False):
        request = Prompt(as_tokens(asked), as_tokens(asked), opener, get_headers=lambda: HEADERS)
        scope = self.store.scope.for_turn(describe_turn(request, len(asked)))
        description = scope.describe(self.make(tokens), len(tokens))
        description.checkpoint.role = role
        assert (scope.for_work_ahead() if is_ahead else scope).send(as_tokens(tokens), Snapshot(description))

    def without_reasoning(self):
        return self.history + [token for _, rest in self.loop for token in ASSISTANT + rest]

    def ask(self, question=None, rest=None):
        self.history, self.loop = self.without_reasoning() + USER + (question or words(20)), []
        return self.reply(rest=rest)

    def reply(self, num_tokens=30, rest=None):
        asked = self.history + [token for thought, rest in self.loop for token in ASSISTANT + THINK + thought + rest]
        asked += ASSISTANT + THINK
        self.save(asked[:-1], pb.Checkpoint.TURN if self.loop else pb.Checkpoint.USER, asked, len(asked) - 1)
        self.loop = [*self.loop, (words(25), rest or words(num_tokens))]
        self.latest = asked + self.loop[-1][0] + self.loop[-1][1]
        self.save(self.latest, pb.Checkpoint.REPLY, asked, len(asked) - 1)
        self.secrets.append((self.latest, len(asked)))
        return self

    def predict(self, is_right=True):
        tokens = self.without_reasoning() + ([] if is_right else words(15)) + USER
        self.save(tokens, pb.Checkpoint.REPLY, tokens, len(tokens), is_ahead=True)
        return self

    def fork(self):
        """Returns a chat that has this one's history, but for its latest reply."""
        self.secrets = self.secrets[-1:]
        return Talk(self.store, self.make, self.history, self.loop[:-1])


def new_id(site, known):
    (listed_id,) = rows(site).keys() - known
    return listed_id


@pytest.mark.parametrize(("kind", "seed"), list(zip(itertools.cycle(MAKERS), range(6))))
def test_random_chats_keep_their_ids_and_are_evicted_one_at_a_time(site, kind, seed):
    rng, store, talks = random.Random(seed), site.store(), {}
    for _ in range(30):
        action = rng.choice(["begin", "fork", "ask", "ask", "call", "call", "predict", "pin", "evict"])
        listed_id = rng.choice(list(talks)) if talks else None
        talk = talks.get(listed_id)
        if action in ("begin", "fork") or not talk:
            begun = talk.fork().reply() if talk and action == "fork" else Talk(store, MAKERS[kind]).ask()
            talks[new_id(site, talks)] = begun
            # The daemon thins a reply that another has replaced, unless its own chat goes on or is pinned.
            for each in (key for key, value in talks.items() if value in (begun, talk)):
                pin(site, each)
        elif action == "ask":
            talk.ask()
        elif action == "call":
            talk.reply(rng.choice([30, 300]))
        elif action == "predict":
            talk.predict(is_right=rng.random() < 0.5)
        elif action == "pin":
            assert pin(site, listed_id).tokens >= len(talk.history)
        else:
            assert site.flush() and evict(site, listed_id).records
            del talks[listed_id]
            if talk.secrets and not any(each.history[: len(talk.latest)] == talk.latest for each in talks.values()):
                assert remains(site.dir, *talk.secrets[-1]) == set()
            for other in talks.values():
                assert_hit(store, other.latest, other.make(other.latest))
        assert rows(site).keys() == talks.keys(), action
    for listed_id in talks:
        evict(site, listed_id)
    assert (site.stats()["models"], site.stats()["pinned_bytes"]) == ([], 0)


@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("named_by", ["its id", "its tokens", "its last prompt"])
def test_a_chat_goes_with_every_rendering_of_its_loops_and_its_sibling_stays(site, kind, named_by):
    store, question = site.store(), words(40)
    sibling, talk = (Talk(store, MAKERS[kind]) for _ in range(2))
    sibling.ask(question).reply()
    (sibling_id,) = rows(site)
    talk.ask(question).reply(300).predict().ask().reply().predict(is_right=False).ask().predict()
    assert site.flush()
    if named_by == "its id":
        evict(site, new_id(site, {sibling_id}))
    else:
        assert store.evict(talk.latest if named_by == "its tokens" else talk.history + ASSISTANT).records
    for tokens, _ in talk.secrets:
        assert remains(site.dir, tokens, start=len(SYSTEM + USER + question + ASSISTANT + THINK)) == set()
    assert list(rows(site)) == [sibling_id]
    assert_hit(store, sibling.latest, sibling.make(sibling.latest))


@pytest.mark.parametrize("is_pinned", [False, True])
@pytest.mark.parametrize("evicted", [0, 1])
def test_of_two_chats_with_one_first_message_only_the_evicted_one_goes(site, evicted, is_pinned):
    cache, store, first, ids = StorePromptCache(site.client().for_id, max_size=0), site.store(), prompt(300), []
    chats = [first + words(40), first + words(40)]
    for tokens in chats:
        cache.insert_cache("model", first, marked(first), cache_type="user")
        cache.insert_cache("model", tokens, marked(tokens))
        ids.append(
            until(
                lambda: next((each for each in rows(site).values() if each.id not in ids and each.tokens == 340), None)
            ).id
        )
    assert not is_pinned or pin(site, ids[1 - evicted]).bytes
    evict(site, ids[evicted])
    assert [(each.id, each.pinned) for each in rows(site).values()] == [(ids[1 - evicted], is_pinned)]
    assert_hit(store, chats[1 - evicted], marked(chats[1 - evicted]))
    assert remains(site.dir, chats[evicted], start=300) == set()


def test_chats_with_one_first_message_each_go_on_under_their_own_id(site):
    question, talks = words(40), {}
    for _ in range(3):
        talk = Talk(site.store()).ask(question)
        talks[new_id(site, talks)] = talk
    for listed_id, talk in talks.items():
        talk.ask()
        assert rows(site)[listed_id].tokens == len(talk.latest)


def test_chats_that_differ_only_in_their_reasoning_and_their_answers_stay_apart(site):
    question, call, talks = words(40), words(300), {}
    for _ in range(3):
        talk = Talk(site.store()).ask(question, rest=call).reply().predict()
        talks[new_id(site, talks)] = talk
    for listed_id, talk in talks.items():
        talk.ask()
        assert (len(rows(site)), rows(site)[listed_id].tokens) == (3, len(talk.latest))


def test_a_short_reply_that_a_sibling_had_too_does_not_cost_a_chat_its_id(site):
    question, answer = words(40), words(11)
    Talk(site.store()).ask(question, rest=answer).ask()
    known = rows(site)
    talk = Talk(site.store()).ask(question, rest=answer)
    listed_id = new_id(site, known)
    talk.ask()
    assert (len(rows(site)), rows(site)[listed_id].tokens) == (2, len(talk.latest))


def test_a_checkpoint_that_comes_before_the_last_answer_goes_to_its_own_chat(site):
    question, call, next_question = words(40), words(30), words(20)
    talk = Talk(site.store()).ask(question, rest=call + words(30)).reply()
    (listed_id,) = rows(site)
    pin(site, listed_id)
    Talk(site.store()).ask(question, rest=call + words(30)).reply().predict()
    asked = talk.without_reasoning() + USER + next_question + ASSISTANT + THINK
    talk.save(talk.history + ASSISTANT + talk.loop[0][1] + ASSISTANT, pb.Checkpoint.TURN, asked, len(asked) - 1)
    talk.ask(next_question)
    assert (len(rows(site)), rows(site)[listed_id].tokens) == (2, len(talk.latest))


def test_an_edit_does_not_take_over_another_chat_with_the_same_first_message(site):
    question = words(40)
    sibling = Talk(site.store()).ask(question)
    (sibling_id,) = rows(site)
    talk = Talk(site.store()).ask(question)
    edited = Talk(site.store(), marked, talk.history, talk.loop)
    pin(site, sibling_id)
    talk.ask()
    edited.ask()
    assert (len(rows(site)), rows(site)[sibling_id].tokens) == (3, len(sibling.latest))


def test_a_hit_on_the_start_of_a_chats_last_block_is_no_use_of_that_chat(site):
    older, _ = Talk(site.store()).ask(), Talk(site.store()).ask()
    order = list(rows(site))
    assert site.store().get([*older.history[:-5], 1]).length > len(SYSTEM)
    assert list(rows(site)) == order


def test_workers_that_go_on_from_one_turn_at_once_make_two_conversations(site, monkeypatch):
    start = prompt(300)
    assert site.store().put(start, marked(start))
    admit, waiting = site.core.tiers.admit_new, set()

    def admit_together(record, *rest):
        waiting.add(record.tokens)
        until(lambda: len(waiting) > 1)
        return admit(record, *rest)

    monkeypatch.setattr(site.core.tiers, "admit_new", admit_together)
    with ThreadPoolExecutor(2) as pool:
        chats = [start + words(20) for _ in range(2)]
        assert all(pool.map(lambda tokens: site.store().put(tokens, marked(tokens)), chats))
    assert len(rows(site)) == 2


def test_a_chat_of_puts_is_one_conversation_and_a_pinned_start_stays(site):
    store, tokens = site.store(), prompt(900)
    assert store.put(tokens[:100], marked(tokens[:100])) and store.pin(tokens[:100])
    (listed_id,) = rows(site)
    for length in (256, 600, 900):
        assert store.put(tokens[:length], marked(tokens[:length]))
        assert {(each.id, each.tokens) for each in rows(site).values()} == {(listed_id, length)}
    evict(site, listed_id)
    assert [(each.tokens, each.pinned) for each in rows(site).values()] == [(100, True)]
    assert remains(site.dir, tokens, start=100) == set()


@pytest.mark.parametrize("length", [256, 300])
def test_a_warmed_system_prompt_is_no_part_of_the_chats_on_it(site, length):
    store = site.store()
    assert store.put(SYSTEM[:length], marked(SYSTEM[:length])) and store.pin(SYSTEM[:length])
    (warmed,) = rows(site)
    Talk(store).ask().ask()
    chat = new_id(site, {warmed})
    assert {each.id: each.pinned for each in rows(site).values()} == {warmed: True, chat: False}
    evict(site, chat)
    assert list(rows(site)) == [warmed]
    talk = Talk(store).ask()
    evict(site, warmed)
    assert [(each.tokens, each.pinned) for each in rows(site).values()] == [(len(talk.latest), False)]


@pytest.mark.parametrize("kind", MAKERS)
def test_a_pin_shows_on_its_one_row_as_the_chat_goes_on_and_after_a_restart(site, kind):
    talk = Talk(site.store(), MAKERS[kind]).ask()
    (listed_id,), reach = rows(site), len(talk.latest)
    pinned = pin(site, listed_id)
    talk.ask().reply().ask()
    site.stop()
    site.start()
    (row,) = rows(site).values()
    assert (row.id, row.tokens, row.pinned_tokens, row.pin_scope) == (
        listed_id,
        len(talk.latest),
        reach,
        "conversation",
    )
    assert (pinned.tokens, row.pinned_until) == (reach, pytest.approx(pinned.until, abs=60))
    Talk(site.store(), MAKERS[kind], talk.history, talk.loop).ask()
    assert pin(site, listed_id).tokens == rows(site)[listed_id].tokens > len(talk.latest)
    assert pin(site, listed_id, 0).bytes and not site.stats()["pinned_bytes"]


def test_one_chat_can_be_taken_out_of_its_models_pin(site):
    store, ids = site.store(), []
    for _ in range(2):
        Talk(store).ask().ask()
        ids.append(new_id(site, ids))
    whole = site.client().link.pin(pb.PinRequest(target=pb.Target(name="model"), seconds=60)).bytes
    Talk(store).ask()
    assert [each.pin_scope for each in rows(site).values()] == ["", "model", "model"]
    assert 0 < pin(site, ids[0], 0).bytes < whole
    assert list(rows(site, pinned=True)) == ids[1:]
    pin(site, ids[1], 0)
    assert not site.stats()["pinned_bytes"]


def test_a_saved_conversation_is_the_same_one_where_it_is_loaded(site, in_process):
    other, talk = Talk(site.store()).ask(), Talk(site.store()).ask().reply(300).ask()
    listed_id, elsewhere = next(iter(rows(site))), in_process()
    assert not elsewhere.client().link.load(site.client().link.save(target(listed_id))).problem
    assert {each.id: each.tokens for each in rows(elsewhere).values()} == {listed_id: len(talk.latest)}
    assert elsewhere.store().lookup(other.latest).matched == len(SYSTEM + USER)
    for tokens, _ in talk.secrets[1:]:
        assert_hit(elsewhere.store(), tokens, marked(tokens))
    with pytest.raises(InvalidInput, match="no conversation 'abc'"):
        evict(elsewhere, "abc")


@ONE_SEAWEED
@pytest.mark.parametrize("kind", ["plain", "hybrid"])
def test_a_chat_that_goes_on_from_a_bucket_keeps_its_id_and_leaves_it_whole(team, kind):
    first, second, make = team.join_in_process(), team.join_in_process(), MAKERS[kind]
    other = Talk(first.store(), make).ask()
    assert first.flush()
    known, objects = rows(first), team.paths()
    talk = Talk(first.store(), make).ask().reply(300).predict()
    assert first.flush()
    moved, listed_id = Talk(second.store(), make, talk.history, talk.loop), new_id(first, known)
    predicted = moved.without_reasoning() + USER
    assert_hit(moved.store, predicted, make(predicted))
    moved.ask()
    assert second.flush() and list(rows(second)) == [listed_id]
    second.evict(pb.EvictRequest(target=target(listed_id), shared=True))
    assert set(team.paths()) <= set(objects)
    assert_hit(team.join_in_process().store(), other.latest, make(other.latest))


def test_without_a_template_a_turn_may_drop_its_opener_but_another_question_is_no_turn(site):
    store, document, opener = site.client().for_model(tiny.model("llama"), name="model"), prompt(60), prompt(4, 1)

    def generate(tokens):
        return [each.token for each in store.stream_generate(tiny.tokenizer(), tokens, 3)]

    reply = generate(document + opener)
    (listed_id,) = rows(site)
    history = document + reply + prompt(10, 2)
    generate(history + opener)
    assert list(rows(site)) == [listed_id]
    generate(history + opener[:1] + prompt(9, 3))
    assert len(rows(site)) == 2


def test_a_system_prompt_that_stays_keeps_no_digest_of_an_evicted_question(site):
    Talk(site.store()).ask()
    (evicted,) = rows(site)
    Talk(site.store()).ask()
    evict(site, evicted)
    tags = [tag_of(entry.record) for entry in site.core.ram.entries() if entry.record.kind == Kind.BLOCK]
    assert {tag.message for tag in tags if tag.conversation.hex() == evicted} == {0}


def test_a_chat_that_is_quantized_on_its_way_stays_one_conversation(site):
    client = site.client()
    store = client.for_model(tiny.model("llama"), name="model", kv_bits=8, kv_group_size=32, quantized_kv_start=48)
    tokens, ids = prompt(30), set()
    for _ in range(3):
        tokens += [each.token for each in store.stream_generate(tiny.tokenizer(), tokens, 3, prefill_step_size=16)]
        tokens += prompt(20)
        ids |= rows(site).keys()
    assert len(site.core.usage_by_model.roots()) == 2
    evict(site, *ids)
    assert site.stats()["models"] == []


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: str(scripted.save(tmp_path_factory.mktemp("chats") / name, name)) for name in scripted.TEMPLATES}


@pytest.fixture(scope="module")
def server(folders, common_daemon):
    with Server(folders["qwen3.5"], "--trust-remote-code", address=common_daemon.address) as server:
        yield server


@pytest.mark.xdist_group("conversations")
@pytest.mark.parametrize("template", scripted.TEMPLATES)
def test_an_agents_chat_is_one_row_in_its_own_words(server, common_daemon, folders, template):
    client, model = common_daemon.client(), folders[template]

    def listed(salt, last_words):
        def found():
            is_stored = any(model == each["name"] for each in client.stats()["models"])
            prompts = find_conversations(client, model, salt=salt)["prompts"] if is_stored else []
            return prompts if prompts and last_words in prompts[0]["preview"] else None

        return until(found)

    def loop(talk, name, question):
        calls = [step(reasoning=f"Look at {each}.", calls=[("read", {"path": f"{name}{each}"})]) for each in range(2)]
        talk.say(f"{script(*calls, step(f'All about {name}.', 'Enough.'))}\n{question}")
        for _ in calls:
            talk.reply()
            talk.answer_calls(f"The file of {name}.")
        talk.reply()
        return listed("agent", f"All about {name}.")

    talk, other = Chat(server, "You are an agent.", [READ]), Chat(server, "You are an agent.", [READ])
    for each in (talk, other):
        each.options |= {"model": model, "extra_body": {"cache_salt": "agent"}}
    other.say(f"{say('Good day.')}\nWho are you, and what for?").reply()
    (first,) = listed("agent", "Good day.")
    assert (first["opening"], first["preview"]) == ("Who are you, and what for?", "Good day.")
    seen = {
        tuple((row["id"], row["opening"]) for row in loop(talk, name, f"Tell me all that there is about {name}."))
        for name in ("herons", "cranes", "storks")
    }
    (((listed_id, opening), sibling),) = seen
    assert (opening, sibling[0]) == ("Tell me all that there is about herons.", first["id"])
    assert find_conversations(client, model, search="file of CRANES")["matching"] == 1
    client.link.evict(pb.EvictRequest(target=pb.Target(name=model, prompt=listed_id)))
    assert [row["id"] for row in listed("agent", "Good day.")] == [first["id"]]
    assert not any(find_conversations(client, model, search=name)["matching"] for name in ("herons", "storks"))


@pytest.mark.xdist_group("conversations")
def test_an_agents_own_note_is_not_the_question_and_a_cancel_keeps_the_id(server, common_daemon, folders):
    client, model, talk = common_daemon.client(), folders["qwen3.5"], Messages(server, "You are an agent.", [READ])
    talk.options |= {"model": model, "extra_body": {"cache_salt": "cancel"}}
    steps = step(reasoning="Look.", calls=[("read", {"path": "a"})]), step("It goes on. " * 500, "Enough.")
    talk.say(f"{script(*steps)}\nWhat is in that long file?").say("Today is a fine day for some work.", "system")
    talk.reply()
    talk.answer_calls("A line. " * 40)

    def listed(words):
        is_stored = any(model == each["name"] for each in client.stats()["models"])
        return is_stored and find_conversations(client, model, salt="cancel", search=words)["prompts"]

    (first,) = until(lambda: listed("</tool_call>"))
    options = {"system": talk.system, "messages": talk.history, "max_tokens": 5000, "thinking": {"type": "adaptive"}}
    with anthropic_api(server) as api, api.messages.stream(**options, **talk.options) as stream:
        next(stream.text_stream)
    until(lambda: listed("work.<|im_end|> <|im_start|>assistant <tool_call>"))  # The loop without its reasoning.
    assert [(row["id"], row["opening"]) for row in listed("")] == [(first["id"], "What is in that long file?")]
