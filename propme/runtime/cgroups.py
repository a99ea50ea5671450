"""Read the CPU and memory limits that a container or batch scheduler sets through Linux cgroups (v1 or v2).

Slurm sets limits on an ancestor of the process's cgroup. loky and Dask read only the root cgroup or only the
process's own, so they miss those limits.
"""

from collections.abc import Iterator
from pathlib import Path

_PROC_CGROUP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def iter_memory_limits() -> Iterator[int]:
    """Yield each memory limit on this process, in bytes. cgroup v1 reports "unlimited" as a very large value."""
    for cgroup in _iter_cgroup_directories("memory"):
        for limit in _read_fields(cgroup, "memory.max") or _read_fields(cgroup, "memory.limit_in_bytes"):
            if limit != "max":
                yield int(limit)


def iter_cpu_limits() -> Iterator[int]:
    """Yield each CPU quota on this process, rounded down to whole cores (at least 1)."""
    for cgroup in _iter_cgroup_directories("cpu"):
        fields = _read_fields(cgroup, "cpu.max") or _read_fields(cgroup, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if fields and fields[0] not in ("max", "-1"):
            quota, period = map(int, fields)
            yield max(1, quota // period)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors. A container may expose only the root."""
    for line in _PROC_CGROUP_PATH.read_text().splitlines() if _PROC_CGROUP_PATH.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # cgroup v2 has one hierarchy for all controllers.
            hierarchy = _CGROUP_ROOT
        elif controller in controllers.split(","):
            hierarchy = _CGROUP_ROOT / controller
        else:
            continue
        cgroup = Path(name.lstrip("/"))
        yield from (hierarchy / directory for directory in (cgroup, *cgroup.parents))


def _read_fields(cgroup: Path, *file_names: str) -> list[str]:
    try:
        return [field for name in file_names for field in (cgroup / name).read_text().split()]
    except OSError:  # The limit file is absent or unreadable.
        return []
