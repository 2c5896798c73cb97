"""The targets, by name."""

from collections.abc import Iterable

from hvexport.runtime.backends.plugins import SUFFIX
from hvexport.runtime.backends.registry import REFERENCE_RUNTIME
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.targets.base import Target
from hvexport.targets.native.target import Native
from hvexport.targets.onnxruntime.plugin import OnnxRuntimePlugin
from hvexport.targets.onnxruntime.target import OnnxRuntime
from hvexport.targets.openvino.plugin import OpenVinoPlugin
from hvexport.targets.openvino.target import OpenVino
from hvexport.targets.tensorrt.target import TensorRt

TARGETS: dict[str, Target] = {t.name: t for t in (OnnxRuntime(), OpenVino(), TensorRt(), Native())}
PLUGINS: dict[str, Target] = {t.name: t for t in (OnnxRuntimePlugin(), OpenVinoPlugin())}
"""What `--plugins` adds to a target."""

PORTABLE_RUNTIMES = (OnnxRuntime.name, OpenVino.name)
"""The runtimes on which a graph that is meant for every target is verified."""


def target_of(candidate: Candidate) -> Target:
    return (PLUGINS if candidate.name.endswith(SUFFIX) else TARGETS)[candidate.target]


def verifying_runtimes(targets: Iterable[Target]) -> tuple[str, ...]:
    """The runtimes that verify a graph for these targets.

    The reference runtime comes first, so that another runtime's bug can be told apart from ours.
    """
    needed = (runtime for target in targets for runtime in target.verified_on)
    return tuple(dict.fromkeys([REFERENCE_RUNTIME, *needed]))
