"""YOLO text files: a line for each object, with coordinates as fractions of the image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvexport.data.annotations import Objects
from hvexport.data.categories import is_placeholder, match_categories
from hvexport.data.labels import read_class_names, read_lines
from hvexport.data.layouts import Layout, by_folder, entries
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.runtime.tensor_spec import Array

_NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
_MAX_OVERHANG = 0.5


@dataclass(frozen=True)
class _LabelFile:
    path: Path
    categories: list[int]
    boxes: Array
    """(x1, y1, x2, y2), from 0 to 1."""


def _read_label_file(path: Path) -> _LabelFile:
    categories, boxes = [], []
    for number, line in enumerate(read_lines(path), 1):
        if line.strip() and not line.startswith("#"):
            try:
                category, box = _read_line(line)
            except ValueError as error:
                raise InputError(
                    f"{path}, line {number}: write `CLASS X_CENTRE Y_CENTRE WIDTH HEIGHT` or a "
                    "class and a polygon, with the class as an index and the rest from 0 to 1"
                ) from error
            categories.append(category)
            boxes.append(box)
    return _LabelFile(path, categories, np.array(boxes, np.float64).reshape(-1, 4))


def _read_line(line: str) -> tuple[int, Array]:
    category, *numbers = map(float, line.split())
    points = np.array(numbers).reshape(-1, 2)
    in_range = (np.abs(points - 0.5) <= 0.5 + _MAX_OVERHANG).all()
    if len(points) < 2 or not in_range or category < 0 or not category.is_integer():
        raise ValueError(line)
    if len(points) > 2:
        return int(category), np.concatenate([points.min(0), points.max(0)])
    centre, size = points
    if size.min() < 0:
        raise ValueError(line)
    return int(category), np.concatenate([centre - size / 2, centre + size / 2])


@dataclass(frozen=True)
class YoloAnnotations:
    files: Mapping[Path, _LabelFile]
    """By image. An image with no file has no objects."""
    categories: Mapping[int, str]
    names_file: Path | None

    def class_indices(self, classes: int | None, names: Sequence[str] | None) -> dict[int, int]:
        used = {id_: file.path for file in self.files.values() for id_ in file.categories}
        classes = classes or len(names or ())
        if self.categories:
            _check_range(used, len(self.categories), f"in {self.names_file}")
            return match_categories(self.categories, classes, names, self.names_file)
        real = [index for index, name in enumerate(names or ()) if not is_placeholder(name)]
        if names and any(id_ < len(names) and id_ not in real for id_ in used):
            log.warning(
                "YOLO's classes are counted without the model's background and N/A classes. To "
                "match them by name, put a classes.txt beside the labels"
            )
            _check_range(used, len(real), "of the model")
            return dict(enumerate(real))
        if classes:
            _check_range(used, classes, "of the model")
        return {id_: id_ for id_ in used}

    def objects(self, image: Path, size: tuple[int, int]) -> Objects:
        file = self.files.get(image) or _LabelFile(image, [], np.zeros((0, 4)))
        boxes = file.boxes * np.tile(size[::-1], 2)
        return Objects(boxes, file.categories, np.zeros(len(boxes), bool))


def _check_range(used: Mapping[int, Path], count: int, whose: str) -> None:
    if used and (last := max(used)) >= count:
        raise InputError(
            f"{used[last]} has class {last}, but the classes {whose} are 0 to {count - 1}: count "
            "from 0, and list the dataset's class names in a classes.txt beside the labels"
        )


def find_yolo(images: Sequence[Path]) -> YoloAnnotations | None:
    """The text files in a `labels` tree beside the images' tree, or else beside each image."""
    layout = Layout()
    files: dict[Path, _LabelFile] = {}
    for folder, group in by_folder(images).items():
        places = [(pair.labels, pair.is_conventional) for pair in layout.label_folders(folder)]
        for place, is_conventional in [*places, (folder, False)]:
            texts = {file.stem: file for file in entries(place) if file.suffix.lower() == ".txt"}
            found = {image: texts[image.stem] for image in group if image.stem in texts}
            # A text file beside an image may be its caption.
            if found and (is_conventional or any(map(_starts_with_object, found.values()))):
                files |= {image: _read_label_file(file) for image, file in found.items()}
                break
    if not files:
        return None
    names_file, names = _find_names(next(iter(files.values())).path.parent)
    return YoloAnnotations(files, names, names_file)


def _starts_with_object(file: Path) -> bool:
    try:
        return len([float(word) for word in " ".join(read_lines(file)).split()[:5]]) == 5
    except (InputError, ValueError):
        return False


def _find_names(labels: Path) -> tuple[Path | None, dict[int, str]]:
    for folder in [labels, *labels.parents[:2]]:
        files = entries(folder)
        for file in files:
            if file.name.lower() in _NAME_FILES:
                return file, dict(enumerate(read_class_names(file)))
        configs = [file for file in files if file.suffix.lower() in (".yaml", ".yml")]
        for file in configs:
            # Any other YAML file up there may describe another dataset.
            is_own = file.stem.lower() in ("data", "dataset", folder.name.lower())
            if is_own and (names := _yaml_names(file)):
                return file, names
    return None, {}


def _yaml_names(file: Path) -> dict[int, str]:
    try:
        import yaml
    except ImportError as error:
        raise InputError(f"reading {file} needs PyYAML: pip install pyyaml") from error
    try:
        # This loader builds only strings, lists and maps, so a class called `no` keeps its name.
        names = yaml.load("\n".join(read_lines(file)), yaml.BaseLoader).get("names", [])
        if isinstance(names, dict):
            return {index: str(names[str(index)]) for index in range(len(names))}
        return dict(enumerate(map(str, names))) if isinstance(names, list) else {}
    except (yaml.YAMLError, AttributeError, KeyError) as error:
        raise InputError(f"{file} is damaged: `names` must list the classes from 0") from error
