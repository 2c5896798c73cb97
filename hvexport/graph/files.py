"""Serializes a graph to the bytes of an ONNX file."""

import onnx
import onnx_ir as ir

from hvexport.runtime.errors import InputError

LINE = "hvexport.line"
"""Node metadata key: the source location in the user's code, as `file.py:12` with no folder."""

_LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less room for the nodes
_OLDEST_IR_VERSION = 4  # before it, every initializer had to be an input


def file_bytes(model: ir.Model) -> bytes:
    """The model as a self-contained file, without the source locations used to locate faults.

    It declares the lowest IR version that its opsets allow, so that older runtimes load it.
    """
    tensors = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in tensors if tensor is not None) > _LARGEST_FILE:
        raise InputError("the weights exceed 2 GB, which is the most that one ONNX file can hold")
    proto = ir.to_proto(model)
    if not proto.functions:  # which may use newer fields
        # A runtime refuses a newer IR version, but skips fields that it does not know.
        oldest = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
        proto.ir_version = min(proto.ir_version, max(oldest, _OLDEST_IR_VERSION))
    for node in proto.graph.node:
        kept = [(entry.key, entry.value) for entry in node.metadata_props if entry.key != LINE]
        del node.metadata_props[:]
        for key, value in kept:
            node.metadata_props.add(key=key, value=value)
    return bytes(proto.SerializeToString())
