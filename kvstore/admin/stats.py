"""Stats."""

from kvstore.engine.parts import Parts
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.text import format_size


def stats(parts: Parts) -> pb.StatsResponse:
    stats, ram, counters = parts.activity.report(parts.shared is not None), parts.tiers.ram.usage(), parts.ssd_counters
    stats.ram.used_bytes, stats.ram.budget_bytes = ram.used_bytes, ram.budget_bytes
    stats.ram.records, stats.ram.evictions = ram.records, ram.evictions
    if ram.is_under_pressure:
        stats.ram.problem = f"held to {format_size(ram.allowed_bytes)} by memory pressure"
    stats.pinned_bytes = parts.pins.pinned_bytes
    stats.bytes_written, stats.bytes_saved_by_compression = counters.bytes_written, counters.bytes_saved_by_compression
    stats.ssd.evictions, stats.damaged = counters.evictions, counters.damaged
    stats.ssd.budget_bytes, stats.ssd.problem = parts.disk.budget_bytes or 0, parts.disk.problem or ""
    if ssd := parts.tiers.ssd:
        usage = ssd.usage()
        stats.ssd.used_bytes, stats.ssd.records = usage.used_bytes, usage.records
        stats.ssd.problem = parts.behind.problem or ""
        stats.bytes_written_today, stats.unwritten_bytes = usage.bytes_today, ram.queued_bytes
    if parts.shared:
        parts.shared.report(stats)
    for model in parts.ledger.models():
        totals = model.totals
        stats.models.add(
            id=model.id,
            name=model.name,
            bytes=totals.bytes,
            tokens=totals.tokens,
            hits=totals.hits,
            last_used=parts.clock.unix_seconds(totals.used_at),
        )
    return stats
