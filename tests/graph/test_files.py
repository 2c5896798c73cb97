import onnx
import onnx_ir as ir
import pytest

from hvexport.graph.files import file_bytes


@pytest.mark.parametrize(("opset", "ir_version"), [(18, 8), (20, 9), (21, 10), (23, 11)])
def test_a_file_declares_the_lowest_ir_version_for_its_opset(opset, ir_version):
    proto = onnx.parser.parse_model(
        f'<ir_version: 11, opset_import: ["": {opset}, "com.microsoft": 1]>'
        "g (float[2] x) => (float[2] y) { y = Relu(x) }"
    )
    written = onnx.load_from_string(file_bytes(ir.from_proto(proto)))
    onnx.checker.check_model(written, full_check=True)
    assert written.ir_version == ir_version
