"""`build`: from a model to a bundle of the fastest files that meet the accuracy budget."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvexport.build.benchmark import benchmark
from hvexport.build.calibration import calibrate_model, save_table
from hvexport.build.candidates import CandidateResults, make_candidates, make_unoptimized
from hvexport.build.datasets import open_datasets
from hvexport.build.manifest import describe_build, save_portable
from hvexport.build.plan import Plan, Request, covered_targets, plan_candidates
from hvexport.build.recipe import apply_recipe
from hvexport.build.selection import select_candidates
from hvexport.build.staging import Staging, check_destination, stage_bundle
from hvexport.build.stored_inputs import build_trials, stored_samples
from hvexport.build.tuning import recorded_tuning
from hvexport.build.validation import require_named_precisions, validate
from hvexport.build.variants import Lowering
from hvexport.export.api import default_stem
from hvexport.export.frames import InputFormat
from hvexport.export.portable import make_portable
from hvexport.export.stages import Stage, Stages
from hvexport.options.build import BuildOptions, Tuning
from hvexport.options.declaration import options_from
from hvexport.options.keywords import ModelName, Output, keywords_of
from hvexport.report.build_table import bundle_parts
from hvexport.report.conclusion import conclusion
from hvexport.report.worst_images import store_worst_images
from hvexport.runtime.bundle.manifest import Manifest
from hvexport.runtime.memory import older_objects_frozen
from hvexport.runtime.text import Part, Printable
from hvexport.sources.opening import open_model
from hvexport.targets.registry import verifying_runtimes

_IMAGES_TO_VERIFY = 2  # the FP32 candidates are validated on all of them later
_STAGES = (
    _LOADING := Stage("Loading the model and the images", 3),
    _EXPORTING := Stage("Exporting to ONNX", 15),
    _UNOPTIMIZED := Stage("Exporting without the speed rewrites, for comparison", 4),
    _FLOATS := Stage("Tuning and compiling the float candidates", 15),
    _CALIBRATING := Stage("Calibrating for INT8", 15),
    _INT8 := Stage("Tuning and compiling the INT8 candidates", 28),
    _VALIDATING := Stage("Validating the accuracy", 12),
    _BENCHMARKING := Stage("Benchmarking", 8),
)


@dataclass(frozen=True)
class Build(Printable):
    """The bundle that was written. It also serves as the bundle's path."""

    path: Path
    manifest: Manifest

    def __fspath__(self) -> str:
        return str(self.path)

    def parts(self) -> list[Part]:
        return [*bundle_parts(self.manifest, self.path), "", conclusion(self.manifest, self.path)]


@keywords_of(BuildOptions)
def build(model: ModelName, output: Output, given: dict[str, Any]) -> Build:
    """Writes a bundle for `model`: an `nn.Module`, a name as on the command line, or a recipe.

    Raises `InputError` or `CheckFailed`, and then leaves `output` as it was.
    """
    model, output, given = apply_recipe(model, output, given)
    options = options_from(BuildOptions, given)
    if output is not None:
        check_destination(Path(output))
    recorded = recorded_tuning(options)
    with Stages(*_STAGES) as stages, open_model(model, options.of_model()) as source:
        path = Path(f"{default_stem(source)}.bundle" if output is None else output)
        input_format = InputFormat.of(source, options.uint8_input)
        datasets = open_datasets(source, options)
        plan = plan_candidates(source, datasets, options)
        with stage_bundle(path) as staging:
            stages.begin(_EXPORTING)
            images = datasets.validation if datasets.validation_is_real else None
            runtimes = verifying_runtimes(plan.precisions)
            portable = make_portable(
                source, options.budget, None, runtimes, images, _IMAGES_TO_VERIFY
            )
            plan = covered_targets(plan, input_format.model(portable.model), options)
            lowering = Lowering(portable, datasets, options, staging.scratch)
            with older_objects_frozen():
                manifest = _fill_bundle(lowering, plan, recorded, input_format, staging, stages)
            return Build(path, manifest)


def _fill_bundle(
    lowering: Lowering,
    plan: Plan,
    recorded: Tuning,
    input_format: InputFormat,
    staging: Staging,
    stages: Stages,
) -> Manifest:
    portable, datasets, options = lowering.portable, lowering.datasets, lowering.options

    def build_each(stage: Stage, requests: list[Request], own: Lowering) -> CandidateResults:
        stages.begin(stage)
        steps = stages.steps(requests, lambda item: f"building {item.target.key(item.precision)}")
        return make_candidates(own, steps, recorded, input_format, staging)

    is_compared = any(target.times_unoptimized for target in plan.precisions)
    (stages.begin if is_compared else stages.skip)(_UNOPTIMIZED)
    made = make_unoptimized(lowering, plan, input_format, staging)
    made += build_each(_FLOATS, plan.floats, lowering)
    # INT8 comes last, so that its statistics are not in memory beside two float models.
    if plan.int8:
        stages.begin(_CALIBRATING)
        calibration, notes = calibrate_model(portable, datasets, options)
        quantizing = lowering.with_calibration(calibration)
        made += CandidateResults(notes=notes) + build_each(_INT8, plan.int8, quantizing)
        calibration.drop_statistics()
    else:
        stages.skip(_CALIBRATING, _INT8)
        calibration = None
    candidates = sorted(made.candidates, key=lambda item: plan.order(item.target))
    save_table(calibration, candidates, portable.source, datasets, options, staging)

    stages.begin(_VALIDATING)
    trials = build_trials(portable, input_format)
    model = save_portable(input_format.model(portable.model), trials, options.budget, staging)
    stored = stored_samples(portable.source, trials)
    validated = validate(candidates, lowering, trials, stored, input_format, staging)
    candidates = validated.candidates
    stages.begin(_BENCHMARKING)
    timings = benchmark(candidates, lowering, input_format, staging)

    notes = [*datasets.notes, *plan.notes, *made.notes, *validated.notes]
    manifest = describe_build(portable, datasets, options, model, candidates, timings, notes)
    require_named_precisions(manifest, lowering)
    select_candidates(manifest, options)
    published = staging.publish(manifest, stored).manifest
    store_worst_images(published.build_id, validated.worst_images)
    return published
