"""COCO JSON: reading it, and finding its images or the file that annotates a folder."""

import json
import math
import mmap
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from hvexport.data.annotations import Objects, check_size
from hvexport.data.categories import background_class, match_categories
from hvexport.data.coco_masks import draw_mask, outline_box
from hvexport.data.layouts import absolute, by_folder, entries
from hvexport.runtime.errors import InputError
from hvexport.runtime.progress import log
from hvexport.runtime.tensor_spec import Array

_IMAGE_FOLDERS = ("images", "data", "JPEGImages", "imgs", "img")


@dataclass(frozen=True)
class CocoImage:
    id: Any
    file_name: str
    size: tuple[int, int] | None
    annotations: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class CocoFile:
    path: Path
    images: Sequence[CocoImage]
    categories: Mapping[int, str]
    has_keypoints: bool

    @property
    def has_objects(self) -> bool:
        return any(image.annotations for image in self.images)


def _parse(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, JSON detects a BOM and UTF-16
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def _lists_images(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("images"), list)


def is_coco_json(path: str | os.PathLike[str]) -> bool:
    """Whether this is a JSON file that lists images as COCO does."""
    file = Path(path).expanduser()
    try:
        return file.suffix.lower() == ".json" and _lists_images(_parse(file))
    except InputError:
        return False


def read_coco(path: Path) -> CocoFile:
    data = _parse(path)
    if not _lists_images(data) or not data["images"]:
        raise InputError(f"{path} lists no `images`: give a COCO annotations file, or a folder")
    try:
        return _read(path, data)
    except KeyError as error:
        raise InputError(f"{path} is not in COCO's format: an entry has no {error}") from error
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is not in COCO's format: {error}") from error


def _read(path: Path, data: dict[str, Any]) -> CocoFile:
    images = {str(entry["id"]): _read_image(entry) for entry in data["images"]}
    listed = data.get("categories") or []
    categories = {int(entry["id"]): str(entry.get("name", entry["id"])) for entry in listed}
    if len(images) < len(data["images"]) or len(categories) < len(listed):
        raise ValueError("two images or two categories have the same id")
    used = set()
    for entry in data.get("annotations") or []:
        if "caption" in entry or "segments_info" in entry:
            continue
        category, image = int(entry["category_id"]), str(entry["image_id"])
        if category not in categories or image not in images:
            missing = f"image {image}" if category in categories else f"category {category}"
            raise ValueError(f"an annotation is of {missing}, which is not listed")
        box = [float(value) for value in entry.get("bbox") or ()]
        if box and (len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0):
            raise ValueError(f"the bbox {box} of image {image} is not [x, y, width, height]")
        crowd = bool(int(entry.get("iscrowd") or 0))
        images[image].annotations.append(
            entry | {"bbox": box, "category_id": category, "iscrowd": crowd}
        )
        used.add(category)
    # Roboflow lists the categories' parent as category 0, though no object is of it.
    parents = {entry.get("supercategory") for entry in listed if int(entry["id"]) != 0}
    if 0 not in used and 0 in categories and parents == {categories[0]}:
        del categories[0]
    has_keypoints = bool(listed) and all(entry.get("keypoints") for entry in listed)
    return CocoFile(path, list(images.values()), categories, has_keypoints)


def _read_image(entry: dict[str, Any]) -> CocoImage:
    size = int(entry.get("height") or 0), int(entry.get("width") or 0)
    return CocoImage(
        entry["id"], entry["file_name"].replace("\\", "/"), size if all(size) else None
    )


def locate_images(coco: CocoFile, likely: Iterable[Path] = ()) -> list[Path]:
    """The file of each of `coco.images`. `likely` folders are tried after the usual ones."""
    here = absolute(coco.path).parent
    # instances_val2017.json describes val2017, and perhaps val.
    words = re.split(r"[_.-]", coco.path.stem)
    splits = [coco.path.stem, *reversed(words), *(w.rstrip("0123456789") for w in reversed(words))]
    bases = [here, here.parent]
    roots = [[base, *(base / name for name in _IMAGE_FOLDERS)] for base in bases]
    usual = []
    for near in roots:
        by_split = [root / split for split in filter(None, splits) for root in near]
        usual += [*by_split, *(folder / "images" for folder in by_split), *near]
    others = {entry for near in roots for root in near for entry in entries(root, folders=True)}
    written = [image.file_name for image in coco.images]
    # Labelling tools write the folders of the machine that they ran on.
    bare = [PurePosixPath(name).name for name in written]
    for names in [written, bare] if len(set(bare)) == len(set(written)) else [written]:
        for folder in [*usual, *likely]:
            if _holds(folder, names):
                return [folder / name for name in names]
        found = {folder.resolve(): folder for folder in sorted(others) if _holds(folder, names)}
        if len(found) > 1:
            first, second, *_ = found.values()
            raise InputError(f"{coco.path} could describe {first} or {second}: move it into one")
        if found:
            return [folder / name for folder in found.values() for name in names]
    folders = [folder for folder in [*usual, *sorted(others)] if entries(folder)] or [here]
    best = max(folders, key=lambda folder: sum((folder / name).is_file() for name in written[:50]))
    missing = [name for name in written if not (best / name).is_file()]
    if len(missing) < len(written):
        raise InputError(
            f"{best} lacks {len(missing)} of the images in {coco.path}, such as {missing[0]}: add "
            "them, or remove them from the file"
        )
    raise InputError(
        f"cannot find {written[0]}, which {coco.path} lists: put the images beside that file, or "
        "in a folder `images` beside it"
    )


def _holds(folder: Path, names: Sequence[str]) -> bool:
    return all(os.path.isfile(folder / name) for name in names)  # noqa: PTH113  (never raises)


@dataclass(frozen=True)
class CocoAnnotations:
    path: Path
    categories: Mapping[int, str]
    images: Mapping[Path, CocoImage]
    """By the path of each file, with links to folders resolved."""

    @classmethod
    def of(cls, coco: CocoFile, files: Sequence[Path]) -> "CocoAnnotations":
        images = dict(zip(map(_identity, files), coco.images, strict=True))
        if len(images) < len(files):
            raise InputError(f"{coco.path} lists one image file under two ids: merge them")
        return cls(coco.path, coco.categories, images)

    @property
    def has_masks(self) -> bool:
        return any(a.get("segmentation") for i in self.images.values() for a in i.annotations)

    def class_indices(self, classes: int | None, names: Sequence[str] | None) -> dict[int, int]:
        return match_categories(self.categories, classes, names, self.path)

    def objects(self, image: Path, size: tuple[int, int]) -> Objects:
        found = self._annotations(image, size)
        origin = f"{self.path}, {image.name}"
        rows = [entry["bbox"] or outline_box(entry, size, origin) for entry in found]
        boxes = np.array(rows, np.float64).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        crowds = np.array([entry["iscrowd"] for entry in found], bool)
        return Objects(boxes, [entry["category_id"] for entry in found], crowds)

    def mask_reader(
        self, classes: int | None, names: Sequence[str] | None, ignore_index: int
    ) -> Callable[[Path, tuple[int, int]], Callable[[], Array]]:
        if (classes or len(names or ())) == 1:  # one logit, for the object against its background
            classes = 2
        names = ["background", *names] if names and len(names) == 1 else names
        indices = self.class_indices(classes, names)
        background = background_class(indices, names)

        def loader(image: Path, size: tuple[int, int]) -> Callable[[], Array]:
            found = self._annotations(image, size)
            return partial(
                draw_mask, found, size, indices, background, f"{self.path}, {image.name}"
            )

        return loader

    def _annotations(self, image: Path, size: tuple[int, int]) -> list[dict[str, Any]]:
        entry = self.images[_identity(image)]
        check_size(f"the image in {self.path}", entry.size or size, image, size)
        return entry.annotations


def _identity(file: Path) -> Path:
    return file.parent.resolve() / file.name


def find_coco(root: Path, images: Sequence[Path]) -> CocoAnnotations | None:
    """The instances that files in the usual places give for exactly these images."""
    wanted = set(map(_identity, images))
    folders = by_folder(images)
    nearby: dict[Path, set[str]] = {}
    for folder, group in folders.items():
        for place in {absolute(root), folder, *folder.parents[:2]}:
            nearby.setdefault(place, set()).update((group[0].name, group[-1].name))
    found: list[CocoAnnotations] = []
    for place, names in sorted(nearby.items()):
        inner = [f for f in entries(place, folders=True) if f.name.lower().startswith("annot")]
        for file in (file for folder in (place, *inner) for file in entries(folder)):
            known = any(file == other.path for other in found)
            if not known and (read := _instances(file, names, [absolute(root), *folders])):
                found.append(read)
    inside = [one for one in found if one.images.keys() <= wanted]
    if sum(len(one.images) for one in inside) > len(wanted):
        inside = [one for one in inside if "instances" in one.path.name.lower()] or inside
    merged = {file: image for one in inside for file, image in one.images.items()}
    if len(merged) < len(wanted):
        if partly := next((one for one in found if one.images.keys() & wanted), None):
            log.warning(
                "%s is not used, since it does not list exactly the images in %s. To use it, give "
                "its path instead of the folder's",
                *(partly.path, root),
            )
        return None
    overlap = sum(len(one.images) for one in inside) > len(wanted)
    if overlap or any(one.categories != inside[0].categories for one in inside):
        raise InputError(
            f"both {inside[0].path} and {inside[1].path} annotate {root}: give the path of one "
            "instead of the folder's"
        )
    return CocoAnnotations(inside[0].path, inside[0].categories, merged)


def _instances(file: Path, names: set[str], likely: Sequence[Path]) -> CocoAnnotations | None:
    if file.suffix.lower() != ".json" or not _mentions(file, names):
        return None
    try:
        coco = read_coco(file)
        # A keypoints file labels people alone, so every other object would count as false.
        if coco.has_keypoints or not coco.has_objects:
            return None
        return CocoAnnotations.of(coco, locate_images(coco, likely))
    except InputError as error:
        log.warning("The annotations are not used: %s", error)
        return None


def _mentions(file: Path, names: set[str]) -> bool:
    """Spares parsing the training set's file, which can take gigabytes of memory."""
    spellings = (
        text
        for name in sorted(names)[:8]
        for text in {name.encode(), json.dumps(name)[1:-1].encode()}
    )
    try:
        with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as m:
            return m.find(b'"file_name"') >= 0 and any(m.find(text) >= 0 for text in spellings)
    except (OSError, ValueError):
        return False
