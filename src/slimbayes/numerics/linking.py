"""Dispatchers under which each kernel is optimised and translated to machine code only once.

Numba does that work for a callee, and again for every function above it in the call graph. Here a
kernel that Python can call is linked by address, and any other is optimised only inside its
callers. This module relies on Numba's calling convention and on private members of its code
libraries; tests/numerics/test_linking.py fails if they change.
"""

from __future__ import annotations

import gc
import zlib
from abc import abstractmethod
from functools import cached_property, partial
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import typeof, types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.typing.templates import AbstractTemplate
from numba.extending import lower_builtin
from numpy.random import Generator, default_rng

_LINKED_DISPATCHERS: dict[str, LinkedDispatcher] = {}
_GENERATOR_TYPE = typeof(default_rng(0))


class _KernelLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        """Skip the passes on single functions, since those on the whole module include them."""
        module.data_layout = self._codegen._data_layout


class _LinkedLibrary(_KernelLibrary):
    def _get_module_for_linking(self) -> Any:
        """Return empty functions under the exported names, since no caller links the code in.

        Numba stores this module in its cache, and scans every symbol in it after loading it.
        """
        stubs = ir.Module()
        for function in self._final_module.functions:
            if (
                not function.is_declaration
                and function.linkage == llvmlite.binding.Linkage.external
            ):
                stub = ir.Function(stubs, ir.FunctionType(ir.VoidType(), ()), function.name)
                ir.IRBuilder(stub.append_basic_block()).ret_void()
        return llvmlite.binding.parse_assembly(str(stubs))


class _UntranslatedLibrary(_KernelLibrary):
    """Holds LLVM IR for other libraries to link in."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _KernelCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        flags = self.state.flags
        flags.no_compile = flags.no_cpython_wrapper
        library_class = _UntranslatedLibrary if flags.no_compile else _LinkedLibrary
        self.state.library = library_class(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _KernelDispatcher(CPUDispatcher):
    """Types a call from another kernel, and leaves the callee's symbol to `_link_overload`."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options, pipeline_class=_KernelCompiler)

    def compile(self, signature: Any) -> Any:
        """Pause the garbage collector, whose scans would add a tenth to the time."""
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile(signature)
        finally:
            if was_enabled:
                gc.enable()

    @abstractmethod
    def _link_overload(self, library: Any, overload: Any) -> str:
        """Make `overload` callable from `library`, and return its symbol."""

    def compile_overload(self, argument_types: tuple[Any, ...]) -> Any:
        self.compile(argument_types)
        return self.overloads[argument_types]

    @cached_property
    def _numba_type_(self) -> Any:
        dispatcher: Any = self

        class CallTemplate(AbstractTemplate):
            key = dispatcher.py_func

            def generic(self, arguments: Any, keywords: Any) -> Any:
                parameters, folded = dispatcher._compiler.fold_argument_types(arguments, keywords)
                overload = dispatcher.compile_overload(tuple(map(types.unliteral, folded)))
                return overload.signature.replace(pysig=parameters)

        lower_builtin(self.py_func, types.VarArg(types.Any))(self._generate_call)
        return types.Function(CallTemplate)

    def _generate_call(self, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        symbol = self._link_overload(context.active_code_library, self.overloads[signature.args])
        convention, call_types = context.call_conv, (signature.return_type, signature.args)
        function_type = convention.get_function_type(*call_types)
        callee = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        status, result = convention.call_function(builder, callee, *call_types, arguments)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result


class LinkedDispatcher(_KernelDispatcher):
    """A kernel with its own machine code. Its qualified name must change when its code does."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, options)
        self._qualified_name = f"{function.__module__}.{function.__qualname__}"
        _LINKED_DISPATCHERS[self._qualified_name] = self

    def typeof_pyval(self, value: Any) -> Any:
        """Numba calls this at every call that has a generator, and would build its type anew."""
        return _GENERATOR_TYPE if type(value) is Generator else super().typeof_pyval(value)

    def _link_overload(self, library: Any, overload: Any) -> str:
        export = partial(_export_symbol, self._qualified_name, overload.signature.args)
        library._reload_init.add(export)  # runs before the caller is loaded from the cache
        return export()


def _export_symbol(qualified_name: str, argument_types: tuple[Any, ...]) -> str:
    """Load or compile one overload, and return a symbol for it that is the same in any process."""
    overload = _LINKED_DISPATCHERS[qualified_name].compile_overload(argument_types)
    symbol = f"{qualified_name}.{zlib.crc32(str(argument_types).encode()):08x}"
    address = overload.library.get_pointer_to_function(overload.fndesc.llvm_func_name)
    llvmlite.binding.add_symbol(symbol, address)
    return symbol


class EmbeddedDispatcher(_KernelDispatcher):
    """A kernel that exists only as a copy in each of its callers, so Python cannot call it."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, options | {"no_cpython_wrapper": True})

    def add_overload(self, overload: Any) -> None:
        self.overloads[tuple(overload.signature.args)] = overload

    def _link_overload(self, library: Any, overload: Any) -> str:
        library.add_linking_library(overload.library)
        library._reload_init.update(overload.library._reload_init)
        return str(overload.fndesc.llvm_func_name)
