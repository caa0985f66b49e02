"""Finds the stored model that a person means."""

from pathlib import PurePosixPath

from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.records import ModelName, model_id
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

_LEAST_ID_CHARS = 4


def _base_name(name: str) -> str:
    return PurePosixPath(name).name.casefold()


class ModelNames:
    """Finds stored models by the names and ids that people type."""

    def __init__(self, usage_by_model: UsageByModel, registry: ModelRegistry) -> None:
        self._usage_by_model = usage_by_model
        self._registry = registry

    def ids_named(self, name: str) -> list[str]:
        """Returns the ids of the models that a name may mean.

        The first of these that fits any decides: an id, a name, a name's last part in any case, the start of an id.
        """
        if self._usage_by_model.roots(name):
            return [name]
        names = self._usage_by_model.names()
        ids = {each.id for each in names}
        names |= {ModelName(each, known_as) for each in ids for known_as in self._registry.known(each).names}
        wanted = name.strip().rstrip("/").casefold()
        return sorted(
            {each.id for each in names if each.name == name}
            or {
                each.id
                for each in names
                if wanted and wanted in (each.name.rstrip("/").casefold(), _base_name(each.name))
            }
            or {each for each in ids if len(wanted) >= _LEAST_ID_CHARS and each.startswith(wanted)}
        )

    def model_named(self, name: str) -> str:
        """Returns the id of the one model that is meant. Raises InvalidInput if there are none or several."""
        ids = self.ids_named(name)
        others = {other for used, other in self._twins().items() if used in ids}
        ids = [each for each in ids if each not in others]
        if not ids:
            raise InvalidInput(f"no stored model is called {name[:200]!r}; `kvstore-cli ls` lists them")
        if len(ids) > 1:
            choices = [f"{each} ({engine})" if (engine := self._registry.known(each).engine) else each for each in ids]
            raise InvalidInput(f"several models are called {name[:200]!r}; give an id: {', '.join(choices)}")
        return ids[0]

    def _twins(self) -> dict[str, str]:
        pairs = self._registry.ids.twins().items()
        return {model_id(pb.Model(id=used)): model_id(pb.Model(id=other)) for used, other in pairs}

    def twin_named(self, name: str) -> str | None:
        """Returns the other id of the model that is meant, if it has prompts under two."""
        twins = self._twins()
        other = twins.get(self.model_named(name)) if twins and self.ids_named(name) else None
        return other if other and self._usage_by_model.roots(other) else None

    def full_id(self, listed_id: str, name: str) -> str | None:
        """Returns what its workers give as `Model.id`, or None if that is unknown. With `for_id` it is the name."""
        candidates = self._registry.known(listed_id).full_id, name
        return next((each for each in candidates if model_id(pb.Model(id=each)) == listed_id), None)
