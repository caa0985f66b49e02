"""Stats and Misses."""

from dataclasses import asdict

from kvstore.engine.activity import Activity
from kvstore.engine.misses import Misses
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.ssd_writer import SsdWriter
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.format.clock import Clock
from kvstore.retention.pins import Pins
from kvstore.shared.tier import SharedTier
from kvstore.ssd.files import SsdCounters
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.text import format_size


def stats(
    with_history: bool = False,
    *,
    tiers: LocalTiers,
    shared: SharedTier | None,
    activity: Activity,
    counters: SsdCounters,
    pins: Pins,
    ssd_manager: SsdManager,
    ssd_writer: SsdWriter,
    registry: ModelRegistry,
    usage_by_model: UsageByModel,
    clock: Clock,
) -> pb.StatsResponse:
    """Gathers the figures of every tier and model. `with_history` adds the savings minute by minute."""
    stats, ram = activity.report(shared is not None), tiers.ram.usage()
    stats.ram.used_bytes, stats.ram.budget_bytes = ram.used_bytes, ram.budget_bytes
    stats.ram.records, stats.ram.evictions = ram.records, ram.evictions
    if ram.is_under_pressure:
        stats.ram.problem = f"held to {format_size(ram.allowed_bytes)} by memory pressure"
    stats.pinned_bytes = pins.pinned_bytes
    stats.bytes_written, stats.bytes_saved_by_compression = counters.bytes_written, counters.bytes_saved_by_compression
    stats.ssd.evictions, stats.damaged = counters.evictions, counters.damaged
    stats.ssd.budget_bytes, stats.ssd.problem = ssd_manager.budget_bytes, ssd_manager.problem or ""
    if ssd := tiers.ssd:
        usage = ssd.usage()
        stats.ssd.used_bytes, stats.ssd.records = usage.used_bytes, usage.records
        stats.ssd.problem, stats.ssd.budget_reason = ssd_writer.problem or "", ssd.budget_reason
        stats.bytes_written_today, stats.unwritten_bytes = usage.bytes_today, ram.queued_bytes
    if shared:
        shared.report(stats)
    registry.report(stats, with_history)
    for model in usage_by_model.models():
        totals, known = model.totals, registry.known(model.id)
        stats.models.add(
            id=model.id,
            name=known.name or model.name,
            bytes=totals.bytes,
            tokens=totals.tokens,
            hits=totals.hits,
            last_used=clock.unix_seconds(totals.used_at),
            **asdict(known.savings.in_all),
            today=pb.Savings(**asdict(known.savings.today())),
            engine=known.engine,
            names=dict.fromkeys([*known.names, model.name]),
            tokens_per_second=known.tokens_per_second,
        )
    return stats


def list_misses(misses: Misses, registry: ModelRegistry) -> pb.MissesResponse:
    """Returns the latest groups of misses, each with its model's name and tokenizers."""
    response = pb.MissesResponse(groups=misses.groups(), erased=misses.num_erased)
    for group in response.groups:
        known = registry.known(group.model_id)
        group.latest.model = known.name or group.latest.model
        group.tokenizers.extend(known.tokenizers)
    return response
