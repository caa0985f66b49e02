"""The digest of a loaded model's weights, settings and code, kept up to date as those change."""

import hashlib
import logging
import threading
from typing import Any

import mlx.nn as nn
from mlx.utils import tree_flatten

from kvstore.wire.errors import InvalidInput
from kvstore_client.engines import MLX_LM, engine_of
from kvstore_client.identity import memos, packages, roots
from kvstore_client.identity.reach import Reach
from kvstore_client.identity.scratch import Scratch
from kvstore_client.identity.survey import Place, Survey
from kvstore_client.identity.watch import Watch
from kvstore_client.identity.weights import Weights
from kvstore_client.models.step_rules import StepRule, step_rule

log = logging.getLogger("kvstore_client")

_SETTINGS = "the model's settings"
_DRAWS = "it draws random numbers as it runs, as under dropout; call `model.eval()`"
_DROPOUTS = (nn.Dropout, nn.Dropout2d, nn.Dropout3d)


def _hash(*values: Any) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


class Reading:
    """Follows a model's code once, and then tells quickly whether anything has changed since.

    `restless` are the members that change at every step, and so do not count.
    """

    def __init__(self, model: Any, restless: set[Place], weights: Weights | None) -> None:
        self._model, self.restless, self.scratch = model, restless, Scratch()
        while True:  # Which attributes are scratch is known only from the code that is reached.
            survey, found = Survey(restless, self.scratch.test_for, weights), Scratch(self.scratch)
            self._root = survey.record(model)
            self.reach = Reach(survey, restless, self.scratch, roots.ENTRY_NAMES, found)
            self.reach.follow(roots.entry_functions(model))
            self.modules = [each for each in survey.met if isinstance(each, nn.Module)]
            survey.finish()
            weights = survey.weights
            if self.scratch.covers(found):
                break
            self.scratch = found
        self.has_custom_code = any(packages.is_custom(each.module) for each in self.reach.namespaces.values())
        self.doubts: dict[str, str] = {}
        """Those of its parts that only this process has."""
        self._watch = Watch(self.reach)
        self.weights = weights
        self._last = self._survey_again()

    def new_survey(self) -> Survey:
        """Returns an empty survey that leaves out what this reading does, and reads no array again."""
        return Survey(self.restless, self.scratch.test_for, self.weights)

    def _survey_again(self) -> tuple[Survey, dict[Place, Any]]:
        survey = self.new_survey()
        survey.record(self._model)
        data = self._watch.record_data(survey)
        survey.finish()
        self.weights = survey.weights
        return survey, data

    def changes(self) -> set[Place] | None:
        """Returns None if all is as it was. Otherwise the members that differ, as far as their objects are the same."""
        (before, old), (now, new) = self._last, self._survey_again()
        rebound = self._watch.rebound()
        if not rebound and now.objects == before.objects and new == old and not self._watch.has_new_names():
            return None
        return rebound | now.differences(before) | {place for place in new if new[place] != old[place]}

    def parts(self) -> dict[str, str]:
        """Returns a digest of each thing that the model's rows depend on, by a name that people can read."""
        reach, engine = self.reach, engine_of(self._model)
        parts = reach.digests()
        self.doubts = memos.doubts(reach, parts)
        parts |= self.doubts
        if reach.is_incomplete:
            parts[f"the version of {engine}"] = packages.release_with_edits(engine)
        return parts | {_SETTINGS: reach.survey.digest(self._root, reach.label)}


class ModelDigest:
    """Computes the digest of one model's weights, settings and code, and keeps it up to date. Threads may share it.

    Some models rewrite their own attributes as they run. What a first step sets up, such as a weight in
    another type, counts as it is after that step. What changes at every step, such as a counter, does not count.
    """

    def __init__(self, model: Any) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidInput(f"for_model takes a loaded MLX model, not a {type(model).__name__}; or use for_id")
        self.model = model
        self._lock = threading.Lock()
        self._read_model(None)

    def _read_model(self, weights: Weights | None) -> None:
        model = self.model
        # A step of mlx-vlm's can read experts from disk, and its own code neither counts steps nor draws.
        reading = None if engine_of(model) == MLX_LM else Reading(model, set(), weights)
        draws = False
        if reading is None or reading.has_custom_code or any(module.training for module in reading.modules):
            reading, draws = self._read_between_steps(reading.weights if reading else weights)
        # A trace does not go through the vision side.
        draws |= any(isinstance(each, _DROPOUTS) and each.training and each._p_1 < 1 for each in reading.modules)
        self.step_rule = StepRule(unstorable=_DRAWS) if draws else step_rule(model)
        self.parts = reading.parts()
        self.value = _hash(sorted(self.parts.items()))
        reading.modules.clear()
        self.reading = reading

    def _read_between_steps(self, weights: Weights | None) -> tuple[Reading, bool]:
        """Returns a reading without what changes at every step, and whether the steps draw random numbers."""
        first = roots.trace_a_turn(self.model, 2)
        reading = Reading(self.model, set(), weights)
        second = roots.trace_a_turn(self.model, 3)
        if (restless := reading.changes()) is not None:
            reading = Reading(self.model, restless, reading.weights)
        return reading, second.from_mlx or (reading.has_custom_code and first.from_python and second.from_python)

    def of_weights(self) -> str:
        """Returns a digest of the parameters alone, which stays the same when the code changes."""
        with self._lock:
            weights = Weights(self.reading.weights)
            found = [weights.of(array) for array in dict(tree_flatten(self.model.parameters())).values()]
            weights.hash_new()
        return _hash(sorted((weight.kind, weight.hashes) for weight in found))

    def current(self) -> str:
        """Checks the model for changes, and returns its digest.

        Only arrays that have been replaced or written to are read again.
        """
        with self._lock:
            if (changes := self.reading.changes()) is not None:
                before = self.value
                self._read_model(self.reading.weights)
                if self.value != before:
                    log.info("the model has changed: %s", ", ".join(sorted({name for _, name in changes})[:5]))
            return self.value
