"""Tests of full disks, crash durability, and resource limits set by a shell or a batch scheduler."""

import importlib
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import corpora
import numba
import pytest
from helpers import ROOT, build_trace_flags, get_script_error, run_script, run_script_unchecked
from process_helpers import get_full_disk_error, run_forked

import propme
from propme.runtime import cgroups, fs, parallel

MIB = 1 << 20
NO_LIMIT = "9223372036854771712"


def limit_resource(resource_id, size):
    return {"preexec_fn": lambda: resource.setrlimit(resource_id, (size, size))}


@pytest.fixture
def disk_events(monkeypatch):
    """A chronological list of ("sync", inode) events for fsync and ("rename", path, inode) events for renames."""
    events, fsync, replace = [], os.fsync, Path.replace

    def record_fsync(descriptor):
        events.append(("sync", os.fstat(descriptor).st_ino))
        fsync(descriptor)

    def record_replace(path, target):
        events.append(("rename", target, path.stat().st_ino))
        return replace(path, target)

    monkeypatch.setattr(os, "fsync", record_fsync)
    monkeypatch.setattr(Path, "replace", record_replace)
    return events


def test_write_json_fsyncs_before_rename_unless_scratch(tmp_path, disk_events):
    path = tmp_path / "a.json"
    fs.write_json(path, 1)
    inode = path.stat().st_ino
    lock_event, *output_events = disk_events
    assert lock_event[1].name == "lock"
    assert output_events == [("sync", inode), ("rename", path, inode), ("sync", tmp_path.stat().st_ino)]
    disk_events.clear()
    fs.write_json(path, 2, scratch=True)
    assert disk_events == [("rename", path, path.stat().st_ino)]


def test_index_files_are_synced_before_manifest(tmp_path, byte_level, disk_events):
    directory = corpora.build_test_index(["one two", "three"], tmp_path, byte_level, shards=2).directories[0]
    rename_indices = {path: disk_events.index(("rename", path, path.stat().st_ino)) for path in directory.iterdir()}
    assert len(rename_indices) == 16
    for path, event_index in rename_indices.items():
        assert ("sync", path.stat().st_ino) in disk_events[:event_index]
    *_, penultimate, last = sorted(rename_indices.values())
    assert last == rename_indices[directory / "manifest.json"]
    assert ("sync", directory.stat().st_ino) in disk_events[penultimate:last]


def test_full_disk_error_names_output_path(tmp_path, mixed_index):
    output = tmp_path / "unigrams.json"
    flags = ["--index-dir", mixed_index, "--output-path", output]
    assert get_full_disk_error(1000, "compute_unigrams", *flags) == f"error: File too large: {output}"


@pytest.fixture(scope="module")
def loaded_compiler():
    """Initialize numba's compiler in this process, so that each forked process need not."""
    numba.njit(lambda value: value + 1)(1)


def run_kernel_program(source, directory, max_file_size=resource.RLIM_INFINITY):
    """Run `source` in a new process that imports `propme` modules from `directory` too, and return what it prints."""

    def run_program():
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
        propme.__path__.append(str(directory))
        sys.stdout, sys.dont_write_bytecode = sys.stderr, True
        numba.config.CACHE_DIR = str(directory / "cache")
        exec(source, {})

    result = run_forked(run_program, [])
    assert result.returncode == 0
    return result.stderr.split()


def test_kernel_runs_with_full_or_corrupt_cache(tmp_path, loaded_compiler):
    def add_to_one(term, **options):
        source = f"from propme.runtime.jit import kernel\n@kernel\ndef add(a): return a + {term}"
        (tmp_path / "adding.py").write_text(source)
        return run_kernel_program("from propme.adding import add; print(add(1))", tmp_path, **options)

    assert add_to_one(1) == ["2"]
    (cache_index,) = tmp_path.glob("cache/**/*.nbi")
    cache_index.write_bytes(b"")
    assert add_to_one(1) == ["2"]
    # The limit fits the cache index but not the new machine code. The stale code must not run.
    assert add_to_one(10, max_file_size=cache_index.stat().st_size + 200) == ["11"]
    assert add_to_one(10) == ["11"]


def test_declared_kernels_are_compiled_by_workers_and_loaded_by_parent(tmp_path, loaded_compiler):
    for name in ("first", "second"):
        imports = "from propme.runtime.array_types import Int64Array\nfrom propme.runtime.jit import kernel\n"
        (tmp_path / f"{name}.py").write_text(f"{imports}@kernel\ndef get_item(a: Int64Array, i: int): return a[i]")
    program = """
import numpy
from propme.runtime import jit, precompile
jit.DECLARED_KERNELS.clear()
precompile.get_usable_cpu_count = lambda: 2
from propme import first, second
precompile.load_declared_kernels(None)
kernels = first.get_item, second.get_item
print("", *(f"{k(numpy.arange(5), 3)},{len(k.stats.cache_hits)},{len(k.signatures)}" for k in kernels))
"""
    first_output, second_output = (run_kernel_program(program, tmp_path) for _ in range(2))
    assert (first_output[0], first_output[-2:]) == ("Compiling", ["3,1,1"] * 2)
    assert second_output == ["3,1,1"] * 2


