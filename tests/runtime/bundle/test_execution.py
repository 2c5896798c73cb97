"""OpenVINO falls back to float where a device has no kernel, and the results must say so."""

import numpy as np
import pytest
from tiny_bundles import candidate, graph, write_bundle

import hvexport
from hvexport.runtime.backends.openvino import session as openvino
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.bench import measure
from hvexport.runtime.bench.timing import summarize


@pytest.mark.parametrize("batch", [2, "batch"])
def test_the_int8_share_is_counted_in_macs(batch):
    random = np.random.default_rng(0)
    model = graph(
        f"""(float[{batch},16,8,8] x) => (float[{batch},4] y) {{
            q = QuantizeLinear(x, step, zero) \n a = DequantizeLinear(q, step, zero)
            w = DequantizeLinear(whole, step) \n b = Conv(a, w) \n c = Relu(b)
            d = Flatten(c) \n y = MatMul(d, last)
        }}""",
        step=np.float32(0.01),
        zero=np.uint8(0),
        whole=random.integers(-60, 60, (32, 16, 1, 1), np.int8),
        last=random.random((32 * 64, 4), np.float32),
    )
    feeds = {"x": random.random((2, 16, 8, 8), np.float32)}
    session = open_session("openvino", model, threads=1)
    session.run(feeds)
    assert session.int8_share(feeds) == pytest.approx(16 / (16 + 4))


def test_a_precision_that_did_not_run_is_reported_and_not_selected(tmp_path, monkeypatch):
    def add_candidates(manifest, staging):
        files = "openvino/fp32.xml", "openvino/fp32.bin"
        manifest.candidates += [
            candidate("fp16", "openvino", "fp16", *files, settings={openvino.HINT: "f16"}),
            candidate("int8", "openvino", "int8", *files, int8_share=0.9),
        ]

    def later_is_faster(calls, seconds):
        return {index: summarize([[10.0 - index]] * 6) for index in calls}

    monkeypatch.setattr(openvino, "precisions", lambda device: ["fp32", "int8"])
    monkeypatch.setattr(measure, "time_interleaved", later_is_faster)
    write_bundle(tmp_path, edit=add_candidates)
    timed = hvexport.bench(tmp_path, targets=["openvino"], seconds=0)
    assert timed.fastest["openvino"].candidate == "fp32"
    verified = hvexport.verify(tmp_path, targets=["openvino"])
    assert timed.measurements[-1].int8_share == verified.candidates[-1].int8_share == 0
    for text in (str(timed), str(verified)):
        assert "openvino/fp16 ran in fp32" in text
        assert "openvino/int8 ran 0% of its MACs in INT8, not 90%" in text
