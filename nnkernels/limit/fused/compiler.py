"""Compiles a program for this processor, and keeps the machine code on disk."""

import contextlib
import ctypes
import hashlib
import operator
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from llvmlite import binding

from nnkernels.atomic import replacing

_compiling = threading.Lock()  # LLVM's context is not safe between threads


class Routine:
    """A `Code`'s text, compiled when it is first called. It runs without Python's lock."""

    def __init__(self, text: str):
        self.text = text
        self._engine: Any = None

    def __call__(self, arrays: Sequence[np.ndarray], *integers: int) -> None:
        with _compiling:
            if self._engine is None:
                self._engine = _loaded(self.text)
                kinds = [ctypes.c_void_p] * len(arrays) + [ctypes.c_int64] * len(integers)
                address = self._engine.get_function_address("kernel")
                self._function = ctypes.CFUNCTYPE(None, *kinds)(address)
        self._function(*map(operator.attrgetter("ctypes.data"), arrays), *integers)


def _loaded(text: str) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple = binding.get_process_triple()
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    machine = binding.Target.from_triple(triple).create_target_machine(*processor, jit=True)
    name = hashlib.sha256(repr((binding.llvm_version_info, triple, processor, text)).encode())
    path = platformdirs.user_cache_path("nnkernels") / "programs" / name.hexdigest()
    if not (machine_code := _read(path)):
        _keep(path, machine_code := _compiled(text, machine))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(machine_code))
    engine.finalize_object()
    return engine


def _compiled(text: str, machine: Any) -> bytes:
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = False  # the loops are vectors already
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


def _read(path: Path) -> bytes | None:
    """A checksum comes first, since damaged code would crash or, worse, run."""
    with contextlib.suppress(OSError):
        checksum, _, machine_code = path.read_bytes().partition(b"\n")
        if checksum == _checksum(machine_code):
            return machine_code
    return None


def _keep(path: Path, machine_code: bytes) -> None:
    with contextlib.suppress(OSError):  # a home may be read-only
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(_checksum(machine_code) + b"\n" + machine_code)


def _checksum(machine_code: bytes) -> bytes:
    return hashlib.sha256(machine_code).hexdigest().encode()
