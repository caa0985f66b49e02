"""Prints, as lines of JSON, each tiny architecture's identity and what it computes on the installed release."""

import hashlib
import importlib
import json
import sys

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from kvstore_client.identity.digest import ModelDigest
from kvstore_client.identity.installed import first_difference
from kvstore_client.identity.packages import is_stock
from kvstore_client.tensors.arrays import digest_of
from sweep.architectures import MLX_LM, discover
from sweep.comparing import random_tokens
from sweep.exclusions import EXCLUDED
from sweep.repairs import REPAIRS

STEPS = (30, 50, 1, 1)
"""They go past the tiny models' windows and contexts."""
_LARGE = 100_000


def _shrink_the_other_towers(model):
    """Replaces the large weights that text does not use. Some are of their real size, and hashing would make them."""
    of_text = {id(array) for name, array in tree_flatten(model.language_model.parameters()) if "vision" not in name}
    large = [
        name for name, array in tree_flatten(model.parameters()) if array.size > _LARGE and id(array) not in of_text
    ]
    if large:
        model.update(tree_unflatten([(name, mx.zeros(1)) for name in large]))


def _logits(library, model):
    """Yields the logits of each step. They stand for the rows, since each step reads those of the steps before."""
    text_model = model if library == MLX_LM else model.language_model
    cache = importlib.import_module(f"{library}.models.cache").make_prompt_cache(text_model)
    for number, length in enumerate(STEPS):
        ids, inputs = mx.array([random_tokens(length, number)]), {}
        if library != MLX_LM and not number:
            features = model.get_input_embeddings(ids, None, mask=mx.ones_like(ids)).to_dict()
            inputs = {name: value for name, value in features.items() if value is not None}
        output = text_model(ids, cache=cache, **inputs)
        yield getattr(output, "logits", output)


def _run(library, model):
    """Returns a hash of what the model computes, and the code of the stock functions that ran."""
    ran = set()

    def note(frame, event, _):
        if event == "call" and is_stock(frame.f_globals.get("__name__")):
            ran.add(frame.f_code)

    sys.setprofile(note)
    try:
        logits = list(_logits(library, model))
    finally:
        sys.setprofile(None)
    return hashlib.sha256(digest_of(logits)).hexdigest(), ran


def _with_nested(codes):
    for code in codes:
        yield code
        yield from _with_nested(each for each in code.co_consts if hasattr(each, "co_consts"))


def sample(architecture):
    model = architecture.build()
    if architecture.library != MLX_LM:
        _shrink_the_other_towers(model)
    digest = ModelDigest(model)
    patch = None if str(architecture) in REPAIRS else first_difference(model, digest.reading, ())
    rows, ran = _run(architecture.library, model)
    unseen = ran - set(_with_nested(digest.reading.reach.codes))
    # Python writes the methods of dataclasses, and runs a module's body when a step imports it.
    missed = sorted(code.co_qualname for code in unseen if code.co_filename[0] != "<" and code.co_flags & 1)
    return {"patch": patch, "identity": digest.value, "parts": digest.parts, "rows": rows, "missed": missed}


def main(library, *names):
    mx.disable_compile()
    for each in discover():
        if each.library == library and str(each) not in EXCLUDED and (not names or each.name in names):
            try:
                found = sample(each)
            except (Exception, SystemExit) as error:
                found = {"error": repr(error)[:200]}
            print(f"\n{json.dumps({'name': each.name, **found})}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
