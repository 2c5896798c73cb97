"""A model that is kept on disk instead of in memory."""

import errno
import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from hvexport.runtime.bundle.folder import file_hash

_MIN_EXTERNAL_BYTES = 4096  # shape inference cannot read an operand stored as external data


class TemporaryModel:
    """An ONNX file under `scratch` that is deleted when this object is garbage collected.

    Its weights are external data, so that neither saving nor opening it copies them.
    """

    def __init__(self, model: ir.Model, scratch: Path) -> None:
        folder = tempfile.mkdtemp(dir=scratch)
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self.path = Path(folder, "model.onnx")
        try:
            ir.save(model, self.path, None, "weights", _MIN_EXTERNAL_BYTES, alignment=64)
        except OSError as error:  # NumPy reports a short write without a cause
            cause = error.strerror or "No space left on device"
            raise OSError(error.errno or errno.ENOSPC, cause, str(scratch)) from error

    def load(self) -> ir.Model:
        return ir.external_data.load_to_model(ir.load(self.path))

    @cached_property
    def digest(self) -> str:
        return "".join(map(file_hash, sorted(self.path.parent.iterdir())))
