"""`serve --engine mlx-vlm`, through the SDKs, beside the stock server."""

import itertools
import json
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest

import servers
import tiny_vlm
from harness import until
from kvstore.engine.claims import Claim
from mix import Ask, Chat, any_length, assert_cold, assert_reuse, checkpoints, rendered, words
from servers import anthropic_api, assert_same_answer, assistant, system, user

pytestmark = pytest.mark.xdist_group("vlm")

FLAGS = ("--prefill-step-size", 128)
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


class VlmServer(servers.VlmServer):
    def answer(self, *arguments, **options):
        """The stock server names its tokens by their text alone. Each is one character here."""
        answer = super().answer(*arguments, **options)
        return answer._replace(tokens=[chr(each) if isinstance(each, int) else each for each in answer.tokens])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlm")
    return {family: str(tiny_vlm.save(family, root / family)) for family in tiny_vlm.CONFIGS}


@pytest.fixture(scope="module")
def stock(models):
    """It takes each prompt in one step. In several, it would give Qwen3-VL the wrong features of its pictures."""
    with VlmServer(models["llama"], stock=True) as server:
        yield server


@pytest.fixture(scope="module")
def ours(models, common_daemon):
    with VlmServer(models["llama"], *FLAGS, address=common_daemon.address) as server:
        yield server
        assert "Traceback" not in server.log


def with_picture(text, seed):
    return user([{"type": "image_url", "image_url": {"url": tiny_vlm.url(seed)}}, {"type": "text", "text": text}])


class Messages:
    """A conversation as Claude Code holds it."""

    def __init__(self, model, is_streamed, text, has_picture):
        source = {"type": "base64", "media_type": "image/png", "data": tiny_vlm.png(1)}
        first = [*([{"type": "image", "source": source}] if has_picture else []), {"type": "text", "text": text}]
        call = {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a.py"}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": text[::-1]}
        self.history = [user(first), assistant([call]), user([result])]
        tools = [{"name": "read", "description": "Reads a file.", "input_schema": SCHEMA}]
        self._options = {"model": model, "max_tokens": 12, "system": text.upper(), "tools": tools}
        self._is_streamed = is_streamed

    def ask(self, server):
        """The reply, the prompt's length, and how much of that was cached."""
        api, options = anthropic_api(server).messages, self._options | {"extra_body": {"temperature": 0}}
        if self._is_streamed:
            with api.stream(messages=self.history, **options) as stream:
                reply = stream.get_final_message()
        else:
            reply = api.create(messages=self.history, **options)
        cached = reply.usage.cache_read_input_tokens
        return reply.content[0].text, reply.usage.input_tokens + cached, cached


class Responses:
    """As Codex does."""

    def __init__(self, model, is_streamed, text, has_picture):
        picture = [{"type": "input_image", "image_url": tiny_vlm.url(1), "detail": "auto"}] if has_picture else []
        self.history = [
            user([*picture, {"type": "input_text", "text": text}]),
            {"type": "function_call", "call_id": "1", "name": "read", "arguments": '{"path": "a.py"}'},
            {"type": "function_call_output", "call_id": "1", "output": text[::-1]},
        ]
        tools = [{"type": "function", "name": "read", "description": "Reads a file.", "parameters": SCHEMA}]
        self._options = {"model": model, "max_output_tokens": 12, "instructions": text.upper(), "tools": tools}
        self._is_streamed = is_streamed

    def ask(self, server):
        server.await_listening()
        reply = server.api.responses.create(
            input=self.history, stream=self._is_streamed, temperature=0, **self._options
        )
        if self._is_streamed:
            reply = list(reply)[-1].response
        return reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def test_an_agents_next_turn_is_cached_after_a_restart_and_is_the_stock_one(daemon, launch, models, stock):
    rng = random.Random(0)
    cases = itertools.product(models, (Messages, Responses), (False, True))
    chats = [api(models[family], streams, words(rng, 100, 150), family != "llama") for family, api, streams in cases]
    server = launch(models["llama"], *FLAGS, address=daemon.address, kind=VlmServer)
    histories = []
    for chat in chats:
        text, length, _ = chat.ask(server)
        chat.history += [assistant(text), user("And then?")]
        histories.append(length + len(text))
    server.stop()
    daemon.restart()
    # A restore ahead would not count among the tokens served.
    server = launch(models["llama"], *FLAGS, "--no-work-ahead", address=daemon.address, kind=VlmServer)
    for chat, history in zip(chats, histories, strict=True):
        (text, length, cached), cold = chat.ask(server), chat.ask(stock)
        assert (text, length, 0) == cold
        assert cached >= history
    assert daemon.stats()["ssd"]["tokens_served"] + daemon.stats()["ram"]["tokens_served"] >= sum(histories)


