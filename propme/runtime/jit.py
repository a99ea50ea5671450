"""Compile and cache numba kernels, and define the LLVM intrinsics that numba lacks."""

import inspect
import pickle
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import entrypoints
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])
int64: Any = np.int64  # Typed as Any, so that mypy accepts the result of the cast as an int.
uint64: Any = np.uint64  # An unsigned index lets numba omit the negative-index wraparound.
_BYTE, _INT, _WORD = ir.IntType(8), ir.IntType(32), ir.IntType(64)

# Fibonacci hashing: 2**64 divided by the golden ratio (Knuth 1973). Multiply in uint64, because signed overflow is
# undefined behaviour in numba.
HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_PACKAGE_IMPORT = re.compile(rb"\nfrom (propme[\w.]*) import ")
_CACHE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)
_SCALAR_TYPES = {bool: types.boolean, int: types.int64, float: types.float64}


class DeclaredKernel(NamedTuple):
    """A kernel whose annotations declare the numba type of each parameter."""

    dispatcher: Any
    signature: tuple[Any, ...]


DECLARED_KERNELS: dict[str, list[DeclaredKernel]] = {}  # By module name, in import order.


class _ModuleSource(NamedTuple):
    checksum: int
    imported_modules: set[str]  # The `propme` modules that the source imports from.


@cache
def _read_module_source(module: str) -> _ModuleSource:
    code = Path(str(sys.modules[module].__file__)).read_bytes()
    return _ModuleSource(zlib.crc32(code), {name.decode() for name in _PACKAGE_IMPORT.findall(code)})


@cache
def _get_transitive_checksums(module: str) -> set[int]:
    """Return the CRC-32s of the source of `module` and of the `propme` modules that it imports transitively."""
    modules = [module]
    for module_name in modules:  # Breadth-first search: the list is extended during iteration.
        modules += _read_module_source(module_name).imported_modules.difference(modules)
    return {_read_module_source(module_name).checksum for module_name in modules}


class _BestEffortCache(FunctionCache):
    """A numba cache that treats I/O errors and truncated files as cache misses."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba checks only the kernel's own file, but compiled code embeds imported kernels and constants.
        self._cache_file._source_stamp = _get_transitive_checksums(function.__module__)

    def has_overload(self, signature: Any, context: Any) -> bool:
        try:
            return self._index_key(signature, context.codegen()) in self._cache_file._load_index()
        except _CACHE_ERRORS:
            return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Cached code needs only the runtime. The base method also imports the whole compiler, which takes 0.3 s.
        rtsys.initialize(context)
        try:
            return self._load_overload(signature, context)
        except _CACHE_ERRORS:
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except _CACHE_ERRORS:
            # Numba writes the cache index before the data file, so the index could now refer to stale code.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


@contextmanager
def _disable_extensions() -> Iterator[None]:
    """Prevent numba from loading third-party extensions, which takes 0.1 s. No kernel uses one."""
    was_initialized, entrypoints._already_initialized = getattr(entrypoints, "_already_initialized", False), True
    try:
        yield
    finally:
        entrypoints._already_initialized = was_initialized


def kernel(function: Function) -> Function:
    """Compile `function` with numba on first call, cache the machine code on disk, and release the GIL.

    If `propme.runtime.array_types` annotates all its arrays, it is also added to `DECLARED_KERNELS`.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    compiled._compile_for_args = _disable_extensions()(compiled._compile_for_args)
    with suppress(RuntimeError):  # No cache directory is writable, so every process recompiles.
        compiled._cache = _BestEffortCache(function)
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(_get_declared_type(parameter.annotation) for parameter in parameters)
    if all(parameter_type is not None for parameter_type in signature):
        DECLARED_KERNELS.setdefault(function.__module__, []).append(DeclaredKernel(compiled, signature))
    return cast(Function, compiled)


def _get_declared_type(annotation: Any) -> Any:
    """Return the numba type of `annotation`: a scalar, an array type, or a NamedTuple of those. Otherwise None."""
    if hasattr(annotation, "__metadata__"):
        return annotation.__metadata__[0]
    if not hasattr(annotation, "_fields"):
        return _SCALAR_TYPES.get(annotation)
    field_types = [_get_declared_type(field) for field in inspect.get_annotations(annotation).values()]
    is_declared = all(field_type is not None for field_type in field_types)
    return types.BaseTuple.from_types(field_types, annotation) if is_declared else None


def needs_compilation(declared_kernel: DeclaredKernel) -> bool:
    """Return whether `declared_kernel` is neither loaded nor cached, although it has a cache."""
    dispatcher, signature = declared_kernel
    return (
        signature not in dispatcher.overloads
        and isinstance(dispatcher._cache, _BestEffortCache)
        and not dispatcher._cache.has_overload(signature, dispatcher.targetctx)
    )


