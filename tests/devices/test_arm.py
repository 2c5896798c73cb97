"""A bundle on emulated ARM CPUs, which `make test-arm` sets up. CI runs the unmarked test."""

import os
from pathlib import Path

import pytest

A72, A76 = "cortex-a72", "cortex-a76"  # as in a Raspberry Pi 4 and 5


@pytest.fixture
def board(device, cpu):
    if not (root := os.environ.get("HVEXPORT_TEST_ARM_ROOT")):
        pytest.skip("run `make test-arm`")
    return device(Path(root, "python").absolute(), QEMU_CPU=cpu)


@pytest.mark.parametrize("cpu", [pytest.param(A72, marks=pytest.mark.slow), A76])
def test_every_candidate_is_right(board, cpu):
    found = board.check_every_candidate()
    assert found["native/int8"]["device"] == {A72: "CPU neon", A76: "CPU neon_dot"}[cpu]
    assert found["openvino/fp16"]["float_precision"] == {A72: "fp32", A76: "fp16"}[cpu]
    assert found["openvino/int8"]["int8_share"] < found["onnxruntime/int8"]["int8_share"]


@pytest.mark.slow
@pytest.mark.parametrize("cpu", [A72, A76])
def test_bench_selects_and_says_how_each_candidate_ran(board, cpu):
    result = board.check_bench()
    assert result["machine"]["system"] == "Linux aarch64"
    assert any("openvino/fp16 ran in fp32" in note for note in result["notes"]) == (cpu == A72)
    assert any("the other layers in float" in note for note in result["notes"])