def test_every_reply_is_the_cold_one(daemon, launch, models, stock):
    """The mix of the other engine's test, and pictures. Each round swaps the model."""
    rng = random.Random(1)
    systems = [words(rng, 20, 150) for _ in range(2)]
    chats = {model: [Chat(random.Random(rng.random()), model, systems) for _ in range(4)] for model in models.values()}
    server, rounds, log = launch(models["llama"], *FLAGS, address=daemon.address, kind=VlmServer), [], ""
    with ThreadPoolExecutor(4) as pool:
        for half, (model, group) in itertools.product(range(2), chats.items()):
            if (half, model) == (1, models["llama"]):
                server.stop()
                daemon.restart()
                log, server = server.log, launch(model, *FLAGS, address=daemon.address, kind=VlmServer)
            for _ in range(3):
                if model != models["llama"] and rng.random() < 0.7:
                    rng.choice(group).messages.append(with_picture("See.", rng.randrange(3)))
                asking = group if rng.random() < 0.7 else group[:1]
                asks = [chat.next_ask(group) for chat in asking]
                answers = list(pool.map(Ask.send, asks, [server] * len(asks)))
                for chat, answer in zip(asking, answers, strict=True):
                    chat.hear(answer)
                rounds.append(list(zip(asks, answers, strict=True)))
            # Wrong rows in the middle of a prompt show only when another prompt ends there.
            asked = [ask for ask, _ in itertools.chain(*rounds) if ask.model == model]
            asks = [ask.cut_short(rng) for ask in rng.choices(asked, k=4)]
            rounds.append(list(zip(asks, pool.map(Ask.send, asks, [server] * len(asks)), strict=True)))
    for ask, answer in sorted(itertools.chain(*rounds), key=lambda result: result[0].model):
        assert_cold(ask, answer, stock)
    rules = {models[family]: any_length if family in ("llama", "qwen3_vl") else checkpoints for family in models}
    assert_reuse(
        rounds,
        rules,
        lambda ask: rendered(ask).replace("\n", ""),  # Jinja drops a line break that follows a tag.
    )
    assert "Traceback" not in log + server.log


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_vl"])
def test_pictures_count_by_content_and_position(ours, stock, models, family):
    def ask(messages):
        answer = ours.answer(messages, model=models[family])
        assert_same_answer(answer, stock.answer(messages, model=models[family]))
        return answer

    opening = [system("Describe_what_you_are_shown." * 8)]
    first = ask([*opening, with_picture("What is this?", 0)])
    history = [*opening, with_picture("What is this?", 0), assistant(first.text)]
    assert ask([*history, with_picture("And this?", 1)]).cached_tokens >= first.prompt_tokens - 4
    other = ask([*opening, with_picture("What is this?", 2)])
    assert len(opening[0]["content"]) < other.cached_tokens < first.prompt_tokens - 16
    assert other.logprobs != first.logprobs


