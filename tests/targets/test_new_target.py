"""Adding a target or a task takes only the steps that the architecture page lists."""

import pickle
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from torch import nn

import hvexport
from hvexport.graph.statistics import GraphStatistics
from hvexport.regression.recipe_check import check_recipe
from hvexport.runtime.backends.base import Backend, with_role
from hvexport.runtime.backends.registry import BACKENDS
from hvexport.runtime.backends.session import Session
from hvexport.runtime.tasks import registry
from hvexport.runtime.tasks.base import Column, Task
from hvexport.runtime.tasks.meter import Meter
from hvexport.targets.base import Compiled, Target
from hvexport.targets.registry import TARGETS

pytestmark = pytest.mark.usefixtures("brief_benchmarks")


class ToySession(Session):
    def __init__(self, model):
        self.evaluator = ReferenceEvaluator(model)
        self.input_names, self.output_names = (
            self.evaluator.input_names,
            self.evaluator.output_names,
        )
        self.facts = {"version": "1", "device": "CPU"}

    def infer(self, inputs):
        return self.evaluator.run(None, dict(zip(self.input_names, inputs, strict=True)))

    def profile(self, feeds, runs=10):
        return []


class ToyBackend(Backend):
    name, reads_onnx = "toy", False

    def require(self):
        pass

    def open(self, files, options):
        return ToySession(pickle.loads(with_role(files, "program")[0].read_bytes()))

    def diagnose(self, status):
        status.version = "1"


class ToyTarget(Target):
    """Its file is neither ONNX nor OpenVINO's, and has a role of its own."""

    name, precisions, is_default = "toy", ("fp32",), False

    def lower(self, model, config, integers):
        pass

    def compile(self, model, precision, stem, options):
        stem.with_suffix(".toy").write_bytes(pickle.dumps(onnx.load(model.path)))
        return Compiled({stem.with_suffix(".toy"): "program"})

    def open_for_accuracy(self, model, threads, settings):
        return ToySession(onnx.load(model.path))

    def statistics(self, files):
        return GraphStatistics(len(pickle.loads(files[0].content.read_bytes()).graph.node), 0, 4)


def tiny():
    return nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten(), nn.Linear(64, 3))


def test_a_new_target_works_in_every_command(monkeypatch, tmp_path, colour_images):
    monkeypatch.setitem(BACKENDS, "toy", ToyBackend())
    monkeypatch.setitem(TARGETS, "toy", ToyTarget())
    built = hvexport.build(tiny(), tmp_path / "bundle", size=4, targets=["toy", "onnxruntime"])
    assert built.manifest.selected["toy"].candidate == "fp32" and "toy/fp32 *" in str(built)
    assert hvexport.load(built, "toy")(np.ones((1, 3, 4, 4), np.float32)).shape == (1, 3)
    assert hvexport.verify(built, colour_images["val"]).passed
    assert hvexport.predict(built, colour_images["val"], target="toy").candidate == "toy/fp32"
    assert hvexport.bench(built, targets=["toy"], seconds=0, select=True).fastest["toy"]
    assert "toy/fp32" in hvexport.write_report(built, tmp_path / "report.md").read_text()
    assert "toy" in str(hvexport.doctor())
    (tmp_path / "toy.toml").write_text(f'model = "{__file__}:tiny"\nsize = 4\ntargets = ["toy"]')
    assert check_recipe(tmp_path / "toy.toml", update=True).wrote
    assert check_recipe(tmp_path / "toy.toml").passed


class SignMeter(Meter):
    def __init__(self):
        self.kept = []

    def add(self, got, expected, labels):
        self.kept.append(np.mean((got["output"] > 0) == (expected["output"] > 0)))

    def result(self, budget):
        return {"signs_kept": float(np.mean(self.kept))}, []


@dataclass(frozen=True)
class Signs(Task):
    name: ClassVar = "signs"
    metric_names: ClassVar = ("signs_kept",)
    columns: ClassVar = {"signs_kept": Column("signs kept", ".0%")}

    def meter(self):
        return SignMeter()


def test_a_new_task_is_stored_measured_and_shown(monkeypatch, tmp_path, colour_images):
    monkeypatch.setattr(registry, "TASKS", {"signs": Signs, **registry.TASKS})
    options = {"size": 4, "val": colour_images["val"], "precision": "fp32"}
    built = hvexport.build(tiny(), tmp_path / "bundle", targets=["onnxruntime"], **options)
    assert built.manifest.task == Signs() and built.manifest.kept[0].accuracy.signs_kept == 1
    assert "signs kept" in str(built)
    assert "signs kept" in str(hvexport.verify(built, colour_images["val"]))
