"""Finds the stored model that a person means."""

from pathlib import PurePosixPath

from kvstore.engine.parts import Parts
from kvstore.format.records import ModelName, model_id
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

_LEAST_ID_CHARS = 4


def _base_name(name: str) -> str:
    return PurePosixPath(name).name.casefold()


def ids_named(parts: Parts, name: str) -> list[str]:
    """By the first of these that fits any: an id, a name, a name's last part in any case, the start of an id."""
    if parts.usage_by_model.roots(name):
        return [name]
    names = parts.usage_by_model.names()
    ids = {each.id for each in names}
    names |= {ModelName(each, known_as) for each in ids for known_as in parts.registry.known(each).names}
    wanted = name.strip().rstrip("/").casefold()
    return sorted(
        {each.id for each in names if each.name == name}
        or {each.id for each in names if wanted and wanted in (each.name.rstrip("/").casefold(), _base_name(each.name))}
        or {each for each in ids if len(wanted) >= _LEAST_ID_CHARS and each.startswith(wanted)}
    )


def model_named(parts: Parts, name: str) -> str:
    """The id of the one model that is meant."""
    ids = ids_named(parts, name)
    if not ids:
        raise InvalidInput(f"no stored model is called {name[:200]!r}; `kvstore-cli ls` lists them")
    if len(ids) > 1:
        choices = [f"{each} ({engine})" if (engine := parts.registry.known(each).engine) else each for each in ids]
        raise InvalidInput(f"several models are called {name[:200]!r}; give an id: {', '.join(choices)}")
    return ids[0]


def full_id(parts: Parts, listed_id: str, name: str) -> str | None:
    """What its workers give as `Model.id`; None if the register does not have it. With `for_id` that is its name."""
    candidates = parts.registry.known(listed_id).full_id, name
    return next((each for each in candidates if model_id(pb.Model(id=each)) == listed_id), None)
