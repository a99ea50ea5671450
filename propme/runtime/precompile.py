"""Load kernels before their first call, compiling those that are not cached in parallel."""

import importlib

from propme.runtime.jit import DECLARED_KERNELS, load_kernel, needs_compilation
from propme.runtime.parallel import WorkerPool, get_usable_cpu_count
from propme.runtime.terminal import create_progress_bar

_MAX_WORKERS = 8  # Each takes about 250 MB, and more would wait for the slowest module.


def load_declared_kernels(worker_count: int | None) -> None:
    """Load every kernel of the imported modules whose annotations declare its signature.

    Workers that are forked afterwards inherit them all. Up to `worker_count` processes, or one per usable core if it is
    None, first compile those that are not cached.
    """
    # The modules that are imported last call the kernels of the others, and take the longest to compile.
    modules = [name for name, kernels in reversed(DECLARED_KERNELS.items()) if any(map(needs_compilation, kernels))]
    if modules:
        pool = WorkerPool(min(worker_count or _MAX_WORKERS, get_usable_cpu_count(), _MAX_WORKERS))
        sizes = [len(DECLARED_KERNELS[name]) for name in modules]
        with create_progress_bar("Compiling (first use only)", sum(sizes), "kernel") as bar:
            bar.refresh()  # Otherwise it appears only when the first module is done.
            for _, size in zip(pool.map(_load_module_kernels, modules), sizes, strict=True):
                bar.update(size)
    for name in list(DECLARED_KERNELS):
        _load_module_kernels(name)


def _load_module_kernels(name: str) -> None:
    importlib.import_module(name)  # A spawned worker has not imported it.
    for declared_kernel in DECLARED_KERNELS[name]:
        load_kernel(declared_kernel)
