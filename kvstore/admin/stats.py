"""Stats and Misses."""

from dataclasses import asdict

from kvstore.engine.parts import Parts
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.text import format_size


def stats(parts: Parts, with_history: bool = False) -> pb.StatsResponse:
    stats, ram, counters = parts.activity.report(parts.shared is not None), parts.tiers.ram.usage(), parts.ssd_counters
    stats.ram.used_bytes, stats.ram.budget_bytes = ram.used_bytes, ram.budget_bytes
    stats.ram.records, stats.ram.evictions = ram.records, ram.evictions
    if ram.is_under_pressure:
        stats.ram.problem = f"held to {format_size(ram.allowed_bytes)} by memory pressure"
    stats.pinned_bytes = parts.pins.pinned_bytes
    stats.bytes_written, stats.bytes_saved_by_compression = counters.bytes_written, counters.bytes_saved_by_compression
    stats.ssd.evictions, stats.damaged = counters.evictions, counters.damaged
    stats.ssd.budget_bytes, stats.ssd.problem = parts.ssd_manager.budget_bytes or 0, parts.ssd_manager.problem or ""
    if ssd := parts.tiers.ssd:
        usage = ssd.usage()
        stats.ssd.used_bytes, stats.ssd.records = usage.used_bytes, usage.records
        stats.ssd.problem = parts.ssd_writer.problem or ""
        stats.bytes_written_today, stats.unwritten_bytes = usage.bytes_today, ram.queued_bytes
    if parts.shared:
        parts.shared.report(stats)
    parts.registry.report(stats, with_history)
    for model in parts.usage_by_model.models():
        totals, known = model.totals, parts.registry.known(model.id)
        stats.models.add(
            id=model.id,
            name=known.name or model.name,
            bytes=totals.bytes,
            tokens=totals.tokens,
            hits=totals.hits,
            last_used=parts.clock.unix_seconds(totals.used_at),
            **asdict(known.savings.in_all),
            today=pb.Savings(**asdict(known.savings.today())),
            engine=known.engine,
            names=dict.fromkeys([*known.names, model.name]),
            tokens_per_second=known.tokens_per_second,
        )
    return stats


def misses(parts: Parts) -> pb.MissesResponse:
    response = pb.MissesResponse(groups=parts.misses.groups())
    for group in response.groups:
        known = parts.registry.known(group.model_id)
        group.latest.model = known.name or group.latest.model
        group.tokenizers.extend(known.tokenizers)
    return response
