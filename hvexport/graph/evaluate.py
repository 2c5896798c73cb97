"""Running a graph that is in memory, to read any of its values."""

from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir as ir

from hvexport.graph.edit import Array
from hvexport.runtime.sessions import open_session

Feeds = Mapping[str, Array]


def evaluator(
    model: ir.Model, values: Sequence[ir.Value], shapes_only: bool = False
) -> Callable[[Feeds], list[Array]]:
    """A function from the model's inputs to `values`, or to their shapes."""
    proto = ir.to_proto(model)
    names = [value.name or "" for value in values]
    if shapes_only:
        proto.graph.node.extend(onnx.helper.make_node("Shape", [n], [f"{n}.shape"]) for n in names)
        names = [f"{name}.shape" for name in names]
    del proto.graph.output[:], proto.graph.value_info[:]
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, dict.fromkeys(names)))
    # Fusions gain little when values are tapped, and spinning threads would slow the caller.
    settings = {
        "graph_optimization_level": "ORT_DISABLE_ALL",
        "session.force_spinning_stop": "1",
    }
    session = open_session("onnxruntime", proto.SerializeToString(), settings=settings)

    def run(feeds: Feeds) -> list[Array]:
        outputs = session.run(feeds)
        return [outputs[name] for name in names]

    return run
