"""What `kvstore-cli serve` does with requests that fail, hang up, overlap or name another model."""

import itertools
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

import tiny
from caches import prompt
from harness import MIB, free_port, private_bytes, until
from paced import PacedServer
from servers import assert_same_answer, assistant, ring_of_two, system, user

COLD = ("--prompt-cache-size", 0)


def letters(length, seed=0):
    return "".join(chr(97 + token % 26) for token in prompt(length, seed))


def together(ask, questions):
    with ThreadPoolExecutor(len(questions)) as pool:
        return list(pool.map(ask, questions))


@contextmanager
def refused(status, cause):
    with pytest.raises(openai.APIStatusError) as refusal:
        yield
    assert refusal.value.status_code == status
    assert cause in refusal.value.response.json()["error"]["message"]


def read(chunks, count):
    texts = (chunk.choices[0].delta.content for chunk in iter(lambda: next(chunks), None))
    return "".join(itertools.islice(filter(None, texts), count))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mamba"])
def test_one_token_prompts_alone_and_beside_others(daemon, launch, saved, family):
    ours, stock = launch(saved(family), address=daemon.address), launch(saved(family), *COLD, stock=True)
    texts = ["x", "y", "Hello there", "x"]
    answers = [ours.complete("x", 20), *together(lambda text: ours.complete(text, 20), texts)]
    for text, answer in zip(["x", *texts], answers, strict=True):
        assert_same_answer(answer, stock.complete(text, 20, seed=0))


_FAULTY = """
import mlx.core as mx
from mlx_lm.models.llama import Model as Llama, ModelArgs

class Model(Llama):
    def __call__(self, inputs, cache=None):
        logits = super().__call__(inputs, cache)
        if (inputs == ord("!")).any().item():
            raise RuntimeError("it met an exclamation mark")
        return logits
"""


def test_an_error_fails_its_own_request_and_no_other(daemon, launch, saved, tmp_path):
    folder = tiny.save("llama", tmp_path / "model", model_file="faulty.py")
    (folder / "faulty.py").write_text(_FAULTY)
    ours = launch(folder, "--trust-remote-code", address=daemon.address)
    stock = launch(saved("llama"), *COLD, stock=True)
    with ours.create([user("Talk.")], max_tokens=10**6, stream=True) as bystander:
        text = read(bystander, 5)
        for failing in ("At the last token, which is fed in the batch!", "In the prefill! Like so."):
            with refused(500, "exclamation mark"):
                ours.complete(failing)
        with pytest.raises(openai.APIError, match="exclamation mark"):
            list(ours.create([user("In a stream! Like so.")], stream=True))
        for options, cause in (
            ({"logit_bias": {"999999": 1}}, "logit_bias has the token 999999"),
            ({"temperature": 1.0, "top_k": 500}, "top_k"),
            ({"stop": [5]}, "stop"),
            ({"temperature": 1.0, "xtc_probability": 0.5, "xtc_threshold": 0.9}, "xtc_threshold"),
            ({"logit_bias": {"5": None}}, "logit_bias"),
            ({"n": 2}, "n must be 1"),
            ({"prompt": ""}, "empty"),
        ):
            with refused(400, cause):
                ours.complete("Hello", **options)
        text += read(bystander, 600)
    assert "a batch failed" in ours.log
    assert text == stock.chat([user("Talk.")], max_tokens=605)[0]
    with refused(404, "cannot load"):
        ours.complete("Hello", model=str(tmp_path / "absent"))
    assert_same_answer(ours.complete("Hello"), stock.complete("Hello"))


def test_a_model_that_cannot_be_quantized_fails_only_its_long_prompts(daemon, launch, saved):
    flags = ("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 200)
    ours, model = launch(saved("llama"), *flags, address=daemon.address), str(saved("gpt_oss"))
    with refused(500, "sinks"):
        ours.complete(letters(300), model=model)
    assert len(ours.complete("Short.", model=model).tokens) == len(ours.complete(letters(300)).tokens) == 8


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("gpt_oss", ("--kv-bits", 8, "--kv-group-size", 32), "cannot run on --kv-bits 8"),
        ("llama", ("--kv-bits", 7, "--kv-group-size", 32), "cannot run on --kv-bits 7"),
        ("llama", ("--kv-bits", 4), "--kv-group-size 64"),
        ("llama", ("--prefill-step-size", 0), "--prefill-step-size must be 1 or more"),
        ("llama", ("--adapter-path", "/absent"), "cannot load"),
        ("llama", ("--model", "/absent/model"), "cannot load /absent/model"),
    ],
)
def test_flags_that_cannot_work_are_refused_in_one_line(common_daemon, saved, family, flags, cause):
    try:
        done = common_daemon.cli("serve", "--model", saved(family), "--port", free_port(), *flags, timeout=120)
    except subprocess.TimeoutExpired:
        pytest.fail("it started")
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (1, 1, True), done.stderr


