"""Tokenizing only what is new gives the tokens of the whole text."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from mlx_lm.tokenizer_utils import NewlineTokenizer
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import tiny
from kvstore_client import tokenizing
from kvstore_client.chat.prompts import prepare_prompt
from kvstore_client.chat.request import ChatRequest, Message
from kvstore_client.tokenizing import Owner, encode_text
from scripted_chats import chat_model, user

OWNER = Owner(None)
SMOLLM2, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
MARKS = [
    AddedToken("<a>", special=True, normalized=False),
    AddedToken("<a>b>", normalized=False),  # It begins as another does,
    AddedToken("><", normalized=False),  # and this lies across two.
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("<Norm>", normalized=True),
    AddedToken("m>tail", normalized=False),
    AddedToken("\n\n", normalized=False),
]
PIECES = [
    *(mark.content for mark in MARKS),
    *("<", "a>", "b>", "tail", "<norm>", "<unk>", "[UNK]", "</s>", "<mask>", "<|im_end|>"),
    *(" ", "  ", "\n", "\t", "\u3000", "word", " Word", "12", "'s", "e", "\u0301", "\u0338", "ﬁ", "中文", "🦊", "▁"),
]


def as_llama(core):
    core.normalizer, core.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)


def as_old_llama(core):
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.pre_tokenizer = None


def with_prefix_space(core):
    core.normalizer, core.pre_tokenizer = normalizers.NFC(), pre_tokenizers.ByteLevel(add_prefix_space=True)


TOKENIZERS = {
    "byte-level BPE": (SMOLLM2, None),
    "NFC and a prefix space": (SMOLLM2, with_prefix_space),
    "BOS, EOS and trimmed offsets": ("FacebookAI/roberta-base", None),
    "SentencePiece": (T5, None),
    "a prefix space for the first word alone": (T5, as_llama),
    "a prefix space by the normalizer": (T5, as_old_llama),
    "lower-case WordPiece": ("google-bert/bert-base-uncased", None),
}


@functools.cache
def file_of(name):
    cached = try_to_load_from_cache(name, "tokenizer.json")
    return cached if isinstance(cached, str) else hf_hub_download(name, "tokenizer.json")


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches a tokenizer."""
    lengths, encode = [], PreTrainedTokenizerFast._encode_plus

    def counting(self, text, **options):
        lengths.append(len(text))
        return encode(self, text, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", counting)
    return lengths


def edits(rng, count):
    """Texts that grow, and are now and then cut at any character."""
    text = ""
    for _ in range(count):
        kept = rng.choice([len(text), len(text), len(text) - rng.randrange(30), rng.randrange(len(text) + 1)])
        text = text[: max(kept, 0)] + "".join(rng.choices(PIECES, k=rng.randrange(1, 24)))
        yield text


def marked(*marks):
    tokenizer = tiny.characters()
    tokenizer.add_tokens(list(marks))
    return tokenizer


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_any_edit_on_any_thread_gives_the_whole_texts_tokens(kind, tokenized):
    name, change = TOKENIZERS[kind]
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=file_of(name))
    if change:
        change(tokenizer.backend_tokenizer)
    tokenizer.add_tokens(MARKS)
    core: Tokenizer = tokenizer.backend_tokenizer

    def run(seed):
        rng, num_chars = random.Random(seed), 0
        for text in edits(rng, 150):
            adds = rng.random() < 0.5
            whole = core.encode(text, add_special_tokens=adds).ids
            assert encode_text(tokenizer, text, adds, Owner(str(seed % 2))).tolist() == whole, text
            num_chars += len(text)
        return num_chars

    with ThreadPoolExecutor(4) as pool:
        num_chars = sum(pool.map(run, range(4)))
    assert sum(tokenized) < 0.7 * num_chars


def test_tokenizers_that_look_across_a_mark_or_change_get_the_whole_text():
    class Reversing(NewlineTokenizer):
        def encode(self, text, **options):
            return super().encode(text, **options)[::-1]

    words, growing = marked(AddedToken("<w>", single_word=True), AddedToken("<", normalized=False)), marked("<a>")
    for tokenizer in (words, Reversing(tokenizer_object=marked("<a>").backend_tokenizer), growing):
        for text in ("one <a> two <a> x<w> and so on", "one <a> two <a> x<w> and so on, and on"):
            assert encode_text(tokenizer, text, False, OWNER).tolist() == tokenizer.encode(text)
            growing.add_tokens(["one"] if tokenizer is growing else [])


def test_a_prompt_is_remembered_for_its_salt_alone_until_it_is_forgotten_or_pushed_out(tokenized, monkeypatch):
    tokenizer = marked("<a>")

    def is_known(letter, salt, may_write=False):
        encode_text(tokenizer, f"{letter * 2000}<a>and so on", False, Owner(salt, may_write))
        return tokenized[-1] < 2000

    assert [is_known("a", "ours"), is_known("a", "ours", True), is_known("a", "ours")] == [False, False, True]
    assert not is_known("a", "theirs") and not is_known("a", None)
    tokenizing.forget()
    assert not is_known("a", "ours")
    monkeypatch.setattr(tokenizing, "MAX_BYTES", 40_000)  # Each takes 18,000.
    for letter in "abbbbc":
        is_known(letter, "ours", True)
    assert [is_known(letter, "ours") for letter in "abc"] == [False, True, True]


def test_a_later_turn_tokenizes_little_more_than_its_new_messages(tokenized):
    model, messages = chat_model("qwen3.5"), (Message("system", ("Be brief. " * 500,)),)
    for turn in range(4):
        messages += (user(f"Question {turn}. " * 50),)
        tokenized.clear()
        prompt = prepare_prompt(ChatRequest(messages=messages), model)
        prompt.message_checkpoints(len(prompt.ids) - 300)
        assert not turn or sum(tokenized) < 2000
        messages += (Message("assistant", ("An answer.",)),)
