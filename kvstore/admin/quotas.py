"""Sets and lists quotas."""

from kvstore.admin.names import ModelNames
from kvstore.engine.disk_thread import DiskThread, Job
from kvstore.engine.model_registry import ModelRegistry
from kvstore.engine.quota_enforcer import QuotaEnforcer
from kvstore.engine.ssd_manager import SsdManager
from kvstore.engine.tiers import LocalTiers
from kvstore.engine.usage_by_model import UsageByModel
from kvstore.retention.quotas import Quota, Quotas
from kvstore.v1 import kvstore_pb2 as pb
from kvstore.wire.errors import InvalidInput
from kvstore.wire.limits import MIB
from kvstore.wire.text import format_size


class QuotaSetter:
    """Sets a model's quota, and evicts down to it before it answers."""

    def __init__(
        self,
        *,
        quotas: Quotas,
        quota_enforcer: QuotaEnforcer,
        model_names: ModelNames,
        usage_by_model: UsageByModel,
        registry: ModelRegistry,
        tiers: LocalTiers,
        ssd_manager: SsdManager,
        disk_thread: DiskThread,
    ) -> None:
        self._quotas = quotas
        self._quota_enforcer = quota_enforcer
        self._model_names = model_names
        self._usage_by_model = usage_by_model
        self._registry = registry
        self._tiers = tiers
        self._ssd_manager = ssd_manager
        self._disk_thread = disk_thread

    def _set(self, name: str, num_bytes: int) -> Job[None]:
        names = {model_id: quota.name for model_id, quota in self._quotas.by_id.items()}
        capped = [model_id for model_id, known_as in names.items() if name in (model_id, known_as)]
        # A model with a quota may have nothing stored, and is known by its quota alone.
        is_emptied = len(capped) == 1 and not self._model_names.ids_named(name)
        model_id = capped[0] if is_emptied else self._model_names.model_named(name)
        names |= {
            model.id: self._registry.known(model.id).name or model.name for model in self._usage_by_model.models()
        }
        self._quotas.set(model_id, Quota(names.get(model_id, name), num_bytes))
        while self._quota_enforcer.enforce(awaits_writes=False):
            yield
        if ssd := self._tiers.ssd:
            yield from ssd.give_back(0)

    def quota(self, request: pb.QuotaRequest) -> pb.QuotaResponse:
        """Sets or lifts the quota of the model that the request names, if any, and returns all quotas."""
        if 0 < request.bytes < MIB:
            raise InvalidInput(f"a quota of {format_size(request.bytes)} is too small; did you leave out the unit?")
        if request.name:
            self._ssd_manager.check_present()
            self._disk_thread.await_writes()
            self._disk_thread.submit_job(self._set(request.name, request.bytes)).result()
        response = pb.QuotaResponse()
        for model_id, (name, num_bytes) in self._quotas.by_id.items():
            response.quotas.add(
                id=model_id, name=name, bytes=num_bytes, used_bytes=self._usage_by_model.bytes_of(model_id)
            )
        return response
