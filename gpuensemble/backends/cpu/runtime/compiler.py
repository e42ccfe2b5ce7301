"""The adapter to Numba's compiler and cache. No other module touches their private parts.

Numba would optimise every function that a kernel calls and emit machine code for it, once for each
set of its callers' options, only to inline it afterwards. Here such a callee is translated once,
and optimised as a part of the kernel.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import TypeAlias

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target
from numba.core.typing import Signature, templates
from numba.extending import lower_builtin

from gpuensemble.backends import kernel_cache

Context: TypeAlias = BaseContext
AttributeTemplate: TypeAlias = templates.AttributeTemplate

# Kernels allocate nothing, so they need no reference counts.
OPTIONS = {"error_model": "numpy", "_nrt": False}
# Kernels have no closures, `with` blocks, array expressions or exceptions, and need only these.
PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    untyped_passes.RewriteSemanticConstants,
    untyped_passes.DeadBranchPrune,
    untyped_passes.GenericRewrites,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.InlineOverloads,
    typed_passes.IRLegalization,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[PassManager]:
        manager = PassManager("kernel")
        for compiler_pass in PASSES:
            manager.add_pass(compiler_pass)
        manager.finalize()
        return [manager]


class _CalleeLibrary(JITCodeLibrary):
    """LLVM code that is only ever linked into a kernel."""

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                manager, builder = self._codegen._function_pass_manager()
                manager.run(function, builder)

    def finalize(self) -> None:
        for library in dict.fromkeys(self._linking_libraries):
            self._final_module.link_in(library._get_module_for_linking(), preserve=True)
        self._finalized = True


@global_compiler_lock
@cache
def register_callee(function: FunctionType, inline: bool) -> None:
    """Let kernels call a Python function, with positional arguments."""

    @cache
    def translate(argument_types: tuple[types.Type, ...]) -> compiler.CompileResult:
        flags = compiler.Flags()
        cpu_target.options.parse_as_flags(
            flags, OPTIONS | {"forceinline": inline, "nopython": True}
        )
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _CalleeLibrary(target.codegen(), function.__name__)
        pipeline = _Pipeline(typing, target, library, argument_types, None, flags, {})
        return pipeline.compile_extra(function)

    class Template(templates.AbstractTemplate):
        key = function

        def generic(self, args: tuple[types.Type, ...], keywords: dict) -> Signature | None:
            return None if keywords else translate(tuple(args)).signature

    templates.infer_global(function, types.Function(Template))

    @lower_builtin(function, types.VarArg(types.Any))
    def call(context: Context, builder: ir.IRBuilder, signature: Signature, args: list) -> ir.Value:
        callee = translate(tuple(signature.args))
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.fndesc, signature, args)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Numba makes so many objects that collecting them as it goes takes a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def compile_kernel(function: FunctionType, signature: Signature) -> CFunc:
    """A C function, from Numba's cache if it is there under the function's qualified name."""
    try:
        folder = cache_folder(function)
        stem = f"{Path(function.__code__.co_filename).stem}.{function.__qualname__}"
        pattern, checksum_file = f"{stem}-*.nb[ic]", folder / f"{stem}.checksum"
        # Numba runs whatever its index and data files hold, so damaged ones are deleted first.
        if not kernel_cache.is_intact(files := list(folder.glob(pattern)), checksum_file):
            for file in files:
                file.unlink(missing_ok=True)
        kernel = numba.cfunc(signature, cache=True, pipeline_class=_Pipeline, **OPTIONS)(function)
    except (RuntimeError, OSError):  # there is nowhere to write a cache
        return numba.cfunc(signature, pipeline_class=_Pipeline, **OPTIONS)(function)
    if not kernel.cache_hits:
        kernel_cache.write_checksum(folder.glob(pattern), checksum_file)
    return kernel


def cache_folder(function: Callable) -> Path:
    """Where Numba caches the function. Raises a `RuntimeError` if no folder is writable."""
    return Path(FunctionCache(function).cache_path)


@cache
def target() -> tuple[str, str, str]:
    """The triple, name and features of the processor that kernels are compiled for."""
    return cpu_target.target_context.codegen().magic_tuple()
