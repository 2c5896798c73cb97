"""Finding and drawing the validation images on which each INT8 candidate differs most."""

from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from hvexport.build.datasets import Datasets
from hvexport.data.dataset import ImageFile
from hvexport.report.worst_images import ComparedImage, Picture, WorstImages
from hvexport.runtime.tasks.base import Request, batch_row
from hvexport.runtime.tensor_spec import Run
from hvexport.sources.source import Source

_SHOWN = 4


def draw_worst_images(
    differences: Mapping[str, Sequence[float]],
    runs: Mapping[str, Run],
    reference: Run,
    source: Source,
    datasets: Datasets,
) -> WorstImages:
    """`differences` gives, for each candidate to show, how much each image's result changed."""
    samples, names = datasets.validation, datasets.class_names(source)
    files = {n: item for n, item in enumerate(samples.items) if isinstance(item, ImageFile)}

    @cache
    def picture(run: Run, index: int) -> Picture:
        outputs = run(next(samples[index : index + 1].batches(datasets.batch))[0])
        result = source.task.decode(outputs, Request(0, files[index].geometry(), names))
        result.outputs = batch_row(outputs, 0, datasets.batch)
        return Picture.of(result, files[index].path)

    found = {}
    for key, changes in differences.items():
        worst = [n for n in np.argsort(changes)[::-1].tolist() if n in files][:_SHOWN]
        found[key] = [
            ComparedImage(files[n].path.name, picture(reference, n), picture(runs[key], n))
            for n in worst
        ]
    return {key: images for key, images in found.items() if images}