def test_tenants_are_salts(ours, models, common_daemon):
    def cached(headers=None, **body):
        answer = ours.api.chat.completions.create(
            model=models["llama"],
            messages=[user("A secret. " * 9)],
            max_tokens=1,
            extra_headers=headers,
            extra_body=body,
        )
        return answer.usage.prompt_tokens_details.cached_tokens

    ours.await_listening()
    assert cached({"X-APC-Tenant": "a"}) == cached({"X-Tenant-Id": "b"}) == cached(cache_salt="c") == 0
    assert min(cached(cache_salt="a"), cached({"X-APC-Tenant": "c"})) > 90
    assert cached({"X-APC-Tenant": "acme"}, cache_salt="bob") == cached({"X-APC-Tenant": "acme bob"}) == 0
    model, tokenizer = tiny_vlm.mlx_vlm.load(models["llama"])
    tokens = tokenizer.encode("[user]" + "A secret. " * 9)
    matched = [common_daemon.client().for_model(model, salt=salt).lookup(tokens).matched for salt in ("b", "d")]
    assert matched == [len(tokens), 0]
    for salt, cause in ((7, "cache_salt: Input should be a valid string"), ("acme\nbob", "line break")):
        with pytest.raises(openai.BadRequestError) as refusal:
            cached(cache_salt=salt)
        assert cause in refusal.value.response.text


def test_an_adapter_is_another_model(ours, stock, models, tmp_path):
    adapter, messages = str(tiny_vlm.save_adapter(models["llama"], tmp_path)), [user("Adapt to this. " * 9)]
    plain = ours.answer(messages, model=models["llama"])
    adapted, cold = (each.answer(messages, model=models["llama"], adapter_path=adapter) for each in (ours, stock))
    assert_same_answer(adapted, cold)
    assert (adapted.cached_tokens, adapted.logprobs == plain.logprobs) == (0, False)
    for server in (stock, ours):
        again = server.answer(messages, model=models["llama"], adapter_path=None)
        assert_same_answer(again, plain)
    assert again.cached_tokens == again.prompt_tokens - 1


def test_requests_that_come_together_compute_their_system_prompt_once(ours, models):
    ours.answer([user("Hello")], model=models["qwen3_5"])
    opening = system("Be_brief." * 100)
    answers = ours.at_once(lambda text: ours.answer([opening, user(text)], model=models["qwen3_5"]), "ABCD")
    assert sorted(answer.cached_tokens >= 900 for answer in answers) == [False, True, True, True]


@pytest.mark.parametrize("flags", [("--kv-bits", 8, "--kv-group-size", 32), ("--kv-bits", 3.5)])
@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_quantized_caches(daemon, launch, models, family, flags):
    """Llama's replies share a batch. Qwen 3.5's would attend to its padding, so they take turns."""
    model, messages = models[family], [user("Few bits. " * 20)]
    flags = (*flags, "--quantized-kv-start", 0)
    cold, server = (
        launch(model, *flags, kind=VlmServer, stock=True),
        launch(model, *flags, "--prompt-cache-size", 0, kind=VlmServer, address=daemon.address),
    )
    first = server.answer(messages, model=model)
    chats = [[*messages, assistant(first.text), user(text)] for text in ("More.", "Some more.")]
    # A long reply is there for the others to share a batch with, and to be padded to.
    with server.create([user("Go on." * 80)], 10**5, model, stream=True) as chunks, ThreadPoolExecutor(2) as pool:
        next(itertools.islice(chunks, 3, None))
        answers = list(pool.map(lambda each: server.answer(each, model=model), chats))
    for chat, answer in zip(chats, answers, strict=True):
        assert answer.cached_tokens >= first.prompt_tokens + len(first.text)
        assert_same_answer(answer, cold.answer(chat, model=model), tolerance=0.02)  # A last bit can move a whole level.
        chat += [assistant(answer.text), user("Again.")]
        again = server.answer(chat, model=model)
        assert again.cached_tokens == answer.prompt_tokens + len(answer.text)
        assert_same_answer(again, cold.answer(chat, model=model), tolerance=0.02)
    assert "Traceback" not in server.log


