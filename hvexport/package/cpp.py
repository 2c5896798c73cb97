"""A CMake project that preprocesses images and runs one candidate."""

from collections.abc import Callable
from typing import Any

import PIL

from hvexport.package.base import Format, Writer
from hvexport.package.self_test import write_test_data
from hvexport.runtime.backends.base import WEIGHTS, with_role
from hvexport.runtime.backends.native.backend import NativeBackend
from hvexport.runtime.backends.native.files import read_description
from hvexport.runtime.backends.onnxruntime.backend import OnnxRuntimeBackend
from hvexport.runtime.backends.openvino.backend import OpenVinoBackend
from hvexport.runtime.backends.plugins import EXTENSION, EXTENSION_SOURCE, has_plugin
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.bundle.model import load
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.preprocessing import MAX_PIXELS

_TYPES = ("float32", "float64", "int64", "int32", "int8", "uint8", "bool")
_SHARED_FILES = ("CMakeLists.txt", "README.md", "src/ports.h", "test/files.h", "test/self_test.cpp")
_IMAGE_FILES = ("src/preprocess.cpp", "src/resize.h")
# From this version on, Pillow may resize the height first, which changes how pixels round.
_PILLOW_REORDERS_PASSES = 13


def _native(writer: Writer, candidate: Candidate) -> dict[str, Any]:
    (weights,) = with_role(candidate.model_files(writer.bundle.path), WEIGHTS)
    assert not isinstance(weights, bytes)
    return {"description": read_description(weights)}


def _onnxruntime(writer: Writer, candidate: Candidate) -> dict[str, Any]:
    settings = dict(candidate.settings)
    entries = {key: settings.pop(key) for key in candidate.settings if "." in key}
    if disabled := settings.pop("disabled_optimizers", None):
        entries["optimization.disable_specified_optimizers"] = ";".join(disabled)
    if settings:
        writer.notes.append(
            f"ONNX Runtime's C++ API cannot set {', '.join(settings)}, so the model may be slower "
            "than in Python. Its results are the same."
        )
    return {"settings": entries}


def _openvino(writer: Writer, candidate: Candidate) -> dict[str, Any]:
    from hvexport.runtime.backends.openvino.session import cpu_properties

    return {"settings": cpu_properties(candidate.settings, None)}


_RUNTIMES: dict[str, Callable[[Writer, Candidate], dict[str, Any]]] = {
    NativeBackend.name: _native,
    OpenVinoBackend.name: _openvino,
    OnnxRuntimeBackend.name: _onnxruntime,
}
"""What each runtime's templates need. They are in the folder of its name."""


class CppProject(Format):
    name = "cpp"
    description = "a CMake project"
    targets = tuple(_RUNTIMES)
    name_pattern = "[A-Za-z][A-Za-z0-9_]*"

    def default_name(self, manifest: Manifest) -> str:
        """The same for every model, so that an application's code need not change with it."""
        return "hvexport"

    def takes(self, candidate: Candidate) -> bool:
        return candidate.target in self.targets

    def write(self, writer: Writer, target: str | None) -> Candidate:
        manifest = writer.bundle.manifest
        _check_types(manifest)
        model = load(writer.bundle, target)
        chosen = model.candidate
        writer.write_labels("model/labels.txt")
        test = write_test_data(writer, model)
        values = _RUNTIMES[chosen.target](writer, chosen) | {
            "candidate": chosen,
            "has_plugin": has_plugin(chosen.roles),
            "files": writer.copy_files(chosen, "model", list(filter(_is_shipped, chosen.roles))),
            "test": test,
            "max_pixels": MAX_PIXELS,
            "reorders_passes": int(PIL.__version__.split(".")[0]) >= _PILLOW_REORDERS_PASSES,
        }
        files = [*_SHARED_FILES, *(_IMAGE_FILES if manifest.preprocessing else ())]
        files += ["example/predict.cpp"] * test.takes_images
        for file in files:
            writer.render(file, f"cpp/{file}", **values)
        writer.render(f"include/{writer.name}_model.h", "cpp/include/model.h", **values)
        writer.render("src/model.cpp", f"cpp/{chosen.target}/model.cpp", **values)
        return chosen


def _is_shipped(role: str) -> bool:
    """An extension fits one version of OpenVINO, so the project compiles its own."""
    return role == EXTENSION_SOURCE or not role.startswith(EXTENSION)


def _check_types(manifest: Manifest) -> None:
    for spec in (*manifest.inputs, *manifest.outputs):
        if spec.dtype not in _TYPES:
            raise InputError(
                f"{spec.name} is {spec.dtype}, and the C++ project takes only {', '.join(_TYPES)}: "
                "convert it in the model, and build again"
            )
