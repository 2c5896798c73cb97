"""Calibrates on images or restores a calibration table, and saves the table in the bundle."""

import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from hvexport.build.datasets import Datasets, probe_input, scaling
from hvexport.build.staging import Staging
from hvexport.build.variants import FALLBACK_LEVEL
from hvexport.export.portable import Portable
from hvexport.export.trial_sizes import cuts_to_halve
from hvexport.graph.layers import layers
from hvexport.options.build import BuildOptions
from hvexport.quantize.calibration import Calibration, Techniques, calibrate
from hvexport.quantize.probe import Probe, check_probe, probe_activations
from hvexport.quantize.sizes import assume_sizes, measure_sizes
from hvexport.quantize.table import Table, restore, table_text
from hvexport.runtime.bundle.folder import TABLE
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log, track
from hvexport.runtime.tensor_spec import Feeds
from hvexport.sources.sampling import Size
from hvexport.sources.source import Source
from hvexport.targets.registry import target_of

_PROBES = {"normal": 4, "high": 16}
# Sensitivity ranking runs the model once per quantization point and probe input, so large models
# get fewer probes.
_PROBE_MACS = 2e12
_IMAGES_FOR_SIZES = 8


def calibrate_model(
    portable: Portable, datasets: Datasets, options: BuildOptions
) -> tuple[Calibration, list[str]]:
    """The calibration that serves every target, and any notes on it."""
    if datasets.table is not None:
        return _from_table(datasets.table, portable, options)
    log.info("calibrating on %d inputs", len(datasets.calibration))
    total = -(-len(datasets.calibration) // datasets.batch)
    calibration = calibrate(
        portable.model,
        track(datasets.batches(), "calibrating", total),
        _probes(portable, datasets, _PROBES[options.effort]),
        Techniques(options.ranges, approximations=not options.exact_activations),
        portable.source.task.scores,
        datasets.batches(_IMAGES_FOR_SIZES),
    )
    return calibration, []


def _probes(portable: Portable, datasets: Datasets, most: int) -> list[Feeds]:
    """The inputs on which sensitivity is measured. A quarter of them rank every layer."""
    first = next(datasets.batches(1))
    crop: Callable[[Feeds], Feeds] = dict
    if step := portable.trials.size_step:
        with suppress(InputError):  # the model refuses so small an image
            portable.reference(_cropped(portable.source, step, first))
            crop = partial(_cropped, portable.source, step)
    assume_sizes(portable.model.graph, measure_sizes(portable.model, [crop(first)]))
    found = list(layers(portable.model.graph))
    work = len(found) * sum(layer.macs for layer in found) + 1
    count = max(min(most, int(_PROBE_MACS / 4 * most / work)), most // 2)
    return list(map(crop, datasets.batches(4 * count)))


def _cropped(source: Source, step: Size, feeds: Feeds) -> Feeds:
    """The middle of a large image of dynamic size, which gives activations of the same kind."""
    cropped = dict(feeds)
    for spec in filter(source.sampler.follows_size, source.inputs):
        size = feeds[spec.name].shape[-2:]
        rows, columns = (
            slice(cut // 2, side - cut // 2)
            for side, cut in zip(size, cuts_to_halve(size, step), strict=True)
        )
        cropped[spec.name] = feeds[spec.name][..., rows, columns].copy()
    return cropped


def _from_table(
    table: Table, portable: Portable, options: BuildOptions
) -> tuple[Calibration, list[str]]:
    calibration, unknown = restore(table, portable.model)
    if table.probe:
        check_probe(table.probe, _probe(calibration, portable.source))
    if options.exact_activations:
        calibration.approximations.clear()
    notes = ["built from a table: weights are rounded to the nearest, without error compensation"]
    if unknown:
        notes.append(
            f"{len(unknown)} layers, such as {unknown[0]}, are missing from the table or have "
            "changed, and stay in float: calibrate again on images"
        )
    return calibration, notes


def save_table(
    calibration: Calibration | None,
    candidates: Sequence[Candidate],
    source: Source,
    datasets: Datasets,
    options: BuildOptions,
    staging: Staging,
) -> None:
    """Writes a new table if real images were calibrated on, or else copies the one given."""
    levels = {
        item.target + target_of(item).suffix: item.tuning[FALLBACK_LEVEL]
        for item in candidates
        if item.precision == "int8"
    }
    if calibration and levels and source.trained and datasets.calibration_is_real:
        calibration.fallback_levels = levels
        probe = _probe(calibration, source)
        text = table_text(calibration, source.name, source.weights_hash, scaling(source), probe)
        staging.path(TABLE).write_text(text, encoding="utf-8")
    elif datasets.table is not None:  # it may be the one in the bundle being replaced
        shutil.copyfile(str(options.calibration), staging.path(TABLE))


def _probe(calibration: Calibration, source: Source) -> Probe:
    return probe_activations(calibration.model, calibration.points, probe_input(source))
