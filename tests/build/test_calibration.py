"""What a build hands to calibration, and what it reuses from it."""

import numpy as np
import pytest
from torch import nn

import hvexport
from hvexport.build import calibration, pipeline

pytestmark = pytest.mark.usefixtures("brief_benchmarks")


def small_net():
    layers = [nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten())


@pytest.mark.parametrize(
    ("size", "dynamic", "probed"),
    [((520, 800), True, (264, 416)), ((520, 800), False, (520, 800)), ((96, 96), True, (96, 96))],
)
def test_only_a_large_dynamic_size_is_ranked_on_crops(monkeypatch, tmp_path, size, dynamic, probed):
    seen, calibrate = {}, calibration.calibrate

    def recording(model, batches, probes, *rest):
        batches = list(batches)
        seen.update(whole=next(iter(batches[0].values())), probe=next(iter(probes[0].values())))
        return calibrate(model, batches, probes, *rest)

    monkeypatch.setattr(calibration, "calibrate", recording)
    options = {"size": size, "dynamic_size": dynamic, "untrained": True, "precision": "int8"}
    hvexport.build(small_net(), tmp_path / "bundle", targets="onnxruntime", **options)
    top, left = ((side - own) // 2 for side, own in zip(size, probed, strict=True))
    assert seen["whole"].shape[2:] == size
    middle = seen["whole"][..., top : top + probed[0], left : left + probed[1]]
    np.testing.assert_array_equal(seen["probe"], middle)


def test_calibration_keeps_the_outputs_that_the_source_gives(monkeypatch, tmp_path):
    pairs, calibrate_model = [], calibration.calibrate_model

    def recording(portable, datasets, options):
        found, notes = calibrate_model(portable, datasets, options)
        pairs.extend(zip(found.outputs, map(portable.reference, datasets.batches()), strict=True))
        return found, notes

    monkeypatch.setattr(pipeline, "calibrate_model", recording)
    options = {"size": 96, "batch": 3, "untrained": True, "precision": "int8"}
    hvexport.build(small_net(), tmp_path / "bundle", targets="onnxruntime", **options)
    assert len(pairs) == 6
    for kept, expected in pairs:
        np.testing.assert_allclose(kept["output"], expected["output"], atol=1e-5)
