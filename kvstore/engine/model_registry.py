"""What workers have said of their models, and what the store has saved them. It outlasts restarts and evictions."""

import logging
import math
import threading
import time
from dataclasses import asdict, astuple, dataclass, field, replace
from typing import Any

from kvstore.engine.model_ids import ModelIds
from kvstore.engine.savings import Savings, Tally
from kvstore.format.interfaces import Metadata
from kvstore.format.records import model_id
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput

log = logging.getLogger(__name__)

_MAX_MODELS = 500
_MAX_NAMES = 8
_MAX_MINUTES = 720
_SAVE_SECONDS = 60.0
_MOST_IN_A_REPORT = 2**40


@dataclass(frozen=True)
class _Prefill:
    tokens: int = 0
    seconds: float = 0.0

    def __add__(self, other: "_Prefill | pb.ReportRequest.Prefill") -> "_Prefill":
        return _Prefill(self.tokens + other.tokens, self.seconds + other.seconds)


@dataclass(frozen=True)
class KnownModel:
    """Describes a model by what its workers have reported: names, engine, tokenizer, speed and savings."""

    full_id: str = ""
    """`Model.id`. Records hold only its digest, with which no salt can be recognized."""
    names: tuple[str, ...] = ()
    """Those that people gave, oldest first."""
    engine: str = ""
    tokenizer: str = ""
    savings: Tally = field(default_factory=Tally)
    early: _Prefill = field(default_factory=_Prefill)
    late: _Prefill = field(default_factory=_Prefill)
    unpriced: Savings = field(default_factory=Savings)
    """Reuse from before its speed was known. Its seconds are those spent on restoring, negated."""
    guessed_name: str = ""
    """From its architecture and size, so unrelated models can share it."""

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def tokenizers(self) -> list[str]:
        """Returns the places where its tokenizer may be. A model's name is often its folder or its repository."""
        return [place for place in dict.fromkeys((self.tokenizer, *self.names)) if place]

    @property
    def tokens_per_second(self) -> float:
        """Returns its prefill speed, or 0 if that is unknown.

        It prefers the speed at the start of a prompt, which is the highest, so that no saving is overstated.
        """
        prefill = self.early if self.early.seconds else self.late
        return prefill.tokens / prefill.seconds if prefill.seconds else 0.0

    def with_names(self, *names: str) -> "KnownModel":
        """Returns a copy with those names added. The first stays for good, and so do the latest few."""
        every = list(dict.fromkeys([*self.names, *names]))
        return replace(self, names=(*every[:1], *every[1:][1 - _MAX_NAMES :]))

    def followed_by(self, later: "KnownModel") -> "KnownModel":
        """Returns this merged with later reports: figures add up, and the later descriptions win."""
        return KnownModel(
            self.full_id,
            self.names,
            later.engine or self.engine,
            later.tokenizer or self.tokenizer,
            self.savings + later.savings,
            self.early + later.early,
            self.late + later.late,
            self.unpriced + later.unpriced,
            later.guessed_name or self.guessed_name,
        ).with_names(*later.names)

    @classmethod
    def load(cls, dumped: Any) -> "KnownModel":
        """Rebuilds one from the tuple that the registry saved."""
        full_id, names, engine, tokenizer, savings, early, late, unpriced, guessed_name = dumped
        figures = Tally.load(savings), _Prefill(*early), _Prefill(*late), Savings(*unpriced)
        return cls(full_id, tuple(names), engine, tokenizer, *figures, guessed_name)


