"""Measure a device's free memory, place tensors on it, and recognize a failed allocation."""

import re

import psutil
import torch

from propme.runtime.cgroups import iter_memory_limits
from propme.runtime.parallel import get_usable_memory

_DEVICES_WITH_OWN_MEMORY = ("cuda", "xpu")
_WEIGHT_MEMORY_FRACTION = 0.9  # The rest of each device's free memory is left for batches.
# Only some of PyTorch's allocators raise torch.OutOfMemoryError.
_ALLOCATION_ERROR_PATTERN = re.compile("can(not|'t) allocate memory|out of memory|bad_alloc|ALLOC_FAILED", re.I)


def get_free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still allocate on `device`, within its cgroup and `ulimit -v`."""
    if device.type in _DEVICES_WITH_OWN_MEMORY:
        module = torch.get_device_module(device)
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))
    resident_bytes = psutil.Process().memory_info().rss
    cgroup_bytes = [limit - resident_bytes for limit in iter_memory_limits()]
    return max(0, min(psutil.virtual_memory().available, get_usable_memory(), *cgroup_bytes))


def get_placement_options(device: torch.device) -> dict[str, object]:
    """Return the options of `from_pretrained` that fill `device` first, then the CPU's memory, then the disk.

    An accelerator without an index stands for all accelerators of its type, in order.
    """
    if device.type not in ("cpu", *_DEVICES_WITH_OWN_MEMORY):
        return {"device_map": {"": device}}
    free_bytes: dict[int | str, int] = {}
    if device.type != "cpu":
        indices = range(torch.get_device_module(device).device_count()) if device.index is None else [device.index]
        free_bytes = {index: get_free_memory(torch.device(device.type, index)) for index in indices}
    free_bytes["cpu"] = get_free_memory(torch.device("cpu"))
    max_memory = {name: int(_WEIGHT_MEMORY_FRACTION * size) for name, size in free_bytes.items()}
    return {"device_map": "sequential", "max_memory": max_memory}


def upload_tensor(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return `tensor` on `device`. CUDA copies pageable memory at once, so it need not wait for the queued work."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` reports a failed allocation on any device."""
    has_allocation_message = isinstance(error, RuntimeError) and bool(_ALLOCATION_ERROR_PATTERN.search(str(error)))
    return has_allocation_message or isinstance(error, torch.OutOfMemoryError | MemoryError)
