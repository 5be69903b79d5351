"""Decorators that compile kernels with Numba and cache the machine code on disk."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

from slimbayes.numerics.linking import EmbeddedDispatcher, LinkedDispatcher
from slimbayes.numerics.refcounts import get_refcount_options

Function = TypeVar("Function", bound=Callable[..., Any])

_LOCK_TIMEOUT = 120  # seconds
_SOURCE_ROOT = Path(__file__).parents[2]
_PACKAGE_IMPORT = re.compile(
    r"^(?:from|import) (slimbayes[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE
)


@cache
def _read_module(path: Path) -> tuple[str, tuple[Path, ...]]:
    """Return the source of a module and the paths of the package modules that it imports."""
    source = path.read_text(encoding="utf-8")
    candidates = []
    for module, members in _PACKAGE_IMPORT.findall(source):
        base = _SOURCE_ROOT.joinpath(*module.split("."))
        candidates += [base.with_suffix(".py")]
        if base.is_dir():
            candidates += [base / f"{member}.py" for member in re.findall(r"\w+", members)]
    return source, tuple(candidate for candidate in candidates if candidate.is_file())


@cache
def _compute_fingerprint(path: Path) -> str:
    """Hash a module together with every package module that it imports, transitively."""
    paths, digest = [path], hashlib.sha256()
    for current in paths:
        source, imported = _read_module(current)
        digest.update(source.encode())
        paths += [module for module in dict.fromkeys(imported) if module not in paths]
    return digest.hexdigest()[:10]


class _FaultTolerantCache(FunctionCache):
    """Numba's disk cache, with a corrupt entry or a failed write treated as a cache miss."""

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            # The base method would first import all of Numba's lowering, which a hit does not use.
            rtsys.initialize(target_context)
            return self._load_overload(signature, target_context)
        except Exception:  # Unpickling a corrupt file can raise any exception type.
            self._reset_index()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except Exception:  # Saving also unpickles the index, which may be corrupt and read-only.
            # Numba writes the index first, so it may now name a data file that was not written.
            self._reset_index()

    def is_empty(self) -> bool:
        """Return whether no overload is stored. A corrupt index counts as empty."""
        with suppress(Exception):
            return not self._cache_file._load_index()
        return True

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes, unless the lock fails or its holder has stopped."""
        from filelock import FileLock

        with ExitStack() as stack:
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(f"{self._cache_file._index_path}.lock", _LOCK_TIMEOUT))
            yield

    def _reset_index(self) -> None:
        with suppress(OSError):
            self.flush()


class _CachedDispatcher(LinkedDispatcher):
    """Waits for another process that compiles the same kernel, and then loads its result."""

    _cache: Any

    def compile(self, signature: Any) -> Any:
        # Numba's lock comes first and callers are locked before callees, so no cycle can form.
        with global_compiler_lock, self._cache.lock() if needs_compilation(self) else nullcontext():
            return super().compile(signature)


def needs_compilation(kernel: Any) -> bool:
    """Return whether a `jit_kernel` has a disk cache, and no machine code there or in memory."""
    has_cache = isinstance(kernel._cache, _FaultTolerantCache)
    return has_cache and not kernel.overloads and kernel._cache.is_empty()


def _build_options(count_references: bool = True, **options: Any) -> dict[str, Any]:
    # These flags let sums vectorise. Unlike `fastmath=True`, they preserve NaN and infinity.
    fastmath = {"reassoc", "contract", "nsz"}
    defaults = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return defaults | {"fastmath": fastmath} | get_refcount_options(count_references) | options


def _append_fingerprint(function: Function) -> Function:
    """Change the function's symbol and cache file whenever its code or a callee's changes.

    Numba names both after the function, and checks only that function's source file.
    """
    function.__qualname__ += "_" + _compute_fingerprint(Path(function.__code__.co_filename))
    return function


def _link_function(function: Function, **options: Any) -> Function:
    dispatcher: Any = _CachedDispatcher(_append_fingerprint(function), _build_options(**options))
    with suppress(RuntimeError, OSError):  # No cache directory is writable.
        dispatcher._cache = _FaultTolerantCache(function)
    return cast(Function, dispatcher)


def _embed_function(function: Function, **options: Any) -> Function:
    dispatcher = EmbeddedDispatcher(_append_fingerprint(function), _build_options(**options))
    return cast(Function, dispatcher)


def jit_kernel(function: Function) -> Function:
    """Compile a kernel that Python can call. It releases the GIL.

    Other kernels call it by address, so a large kernel with several callers is compiled once.
    """
    return _link_function(function)


def jit_internal(function: Function) -> Function:
    """Compile a kernel that only other kernels call. Each `jit_kernel` above it holds a copy."""
    return _embed_function(function)


def jit_with_python(function: Function) -> Function:
    """Compile a kernel with a `numba.objmode` block, which acquires the GIL."""
    return _link_function(function, nogil=False)


def jit_no_refcount(function: Function) -> Function:
    """Compile a `jit_internal` kernel without reference counting.

    The kernel must neither allocate an array nor receive a newly allocated one from a callee.
    """
    return _embed_function(function, count_references=False)


def jit_kernel_no_refcount(function: Function) -> Function:
    """Compile a `jit_kernel` under the rules of `jit_no_refcount`."""
    return _link_function(function, count_references=False)


def jit_force_inline(function: Function) -> Function:
    """Compile a scalar kernel that LLVM must inline, so that its callers' loops can vectorise."""
    return _embed_function(function, forceinline=True)