class ModelRegistry:
    """Keeps what is known of each model, and the savings in all.

    `_lock` guards the tables, and no other is taken under it. Only the disk thread attaches and saves.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.ids = ModelIds()
        self._since = time.time()
        self._savings = Tally()
        self._minutes: dict[int, Savings] = {}
        self._models: dict[str, KnownModel] = {}
        """By the id that listings show; the latest to change last."""
        self._metadata: Metadata | None = None
        self._has_loaded = self._has_changed = False
        self._save_at = time.monotonic() + _SAVE_SECONDS

    # ---- Reading ----

    def known(self, listed_id: str) -> KnownModel:
        """Returns what is known of a model, which is empty for one that was never seen."""
        return self._models.get(listed_id) or KnownModel()

    def namesakes(self, model: pb.Model) -> list[KnownModel]:
        """Returns the other models that have one of its names, latest first.

        A guessed name counts only across engines.
        """
        names = {model.name, *self.known(model_id(model)).names}
        with self._lock:
            others = [known for known in reversed(self._models.values()) if known.full_id != model.id]
        return [
            known
            for known in others
            if names.intersection(known.names)
            or (model.is_name_guessed and known.guessed_name == model.name and known.engine != model.engine)
        ]

    def report(self, stats: pb.StatsResponse, with_history: bool) -> None:
        """Adds the savings in all and today to the stats, and `with_history` those of each minute."""
        with self._lock:
            tally, minutes = self._savings, sorted(self._minutes.items()) if with_history else []
        stats.MergeFrom(pb.StatsResponse(**asdict(tally.in_all), today=asdict(tally.today())))
        stats.counted_since = self._since
        for minute, savings in minutes:
            stats.history.add(time=minute * 60, savings=asdict(savings))

    # ---- Counting ----

    def _set(self, listed_id: str, known: KnownModel) -> None:
        self._models.pop(listed_id, None)
        self._models[listed_id], self._has_changed = known, True
        if len(self._models) > _MAX_MODELS:
            del self._models[next(iter(self._models))]

    def note_model(self, model: pb.Model) -> None:
        """Records the id, name, engine and tokenizer that a worker gives for its model."""
        listed_id = model_id(model)
        with self._lock:
            old = self.known(listed_id)
            new = replace(
                old, full_id=model.id, engine=model.engine or old.engine, tokenizer=model.tokenizer or old.tokenizer
            )
            if model.is_name_guessed:
                new = replace(new, guessed_name=model.name)
            elif model.name:
                new = new.with_names(model.name)
            if new != old:
                self._set(listed_id, new)

    def count(self, model: pb.Model, asked: int, reused: int, restore_seconds: float) -> None:
        """Adds tokens asked and reused to the savings, with the time that this saved at the model's speed."""
        listed_id, minute = model_id(model), int(time.time() // 60)
        with self._lock:
            known, seconds = self.known(listed_id), 0.0
            unpriced = known.unpriced + Savings(0, reused, -restore_seconds if reused else 0)
            if speed := known.tokens_per_second:
                seconds, unpriced = max(unpriced.tokens_reused / speed + unpriced.seconds_saved, 0), Savings()
            savings = Savings(asked, reused, seconds)
            self._set(listed_id, replace(known, savings=known.savings + Tally.of_now(savings), unpriced=unpriced))
            self._savings += Tally.of_now(savings)
            self._add_to_minute(minute, savings)

    def _add_to_minute(self, minute: int, savings: Savings) -> None:
        self._minutes[minute] = self._minutes.get(minute, Savings()) + savings
        if len(self._minutes) > _MAX_MINUTES:
            del self._minutes[next(iter(self._minutes))]

    def take_report(self, report: pb.ReportRequest) -> None:
        """Adds a worker's own sums and prefill times. Raises InvalidInput for figures out of range."""
        early, late = report.early, report.late
        numbers = (report.tokens_asked, report.tokens_reused, report.tokens_live, early.tokens, late.tokens)
        times = (report.restore_seconds, early.seconds, late.seconds)
        if not all(math.isfinite(each) and 0 <= each <= _MOST_IN_A_REPORT for each in (*numbers, *times)):
            raise InvalidInput("a report's counts and times must be from 0 to 2**40")
        self.note_model(report.model)
        listed_id = model_id(report.model)
        with self._lock:
            known = self.known(listed_id)
            self._set(listed_id, replace(known, early=known.early + early, late=known.late + late))
        self.count(report.model, report.tokens_asked, report.tokens_reused, report.restore_seconds)

    # ---- Keeping it ----

    def attach(self, metadata: Metadata | None) -> None:
        """Sets where the figures are saved.

        The first store to be opened adds its figures to what has been counted without one.
        """
        self._metadata = metadata
        if metadata is None:
            return
        self.ids.load(metadata.read_metadata("ids"))
        stored = None if self._has_loaded else metadata.read_metadata("register")
        with self._lock:
            self._has_changed |= self._has_loaded
            self._has_loaded = True
            if stored:
                self._load(*stored)

    def _load(self, since: float, savings: Any, minutes: Any, models: Any) -> None:
        self._since, self._savings = since, Tally.load(savings) + self._savings
        newer_minutes, self._minutes = self._minutes, {minute: Savings(*each) for minute, each in minutes}
        for minute, each in newer_minutes.items():
            self._add_to_minute(minute, each)
        newer_models, self._models = self._models, {listed_id: KnownModel.load(each) for listed_id, each in models}
        for listed_id, newer in newer_models.items():
            older = self._models.get(listed_id)
            self._set(listed_id, older.followed_by(newer) if older else newer)

    def take_turn_to_save(self) -> bool:
        """Returns True at most once a minute, and only after a change."""
        is_due = (self._has_changed or self.ids.has_changed) and time.monotonic() >= self._save_at
        if is_due:
            self._save_at = time.monotonic() + _SAVE_SECONDS
        return is_due

    def save(self) -> None:
        """Writes the figures if they have changed. After a failure the next call tries again."""
        if self._metadata and self.ids.has_changed:
            try:
                self._metadata.write_metadata("ids", self.ids.dump())
            except OSError as error:
                log.debug("could not save the models' ids: %s", error)
                self.ids.has_changed = True
        if not (self._metadata and self._has_changed):
            return
        with self._lock:
            self._has_changed = False
            savings, minutes, models = self._savings, list(self._minutes.items()), list(self._models.items())
        tables = [[[key, astuple(value)] for key, value in table] for table in (minutes, models)]
        try:
            self._metadata.write_metadata("register", [self._since, savings.dump(), *tables])
        except OSError as error:
            log.debug("could not save the figures: %s", error)
            self._has_changed = True