def test_an_adapter_counts_under_every_name_of_the_model(daemon, launch, saved, tmp_path):
    folder, (first, second) = (
        saved("llama"),
        (tiny.save_adapter(tmp_path / name, seed) for seed, name in enumerate("ab")),
    )
    ours, stock = launch(folder, "--adapter-path", first, address=daemon.address), launch(folder, *COLD, stock=True)
    cold = [stock.complete("Hello", model=str(folder), adapters=str(adapter)) for adapter in (first, second)]
    assert cold[0].tokens != cold[1].tokens
    for name in ("default_model", str(folder), f"{folder}/"):
        assert_same_answer(ours.complete("Hello", model=name), cold[0])
    assert_same_answer(ours.complete("Hello", adapters=str(second)), cold[1])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_model_is_freed_at_the_swap(daemon, launch, saved, tmp_path):
    large = saved("llama", hidden_size=512, intermediate_size=8192)  # 97 MiB.
    folders = [large, *(shutil.copytree(large, tmp_path / name) for name in "ab")]
    ours, sizes = launch(large, address=daemon.address), []
    for folder in folders:
        together(lambda text, model=str(folder): ours.complete(text, 2, model), ["One", "Two"])
        sizes.append(private_bytes(ours.process.pid))
    assert max(sizes) < sizes[0] + 48 * MIB


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_next"])
def test_a_reply_that_was_hung_up_on_is_kept(daemon, launch, saved, family):
    ours, stock = launch(saved(family), address=daemon.address), launch(saved(family), *COLD, stock=True)
    messages = [user("Talk.")]
    with ours.create(messages, max_tokens=10**6, stream=True) as chunks:
        messages += [assistant(read(chunks, 600)), user("Enough.")]
    until(lambda: daemon.stats()["models"] and daemon.stats()["models"][0]["tokens"] > 600)
    answer = ours.answer(messages)
    assert_same_answer(answer, stock.answer(messages))
    # Windows and recurrent state go back to a mark, of which there is one every 64 tokens.
    assert answer.cached_tokens >= (600 if family == "llama" else 600 - 64)


@pytest.mark.parametrize(("family", "stream"), [("llama", True), ("mamba", False)])
def test_a_prefill_that_was_hung_up_on_is_kept(daemon, launch, saved, family, stream):
    ours = launch(saved(family), "--prefill-step-size", 50, address=daemon.address, kind=PacedServer)
    text = letters(40_000)
    ours.slow_down()
    ours.await_listening()
    body = json.dumps({"prompt": text, "stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", ours.port)) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        until(lambda: "progress: 350/" in ours.log)
    ours.stop()
    reported = int(ours.log.rsplit("progress: ", 1)[1].partition("/")[0])
    ours = launch(saved(family), address=daemon.address)
    assert 350 <= reported < 5000
    kept = daemon.stats()["models"][0]["tokens"]
    assert reported <= kept == ours.complete(text[: kept + 10]).cached_tokens


@pytest.mark.parametrize(("family", "has_daemon"), [("qwen3_next", True), ("gemma3_text", False)])
def test_requests_that_share_a_new_prefix_compute_it_once(daemon, launch, saved, family, has_daemon):
    address = daemon.address if has_daemon else f"{daemon.address}-absent"
    ours = launch(saved(family), "--prefill-step-size", 256, address=address)
    stock, shared = launch(saved(family), *COLD, stock=True), letters(3000)
    texts = [shared + letter * 40 for letter in "ABCD"]
    answers = ours.at_once(ours.complete, texts)
    assert sorted(answer.cached_tokens for answer in answers) == [0, 3000, 3000, 3000]
    for text, answer in zip(texts, answers, strict=True):
        assert_same_answer(answer, stock.complete(text))


def test_a_prompt_that_parts_early_from_a_live_one_is_a_miss(daemon, launch, saved):
    ours = launch(saved("llama"), address=daemon.address)
    for minute in (1, 2):
        answer = ours.complete(f"It is 09:0{minute}. {letters(200)}")
    assert answer.cached_tokens == 10
    assert "diverged at token 10" in ours.log.split("reused 10 of 213 tokens")[1].splitlines()[0]
    until(lambda: "diverged at token 10" in daemon.stats()["recent_misses"][-1]["text"])
    assert ours.complete(f"It is 09:01. {letters(200)}").cached_tokens == 212


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
def test_a_dropped_opener_needs_no_daemon(launch, saved, tmp_path, family):
    ours, stock = launch(saved(family), address=f"127.0.0.1:{free_port()}"), launch(saved(family), *COLD, stock=True)
    messages, previous, options = [user(letters(100))], 4, {"chat_template_kwargs": {"opener": True}}
    for _ in range(3):
        answer = ours.answer(messages, **options)
        assert_same_answer(answer, stock.answer(messages, **options))
        assert answer.cached_tokens == previous - 4
        messages, previous = [*messages, assistant(answer.text), user("More.")], answer.prompt_tokens