def load_kernel(declared_kernel: DeclaredKernel) -> None:
    """Load `declared_kernel` from its cache, or compile it."""
    dispatcher, signature = declared_kernel
    if signature not in dispatcher.overloads:
        with _disable_extensions():
            dispatcher.compile(signature)


def inline(function: Function) -> Function:
    """Inline `function` into the kernels that call it. It gets no Python wrapper, which is slow to compile."""
    return cast(Function, register_jitable(forceinline=True, error_model="numpy")(function))


def _define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *arguments)` into an intrinsic of 1 or 2 arguments."""

    def register_intrinsic(emit: Callable[..., Any]) -> Any:
        signature_and_codegen = signature, lambda context, builder, _, arguments: emit(builder, *arguments)
        return intrinsic(
            (lambda context, a: signature_and_codegen)
            if len(signature.args) == 1
            else (lambda context, a, b: signature_and_codegen)
        )

    return register_intrinsic


@_define_intrinsic(types.int64(types.int64))
def load_int64(builder: Any, address: Any) -> Any:
    """Load the little-endian int64 at `address`, which may be unaligned."""
    return builder.load(builder.inttoptr(address, _WORD.as_pointer()), align=1)


@_define_intrinsic(types.int64(types.int64, types.int64))
def store_int64(builder: Any, address: Any, value: Any) -> Any:
    """Store `value` as an int64 at `address`, which may be unaligned."""
    builder.store(value, builder.inttoptr(address, _WORD.as_pointer()), align=1)
    return value


WIDENED_TOKENS = 16


@_define_intrinsic(types.int64(types.int64, types.int64))
def widen_tokens(builder: Any, source: Any, target: Any) -> Any:
    """Copy `WIDENED_TOKENS` uint16 values at the address `source` to uint32 values at `target`."""
    narrow_type, wide_type = (ir.VectorType(ir.IntType(bits), WIDENED_TOKENS) for bits in (16, 32))
    tokens = builder.load(builder.inttoptr(source, narrow_type.as_pointer()), align=1)
    builder.store(builder.zext(tokens, wide_type), builder.inttoptr(target, wide_type.as_pointer()), align=1)
    return target


@_define_intrinsic(types.int64(types.int64))
def load_byte(builder: Any, address: Any) -> Any:
    """Load the unsigned byte at `address`."""
    return builder.zext(builder.load(builder.inttoptr(address, _BYTE.as_pointer())), _WORD)


@_define_intrinsic(types.int64(types.int64))
def prefetch(builder: Any, address: Any) -> Any:
    """Prefetch `address` into the CPU cache. An invalid address does not fault."""
    function_type = ir.FunctionType(ir.VoidType(), [_BYTE.as_pointer(), _INT, _INT, _INT])
    function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE.as_pointer()], function_type)
    builder.call(function, [builder.inttoptr(address, _BYTE.as_pointer()), _INT(0), _INT(3), _INT(1)])
    return address


@_define_intrinsic(types.uint64(types.int64))
def swap_bytes(builder: Any, word: Any) -> Any:
    """Byte-swap `word`, so that unsigned comparison matches the lexicographic order of its bytes."""
    return builder.bswap(word)


@_define_intrinsic(types.int64(types.int64))
def count_trailing_zeros(builder: Any, word: Any) -> Any:
    """Return the number of trailing zero bits in `word` (64 for 0)."""
    return builder.cttz(word, ir.IntType(1)(0))


@_define_intrinsic(types.int64(types.int64))
def count_set_bits(builder: Any, word: Any) -> Any:
    """Return the population count of `word`."""
    return builder.ctpop(word)


CACHE_LINE_BYTES = 64  # Also the number of bytes in one vector comparison.
PREFETCH_DISTANCE = 48  # The number of items by which a loop over random addresses prefetches ahead.


def build_mismatch_intrinsic(byte_count: int) -> Any:
    """Return an intrinsic that compares `byte_count` bytes at two addresses, setting bit i if byte i differs."""

    @_define_intrinsic(types.int64(types.int64, types.int64))
    def get_mismatch_mask(builder: Any, first: Any, second: Any) -> Any:
        vector_pointer_type = ir.VectorType(_BYTE, byte_count).as_pointer()
        vectors = [builder.load(builder.inttoptr(address, vector_pointer_type), align=1) for address in (first, second)]
        return builder.zext(builder.bitcast(builder.icmp_unsigned("!=", *vectors), ir.IntType(byte_count)), _WORD)

    return get_mismatch_mask


@_define_intrinsic(types.int64(types.int64, types.int64))
def store_int32(builder: Any, address: Any, value: Any) -> Any:
    """Store the low 32 bits of `value` at `address`, which may be unaligned."""
    builder.store(builder.trunc(value, _INT), builder.inttoptr(address, _INT.as_pointer()), align=1)
    return value


@_define_intrinsic(types.int64(types.int64))
def count_leading_zeros(builder: Any, word: Any) -> Any:
    """Return the number of leading zero bits in `word` (64 for 0)."""
    return builder.ctlz(word, ir.IntType(1)(0))
