"""The stats as Prometheus metrics."""

from collections.abc import Callable, Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.addresses import TcpAddress
from kvstore.wire.errors import InvalidInput

_SAVINGS = {
    "tokens_asked": "Tokens in all prompts",
    "tokens_reused": "Tokens that did not have to be computed",
    "seconds_saved": "Time that computing them would have taken, less that of restoring them",
}
_COUNTERS = _SAVINGS | {
    "tokens_ahead": "Tokens that idle servers computed ahead",
    "tokens_ahead_used": "Those of them that a request then reused",
    "gets": "Gets answered",
    "puts": "Puts answered",
    "bytes_received": "Payload bytes that clients sent",
    "bytes_written": "Payload bytes written to the SSD",
    "bytes_saved_by_dedup": "Payload bytes that puts did not have to send",
    "bytes_saved_by_compression": "Payload bytes that compression kept off the SSD",
    "damaged": "Times that damage was found",
}
_GAUGES = {
    "bytes_written_today": "Payload bytes written to the SSD since midnight",
    "unwritten_bytes": "Bytes queued for the SSD",
    "pinned_bytes": "Bytes pinned",
    "restore_p50_seconds": "Median time of the last 1,024 hits",
    "restore_p99_seconds": "99th percentile of the time of the last 1,024 hits",
    "uptime_seconds": "Time since the daemon started",
}


def _labelled(family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family


class _StatsCollector(Collector):
    """Turns the stats into metrics at each scrape.

    Models appear by id alone: the port has no token, and names come from clients.
    """

    def __init__(self, read_stats: Callable[[], pb.StatsResponse]) -> None:
        self._read_stats = read_stats

    def collect(self) -> Iterator[Metric]:
        stats = self._read_stats()
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"kvstore_{name}", text, getattr(stats, name))
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"kvstore_{name}", text, getattr(stats, name))
        tiers = {"ram": stats.ram, "ssd": stats.ssd}
        for name, text in (("used_bytes", "Fill"), ("budget_bytes", "Budget"), ("records", "Records")):
            family = GaugeMetricFamily(f"kvstore_{name}", f"{text} of each tier", labels=["tier"])
            yield _labelled(family, {tier: getattr(fill, name) for tier, fill in tiers.items()})
        evictions = CounterMetricFamily("kvstore_evictions", "Records evicted for room", labels=["tier"])
        yield _labelled(evictions, {tier: fill.evictions for tier, fill in tiers.items()})
        served = {tier: fill.tokens_served for tier, fill in tiers.items()} | {"live": stats.tokens_served_live}
        problems = {tier: int(bool(fill.problem)) for tier, fill in tiers.items()}
        if stats.HasField("shared"):
            shared = stats.shared
            served["shared"], problems["shared"] = shared.tokens_served, int(bool(shared.problem))
            yield CounterMetricFamily("kvstore_shared_errors", "Failed requests to the bucket", shared.errors)
            yield GaugeMetricFamily("kvstore_shared_pending_uploads", "Puts to upload", shared.pending_uploads)
        yield _labelled(CounterMetricFamily("kvstore_tokens_served", "Tokens restored", labels=["tier"]), served)
        yield _labelled(GaugeMetricFamily("kvstore_problem", "1 if a tier is impaired", labels=["tier"]), problems)
        yield _labelled(CounterMetricFamily("kvstore_misses", "Misses", labels=["reason"]), dict(stats.misses))
        sizes = GaugeMetricFamily("kvstore_model_bytes", "Bytes stored, before compression", labels=["model"])
        yield _labelled(sizes, {model.id: model.bytes for model in stats.models})
        for name, text in _SAVINGS.items():
            yield GaugeMetricFamily(f"kvstore_{name}_today", f"{text}, since midnight", getattr(stats.today, name))
            in_all = CounterMetricFamily(f"kvstore_model_{name}", text, labels=["model"])
            yield _labelled(in_all, {model.id: getattr(model, name) for model in stats.models})
            today = GaugeMetricFamily(f"kvstore_model_{name}_today", f"{text}, since midnight", labels=["model"])
            yield _labelled(today, {model.id: getattr(model.today, name) for model in stats.models})


def serve_metrics(read_stats: Callable[[], pb.StatsResponse], address: TcpAddress) -> None:
    """Starts Prometheus's HTTP server on a thread. Raises InvalidInput if the address cannot be had."""
    registry = CollectorRegistry()
    registry.register(_StatsCollector(read_stats))
    try:
        start_http_server(address.port, address.host, registry)
    except OSError as error:
        raise InvalidInput(f"cannot serve metrics on {address}: {error.strerror}") from error