@pytest.mark.parametrize("draft", [False, True])
def test_seeds_samplers_and_stop_words_give_the_stock_answers(daemon, launch, saved, draft):
    flags = ("--draft-model", saved("llama", 1)) if draft else ()
    ours, stock = (
        launch(saved("llama"), *flags, address=daemon.address),
        launch(saved("llama"), *flags, *COLD, stock=True),
    )
    stop_word = stock.complete("Hello", 12).text[6:8]
    cases = [
        {"seed": 1, "temperature": 1.0},
        {"seed": 2, "temperature": 0.7, "top_p": 0.9, "top_k": 20},
        {"seed": 2**40, "temperature": 1.0, "logit_bias": {"65": 2.0}},
        {"stop": stop_word},
        {"top_logprobs": 3},
        *([] if draft else [{"repetition_penalty": 2.0, "presence_penalty": 0.5}]),
    ]
    with ours.create([user("Draw numbers meanwhile.")], max_tokens=10**6, stream=True, temperature=1.0):
        answers = together(lambda case: ours.complete("Hello", 30, **case), cases)
    for case, answer in zip(cases, answers, strict=True):
        cold = stock.complete("Hello", 30, **case)
        assert answer.text == cold.text
        if "top_logprobs" not in case:  # The stock server does not sort those.
            assert_same_answer(answer, cold)


def test_float_and_quantized_replies_side_by_side(daemon, launch, saved):
    flags = ("--kv-bits", 8, "--kv-group-size", 32, "--quantized-kv-start", 100, "--prefill-step-size", 64)
    ours, stock = (
        launch(saved("qwen3_next"), *flags, address=daemon.address),
        launch(saved("qwen3_next"), *flags, *COLD, stock=True),
    )
    # Two stay float, two are quantized in mid-reply, and two in the prefill.
    chats = [[system(letters(20, n)), user(letters(n, n))] for n in (1, 2, 30, 35, 120, 300)]
    for messages, answer in zip(chats, together(lambda messages: ours.answer(messages, 40), chats), strict=True):
        assert_same_answer(answer, stock.answer(messages, 40), tolerance=5e-3)


def test_ranks_batch_cancel_and_stop_together(daemon, launch, saved, tmp_path):
    ranks = [
        launch(saved("llama"), "--prefill-step-size", 64, address=daemon.address, env=env)
        for env in ring_of_two(tmp_path)
    ]
    ours, stock = ranks[0], launch(saved("llama"), *COLD, stock=True)
    texts = [letters(400) + letter * 30 for letter in "ABC"]
    with ours.create([user("Talk.")], max_tokens=10**6, stream=True, seed=1, temperature=1.0) as chunks:
        next(chunks)
        answers = ours.at_once(ours.complete, texts)
    answers.append(ours.complete(texts[0] + answers[0].text + "More"))
    for text, answer in zip([*texts, texts[0] + answers[0].text + "More"], answers, strict=True):
        assert_same_answer(answer, stock.complete(text))
    assert sorted(answer.cached_tokens for answer in answers) == [0, 400, 400, 438]
    ours.stop()
    assert ranks[1].process.wait(60) == 0


def rendered(messages):
    return "".join(f"[{message['role']}]{message['content']}\n" for message in messages)


@pytest.mark.parametrize("family", ["qwen3_next", "gemma3_text"])
def test_a_change_to_the_last_message_restores_all_before_it(daemon, launch, saved, family):
    ours, stock = launch(saved(family), address=daemon.address), launch(saved(family), *COLD, stock=True)
    history = [system(letters(300))]
    for seed in range(4):
        history += [user(letters(500, seed)), assistant(letters(500, seed + 10))]
    ours.answer([*history, user(letters(900, 20))])
    changed = [*history, user(letters(700, 21))]
    answer = ours.answer(changed)
    assert answer.cached_tokens >= len(rendered(history))
    assert_same_answer(answer, stock.answer(changed))


DROPS_REASONING = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' and loop.index > ns.last %}({{ m.reasoning }}){% endif %}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant](...{% endif %}"
)


@pytest.mark.parametrize("starts_cold", [False, True])
def test_the_last_user_turn_outlasts_a_tool_loop(daemon, launch, saved, starts_cold):
    flags = (saved("qwen3_next"), "--chat-template", DROPS_REASONING)
    ours = launch(*flags, "--no-work-ahead", address=daemon.address)  # That would hide the loss of the checkpoint.
    stock, history = launch(*flags, *COLD, stock=True), []
    for seed in range(10):
        history += [assistant(letters(60, seed + 50)) | {"reasoning": "so"}] if history else []
        history += [user(letters(90, seed))]
        starts_cold or ours.answer(history)
    unchanged = len(rendered(history) + "[assistant]")
    for step in range(40):
        history += [
            assistant("call") | {"reasoning": letters(30, step)},
            {"role": "tool", "content": letters(40, step)},
        ]
        if step >= 5 or not starts_cold:
            ours.answer(history)
    history += [assistant("done") | {"reasoning": "so"}, user("thanks")]
    if starts_cold:
        ours.complete("x", 1, cache_write=False)  # It waits for the saves before it.
        daemon.restart()
    answer = ours.answer(history)
    assert answer.cached_tokens == unchanged
    assert_same_answer(answer, stock.answer(history))
