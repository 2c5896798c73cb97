"""What each INT8 technique contributes: the logit error as they are switched on one by one.

python benchmarks/techniques.py DATA [CASE...]
"""

import argparse
from dataclasses import replace
from pathlib import Path

from cases import CASES, markdown

from hvexport.data.dataset import open_samples
from hvexport.export.portable import make_portable
from hvexport.graph.files import file_bytes
from hvexport.options.model import ModelOptions
from hvexport.quantize.assignment import precision_assignments
from hvexport.quantize.calibration import Techniques, calibrate
from hvexport.runtime.backends.registry import open_session
from hvexport.runtime.tasks.budget import Budget
from hvexport.runtime.tasks.validation import compare
from hvexport.sources.source import open_source
from hvexport.targets.registry import TARGETS

TARGET = TARGETS["openvino"]
NOTHING = Techniques(
    "minmax", equalize=False, compensate=False, correct_bias=False, approximations=False
)
STEPS = {
    "min-max ranges, nearest rounding": {},
    "+ range search": {"ranges": "error"},
    "+ activation equalization": {"equalize": True},
    "+ bias correction": {"correct_bias": True},
    "+ error-compensating rounding": {"compensate": True},
}
MIXED = "+ precision assignment"


def session(calibration, encodings):
    model, integers = calibration.quantized(encodings, {}, paired=True)
    TARGET.lower(model, TARGET.default_config("int8"), integers)
    return open_session(TARGET.name, file_bytes(model)).run


def errors(case, data):
    with open_source(case.model, ModelOptions(**case.model_options(data))) as source:
        images, val = (
            open_samples(folder, source.inputs, source.preprocessing)
            for folder in case.folders(data).values()
        )
        model, batches = make_portable(source).model, list(images.shuffled())
        runs, techniques, calibration = {}, NOTHING, None
        for label, change in STEPS.items():
            techniques = replace(techniques, **change)
            if calibration is None or change.keys() & {"ranges", "equalize"}:
                calibration = calibrate(
                    model,
                    batches,
                    batches[:16] if change else batches[:1],
                    techniques,
                    source.task.scores,
                )
            calibration = replace(calibration, techniques=techniques, _rounded={})
            best = {
                k: min(s.unsigned, key=lambda e: e.noise) for k, s in calibration.summaries.items()
            }
            runs[label] = session(calibration, best)
        # Sensitivities depend on the rounding, so precision assignment needs a new calibration.
        calibration = calibrate(model, batches, batches[:16], techniques, source.task.scores)
        assignment = next(
            precision_assignments(calibration, TARGET.cost_model, Budget().int8_error)
        )
        runs[MIXED] = session(calibration, assignment.encodings)
        found = compare(source.run, runs, val, 1, source.task, exact={}, with_metrics=False)
    return [comparison.result("int8", Budget()).error for comparison in found.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="*", default=["swin-t", "deit-t", "efficientnet-b0"])
    args = parser.parse_args()
    columns = [[f"{error:.3f}" for error in errors(CASES[name], args.data)] for name in args.cases]
    print(markdown(["", *args.cases], list(map(list, zip([*STEPS, MIXED], *columns, strict=True)))))


if __name__ == "__main__":
    main()
