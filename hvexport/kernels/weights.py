"""The weights file: a description of the model, then every constant that its kernels read."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hvexport.kernels.layout import ALIGNMENT
from hvexport.runtime.backends.native.files import WEIGHTS_HEADER, WEIGHTS_MAGIC, WEIGHTS_VERSION
from hvexport.runtime.tensor_spec import Array


class WeightsFile:
    """Equal arrays are stored once, so all instruction sets and architectures share one file."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.size = 0
        self._offsets: dict[bytes, int] = {}  # of each part, in the file's order
        text = json.dumps(description).encode()
        self._offset(WEIGHTS_HEADER.pack(WEIGHTS_MAGIC, WEIGHTS_VERSION, len(text)) + text)

    def add(self, array: Array) -> int:
        """Returns the array's offset in the file."""
        return self._offset(array.tobytes())

    def checksum(self) -> int:
        """As `host/instance.c` computes it: the sum of each 64-bit word n times 2 n + 1."""
        return sum(self._weighted_sums()) % (1 << 64)

    def as_array(self) -> Array:
        return np.frombuffer(b"".join(self._offsets), np.uint8)

    def write(self, path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(self._offsets)

    def _offset(self, content: bytes) -> int:
        part = content + bytes(-len(content) % ALIGNMENT)
        if part not in self._offsets:
            self._offsets[part] = self.size
            self.size += len(part)
        return self._offsets[part]

    def _weighted_sums(self) -> Iterator[int]:
        first = 0
        for words in (np.frombuffer(part, "<u8") for part in self._offsets):
            factors = np.arange(2 * first + 1, 2 * (first + len(words)), 2, dtype=np.uint64)
            yield int((words * factors).sum())
            first += len(words)
