"""A model's stored prompts, with a little of their text."""

from typing import Any

from kvstore_client.client import Client, as_dict
from kvstore_client.insight.text import Detokenizer


def previews(client: Client, model: str, tokenizer: str | None = None, with_forks: int = 0) -> dict[str, Any]:
    """Returns a model's stored prompts, each with a preview of its text.

    A preview is a prompt's end, since most begin alike. With forks, each also has its place in the tree.
    """
    listed = client.link.list(model, with_endings=True, with_forks=with_forks)
    detokenizer, rows = Detokenizer(listed.tokenizers, tokenizer), []
    for prompt in listed.prompts:
        row = as_dict(prompt)
        row["preview"] = detokenizer.text(row.pop("ending"))
        del row["fork"]
        if with_forks:
            fork = prompt.fork
            row |= {"parent": fork.parent, "shared": fork.shared, "opening": detokenizer.text(fork.opening)}
        rows.append(row)
    return {"prompts": rows, "total": listed.total, "is_text": detokenizer.has_tokenizer}
