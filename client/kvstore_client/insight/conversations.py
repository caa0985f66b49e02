"""A model's stored conversations, each with a few of its own words."""

import re
from typing import Any

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MAX_LISTED
from kvstore_client.client import Client, as_dict
from kvstore_client.insight.search import ids_holding
from kvstore_client.insight.text import Detokenizer

_LEAST_CHARS = 24
_ROLE = re.compile(r"\A(?:system|developer|user|assistant|model|tool|ipython|analysis|commentary|final)(?:\n|\Z)")
_LINE_OF_A_TAG = re.compile(r"</?[\w-]+>")


def _passages(detokenizer: Detokenizer, tokens: bytes) -> list[list[str]]:
    """Returns the lines of each message among some tokens, without the template's own words."""
    texts = (_ROLE.sub("", text) for text in detokenizer.between_marks(tokens))
    passages = ([" ".join(line.split()) for line in text.splitlines() if line.strip()] for text in texts)
    return [lines for lines in passages if lines]


def _last_words(detokenizer: Detokenizer, tokens: bytes) -> str:
    """Returns the last line, and as many before it as a short one needs. Agents put their own text between tags."""
    taken: list[str] = []
    for line in reversed([[], *_passages(detokenizer, tokens)][-1]):
        if not _LINE_OF_A_TAG.fullmatch(line):
            taken.insert(0, line)
        elif taken:
            break
        if sum(map(len, taken)) >= _LEAST_CHARS:
            break
    return " ".join(taken)


def _first_words(detokenizer: Detokenizer, tokens: bytes) -> str:
    return " ".join(line for lines in _passages(detokenizer, tokens) for line in lines)


def find_conversations(
    client: Client,
    model: str,
    *,
    search: str = "",
    salt: str | None = None,
    tenant: str | None = None,
    pinned: bool = False,
    offset: int = 0,
    limit: int = 50,
    tokenizer: str | None = None,
) -> dict[str, Any]:
    """Returns a page of a model's conversations that pass the search and the filters, the latest used first.

    Each has its `opening`, which in a chat is the end of its first question, and a `preview` of its last line.
    """
    if not (1 <= limit <= MAX_LISTED and 0 <= offset < 2**32):
        raise InvalidInput(f"a page has 1 to {MAX_LISTED:,} conversations, and cannot begin at {offset:,}")
    if any(text and text.encode(errors="replace").decode() != text for text in (model, search, salt, tenant)):
        raise InvalidInput("a model's name, a search and a salt must be UTF-8 text")
    filters: dict[str, Any] = {"salt": salt, "tenant": tenant, "pinned": pinned}
    if search.strip():
        places = client.link.list(model, with_endings=True, limit=1).tokenizers
        filters["among"] = pb.ListRequest.Ids(ids=ids_holding(client, model, search, places, tokenizer))
    listed = client.link.list(model, with_endings=True, offset=offset, limit=limit, **filters)
    detokenizer, facts = Detokenizer(listed.tokenizers, tokenizer), as_dict(listed)
    for row, prompt in zip(facts["prompts"], listed.prompts, strict=True):
        quote = _last_words if row.pop("opening_is_question") else _first_words
        row["opening"], row["preview"] = quote(detokenizer, prompt.opening), _last_words(detokenizer, row.pop("ending"))
    del facts["tokenizers"]
    return facts | {"is_text": detokenizer.has_tokenizer}
