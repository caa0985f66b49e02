"""Sets and lists quotas."""

from kvstore.admin.names import ids_named, model_named
from kvstore.engine.disk_thread import Job
from kvstore.engine.parts import Parts
from kvstore.retention.quotas import Quota
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size


def _set(parts: Parts, name: str, num_bytes: int) -> Job[None]:
    names = {model_id: quota.name for model_id, quota in parts.quotas.by_id.items()}
    capped = [model_id for model_id, known_as in names.items() if name in (model_id, known_as)]
    # A model with a quota may have nothing stored, and is known by its quota alone.
    is_emptied = len(capped) == 1 and not ids_named(parts, name)
    model_id = capped[0] if is_emptied else model_named(parts, name)
    names |= {model.id: parts.registry.known(model.id).name or model.name for model in parts.usage_by_model.models()}
    parts.quotas.set(model_id, Quota(names.get(model_id, name), num_bytes))
    while parts.quota_enforcer.enforce():
        yield
    if ssd := parts.tiers.ssd:
        yield from ssd.give_back(0)


def quota(parts: Parts, request: pb.QuotaRequest) -> pb.QuotaResponse:
    if 0 < request.bytes < MIB:
        raise InvalidInput(f"a quota of {format_size(request.bytes)} is too small; did you leave out the unit?")
    if request.name:
        parts.ssd_manager.check_present()
        parts.disk_thread.submit_job(_set(parts, request.name, request.bytes)).result()
    response = pb.QuotaResponse()
    for model_id, (name, num_bytes) in parts.quotas.by_id.items():
        response.quotas.add(id=model_id, name=name, bytes=num_bytes, used_bytes=parts.usage_by_model.bytes_of(model_id))
    return response
