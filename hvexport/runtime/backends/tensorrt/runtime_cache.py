"""TensorRT-RTX compiles its kernels on the device. This keeps them for the next process."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from hvexport.runtime.backends.tensorrt.engine import tensorrt
from hvexport.runtime.cache import cache_folder
from hvexport.runtime.records import write_atomically


def cache_file(plan: bytes, gpu: str) -> Path:
    digest = hashlib.sha256(plan)
    digest.update(gpu.encode())
    return cache_folder() / "tensorrt-rtx" / f"{digest.hexdigest()[:32]}.cache"


class RuntimeCache:
    """Must outlive the execution context made from `config`. With no `file`, nothing is saved."""

    def __init__(self, engine: Any, file: Path | None) -> None:
        self.config = engine.create_runtime_config()
        # By default a new shape first runs on fallback kernels, which a CUDA graph would keep.
        eager = tensorrt().DynamicShapesKernelSpecializationStrategy.EAGER
        self.config.dynamic_shapes_kernel_specialization_strategy = eager
        self._cache, self._file, self._saved = self.config.create_runtime_cache(), file, b""
        if file is not None:
            with suppress(OSError):
                self._saved = file.read_bytes()
        if self._saved:
            self._cache.deserialize(
                self._saved
            )  # it ignores a cache from another driver or version
        self.config.set_runtime_cache(self._cache)

    def save(self) -> None:
        """A cache folder that cannot be written only makes the next start slower."""
        memory = None if self._file is None else self._cache.serialize()
        if self._file is not None and memory is not None and bytes(memory) != self._saved:
            self._saved = bytes(memory)
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._file, self._saved)