def test_it_listens_on_loopback_alone(ours):
    ours.await_listening()
    listening = [each for each in psutil.Process(ours.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_the_model_answers_to_hosted_names_and_its_reuse_is_counted(daemon, launch, models):
    """Its daemon is its own, since other tests' counts may still be on their way to the common one."""
    ours = launch(models["llama"], *FLAGS, address=daemon.address, kind=VlmServer)
    messages = [user("What do they call you? " * 4)]
    by_name, hosted = (ours.answer(messages, model=name) for name in (models["llama"], "claude-sonnet-4-5"))
    assert (hosted.tokens, hosted.cached_tokens) == (by_name.tokens, hosted.prompt_tokens - 1)
    assert "default_model" in [model.id for model in ours.api.models.list()]
    until(lambda: daemon.stats()["tokens_asked"] == 2 * hosted.prompt_tokens)


def test_a_model_that_cannot_be_loaded_ends_the_server(common_daemon, launch, tmp_path):
    server = launch(tmp_path, address=common_daemon.address, kind=VlmServer)
    assert server.process.wait(60) == 1
    assert f"Error: cannot load {tmp_path}" in server.log


def test_a_long_rope_hits_on_both_sides_of_its_threshold_and_answers_as_cold(daemon, launch, tmp_path):
    folder, text = str(tiny_vlm.save("phi3", tmp_path / "phi3")), words(random.Random(0), 600, 600)
    cold, reused = launch(folder, *FLAGS, kind=VlmServer, stock=True), []
    for lengths in ([60, 400], [220, 500]):
        server = launch(folder, *FLAGS, address=daemon.address, kind=VlmServer)
        for length in lengths:
            answer = server.answer([user(text[:length])], model=folder)
            assert_same_answer(answer, cold.answer([user(text[:length])], model=folder))
            reused.append(answer.cached_tokens)
        server.stop()
        daemon.restart()
    assert reused == [0, 0, 66, 384]


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_video_is_served_and_its_next_turn_hits(ours, stock, models, family, tmp_path):
    """Qwen takes a video as such, and Gemma 3 takes its frames."""

    def with_video(seed):
        video = {"type": "video_url", "video_url": {"url": tiny_vlm.video_url(seed, tmp_path)}}
        parts = [video, {"type": "text", "text": "What happens?"}]
        return [user(parts[::-1] if family == "gemma3" else parts)]  # The stock server moves it there.

    model, messages = models[family], with_video(0)
    first = ours.answer(messages, model=model)
    assert_same_answer(first, stock.answer(messages, model=model))
    messages += [assistant(first.text), user("And then?")]
    second = ours.answer(messages, model=model)
    assert second.cached_tokens == first.prompt_tokens + len(first.text)
    assert_same_answer(second, ours.answer(messages, model=model, cache_salt="cold"))
    other = ours.answer(with_video(1), model=model)
    assert (other.cached_tokens < first.prompt_tokens - 32, other.logprobs == first.logprobs) == (True, False)


def test_media_that_a_model_cannot_take_are_refused(ours, models):
    audio = user([{"type": "audio_url", "audio_url": {"url": "data:audio/wav;base64,AAAA"}}])
    for family, message, kind in (("llama", with_picture("See.", 0), "image"), ("qwen3_5", audio, "audio")):
        with pytest.raises(openai.BadRequestError, match=f"takes no {kind}"):
            ours.answer([message], model=models[family])


def test_a_hybrid_chat_that_opens_with_a_picture_leaves_its_system_prompt_for_the_next(ours, models):
    opening, model = system("Name_all_that_you_see." * 8), models["qwen3_5"]
    # With one picture, the checkpoint before the last image would lie at almost the same place.
    ours.answer([opening, with_picture("What is this?", 0), assistant("A."), with_picture("And this?", 1)], model=model)
    answer = ours.answer([opening, user("No picture.")], model=model)
    assert answer.cached_tokens == len(f"[system]{opening['content']}[user]")


@pytest.mark.parametrize(("kind", "family"), [("mtp", "qwen3_5"), ("dflash", "qwen3_5"), ("eagle3", "llama")])
def test_a_drafter_changes_no_reply_and_its_next_turn_hits(ours, models, kind, family, tmp_path):
    drafter, model = str(tiny_vlm.save_drafter(kind, tmp_path / kind)), models[family]
    if kind == "eagle3":  # It reads three layers.
        model = str(tiny_vlm.save(family, tmp_path / family, num_hidden_layers=4))
    question = f"Guess_what_{kind}_says." * 8
    first = [user(question) if family == "llama" else with_picture(question, 0)]
    text, length, _ = ours.chat(first, model=model, draft_model=drafter, max_tokens=12)
    second = [*first, assistant(text), user("And then?")]
    more, _, cached = ours.chat(second, model=model, draft_model=drafter, max_tokens=12)
    assert length - 4 <= cached < length  # Had the drafter taken no part, the reply would have been stored too.
    assert [text, more] == [ours.chat(each, model=model, max_tokens=12, cache_salt=kind)[0] for each in (first, second)]


def test_a_seeded_sample_is_the_stock_one(ours, stock, models):
    def sample(server, seed):
        options = {"model": models["llama"], "temperature": 1.0, "top_p": 0.9, "top_k": 40, "seed": seed}
        return server.answer([user("Surprise_me." * 4)], 16, **options).text

    assert sample(ours, 7) == sample(ours, 7) == sample(stock, 7) != sample(ours, 8)


def test_a_diffusion_model_answers_as_on_the_stock_server(ours, stock, tmp_path):
    model = str(tiny_vlm.save("llada2_moe", tmp_path / "llada"))
    options = {"model": model, "max_tokens": 13, "block_length": 8, "max_denoising_steps": 8}
    answer, cold = (server.create([user("Fill it in.")], **options) for server in (ours, stock))
    (choice,), text = answer.choices, cold.choices[0].message.content
    assert (choice.message.content, choice.finish_reason, answer.usage.completion_tokens) == (text, "length", 13)
    stopped = ours.chat([user("Fill it in.")], stream=True, stop=text[9:], **options)
    assert stopped == (text.partition(text[9:])[0], answer.usage.prompt_tokens, 0)
    with pytest.raises(openai.BadRequestError, match="diffusion"):
        ours.answer([user("With logprobs.")], model=model)


def test_a_processor_that_trusts_remote_code_by_itself_runs_none_without_the_flag(ours, tmp_path):
    folder, mark = tiny_vlm.save_with_own_tokenizer(tmp_path / "inkling"), tmp_path / "inkling" / "ran"
    with pytest.raises(openai.NotFoundError, match="--trust-remote-code"):
        ours.chat([user("Hello")], model=str(folder))
    assert not mark.exists()


def test_a_stopped_worker_holds_up_only_the_request_that_waits_for_it(models, in_process, launch, monkeypatch):
    """A waiter takes over from a holder that is slow. With the grace that tests give it, this one does not."""
    site, model, messages = in_process(), models["llama"], [user(words(random.Random(2), 1000, 1000))]
    holder, ours = (launch(model, *FLAGS, address=site.address, kind=VlmServer) for _ in range(2))
    has_stopped, answer = threading.Event(), Claim.answer

    def stop_after_a_step(claim, request):
        if request.computed and not has_stopped.is_set():
            holder.process.send_signal(signal.SIGSTOP)
            has_stopped.set()
        return answer(claim, request)

    monkeypatch.setattr(Claim, "answer", stop_after_a_step)
    ours.chat([user("Hello")], model=model)
    num_reports = ours.log.count("progress")
    with ThreadPoolExecutor(2) as pool:
        held = pool.submit(holder.answer, messages)
        try:
            assert has_stopped.wait(120)
            waiting = pool.submit(ours.answer, messages, model=model)
            until(lambda: ours.log.count("progress") > num_reports)
            assert len(ours.chat([user("Meanwhile")], model=model)[0]) == 8
            assert not waiting.done()
        finally:
            holder.process.send_signal(signal.SIGCONT)
        assert_same_answer(waiting.result(), held.result())
        assert waiting.result().cached_tokens == held.result().prompt_tokens - 1


def test_an_odd_request_ends_no_other_stream(ours, models):
    model, messages = models["llama"], [user("Go on.")]
    with ours.create(messages, 10**5, model, stream=True) as chunks:
        next(chunks)
        for odd in ({"cache_salt": "\ud800"}, {"repetition_penalty": 1.1, "repetition_context_size": 10**30}):
            body = json.dumps({"model": model, "messages": messages, "max_tokens": 2} | odd)
            url, headers = f"{ours.api.base_url}chat/completions", {"content-type": "application/json"}
            assert httpx2.post(url, content=body, headers=headers, trust_env=False).status_code in (200, 400)
        ours.chat(messages, model=model)
        assert not any(chunk.choices[0].finish_reason for chunk in itertools.islice(chunks, 300))