def test_every_kernel_has_a_cache():
    paths = [path for path in (ROOT / "propme").rglob("*.py") if "\n@kernel\n" in path.read_text()]
    for path in paths:
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in re.findall(r"@kernel\ndef (\w+)", path.read_text()):
            assert getattr(module, name).stats.cache_path, (path, name)
    assert paths


def test_kernel_recompiles_when_import_changes(tmp_path, loaded_compiler):
    kernel = "from propme.runtime.jit import kernel\nfrom propme.{} import {}\n@kernel\ndef {}\n"
    (tmp_path / "inner.py").write_text(kernel.format("terms", "TERM", "add(a): return a + TERM"))
    (tmp_path / "outer.py").write_text(kernel.format("inner", "add", "twice(a): return add(add(a))"))
    program = "from propme.outer import twice; print(twice(0), len(twice.stats.cache_hits))"

    def run_program(term):
        (tmp_path / "terms.py").write_text(f"TERM = {term}")
        return run_kernel_program(program, tmp_path)

    assert [run_program(1), run_program(1), run_program(5)] == [["2", "0"], ["2", "1"], ["10", "0"]]


@pytest.mark.parametrize("size", [60 * MIB, 200 * MIB, 450 * MIB])
def test_trace_reports_insufficient_address_space(tmp_path, mixed_index, mixed_generations, size):
    flags = build_trace_flags(mixed_index, mixed_generations, tmp_path)
    result = run_script_unchecked("simple_trace", *flags, subprocess_options=limit_resource(resource.RLIMIT_AS, size))
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert line.startswith("error: out of address space: `ulimit -v`")


def test_address_space_limit_rejects_only_large_index(tmp_path, mixed_index, mixed_generations):
    limit = limit_resource(resource.RLIMIT_AS, 1500 * MIB)
    flags = build_trace_flags(mixed_index, mixed_generations, tmp_path)
    run_script("simple_trace", *flags, "--num-workers", 2, subprocess_options=limit)
    large_index = shutil.copytree(mixed_index, tmp_path / "large")
    (large_index / "manifest.json").unlink()
    os.truncate(large_index / "table.0", 2000 * MIB)
    assert "`ulimit -v` allows 1.46 GiB" in get_script_error(
        "verify_index", "--index-dir", large_index, subprocess_options=limit
    )


def test_memory_error_in_thread_exits_command():
    program = """
import threading
from propme.cli import run_main
def main():
    threading.Thread(target=bytearray, args=[4 << 30]).start()
    threading.Event().wait()
run_main(main)
"""
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 60}
    result = subprocess.run(
        [sys.executable, "-c", program], **options, **limit_resource(resource.RLIMIT_AS, 2000 * MIB)
    )
    (line,) = result.stderr.splitlines()
    assert (result.returncode, line.split(":")[1]) == (1, " out of address space")


JOB_CGROUP = "slurm/uid_1000/job_42"
CGROUP_LAYOUTS = {
    "Slurm, version 1": (
        f"9:name=systemd:/system.slice\n4:memory:/{JOB_CGROUP}/step_0/task_0\n2:cpu,cpuacct:/{JOB_CGROUP}\n0::/\n",
        {
            "memory/memory.limit_in_bytes": NO_LIMIT,
            f"memory/{JOB_CGROUP}/memory.limit_in_bytes": 64 * MIB,
            f"memory/{JOB_CGROUP}/step_0/task_0/memory.limit_in_bytes": NO_LIMIT,
            "memory/slurm/uid_1000/job_43/memory.limit_in_bytes": MIB,
            "cpu/cpu.cfs_quota_us": -1,
            "cpu/cpu.cfs_period_us": 100_000,
            f"cpu/{JOB_CGROUP}/cpu.cfs_quota_us": 300_000,
            f"cpu/{JOB_CGROUP}/cpu.cfs_period_us": 100_000,
        },
    ),
    "Slurm, version 2": (
        f"0::/{JOB_CGROUP}/step_0\n",
        {
            f"{JOB_CGROUP}/memory.max": 64 * MIB,
            f"{JOB_CGROUP}/cpu.max": "300000 100000",
            f"{JOB_CGROUP}/step_0/memory.max": "max",
            f"{JOB_CGROUP}/step_0/cpu.max": "max 100000",
        },
    ),
    "container with only its own cgroup": (
        "4:memory:/docker/a:b\n2:cpuacct,cpu:/docker/a:b\n",
        {"memory/memory.limit_in_bytes": 64 * MIB, "cpu/cpu.cfs_quota_us": 350_000, "cpu/cpu.cfs_period_us": 100_000},
    ),
}


@pytest.mark.parametrize("cgroup_layout", CGROUP_LAYOUTS)
def test_cgroup_limits_bound_memory_and_cores(tmp_path, monkeypatch, cgroup_layout):
    memberships, limits = CGROUP_LAYOUTS[cgroup_layout]
    for name, value in {"memberships": memberships.strip(), **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(cgroups, "_PROC_CGROUP_PATH", tmp_path / "memberships")
    monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(128))
    assert (parallel.get_usable_memory(), parallel.get_usable_cpu_count()) == (64 * MIB, 3)
