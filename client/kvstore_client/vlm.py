"""mlx-vlm on the store. Importing this module imports mlx-vlm; docs/mlx-vlm.md describes it."""

from kvstore_client.engines import check_mlx_vlm

check_mlx_vlm()

from kvstore_client.adapters.apc_manager import StoreAPCManager  # noqa: E402

__all__ = ["StoreAPCManager"]
