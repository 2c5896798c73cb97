"""Images or tensors as a set of model inputs, read one at a time so that memory stays flat."""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeAlias, overload

import numpy as np

from hvexport.data.annotations import upright_size
from hvexport.data.categories import names_in_order
from hvexport.data.coco import CocoAnnotations, locate_images, read_coco
from hvexport.data.discovery import Annotations
from hvexport.data.image_lists import IMAGE_SUFFIXES, read_image_list
from hvexport.data.label_sets import label_sets
from hvexport.data.labels import class_indices, folder_labels
from hvexport.data.mask_folders import without_masks
from hvexport.data.tensors import TENSOR_SUFFIXES, Spool, tensor_file_rows
from hvexport.runtime.errors import InputError
from hvexport.runtime.tasks.geometry import Geometry
from hvexport.runtime.tasks.ground_truth import TrueBoxes, TrueMask
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import Feeds, InputSpec

SampleSource: TypeAlias = "str | os.PathLike[str] | Samples | Iterable[Any]"


class Item(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def label(self) -> str | None: ...

    def load(self) -> Feeds: ...


@dataclass(frozen=True)
class ImageFile:
    """The image is fed to each input in `specs`. `others` holds any remaining inputs."""

    path: Path
    label: str | None
    specs: tuple[InputSpec, ...]
    preprocessing: Preprocessing
    others: Feeds = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return str(self.path)

    def load(self) -> Feeds:
        image = self.preprocessing.sample(self.path, self.specs[0])
        return {spec.name: image for spec in self.specs} | self.others

    def geometry(self) -> Geometry:
        return self.preprocessing.geometry(*upright_size(self.path))


@dataclass(frozen=True)
class Samples(Sequence[Feeds]):
    """`samples[i]` reads one sample, as feeds with a batch of 1. Slicing reads nothing."""

    items: tuple[Item, ...]
    labels_are_folders: bool = False
    label_ambiguity: str | None = None
    """Why the labels are ambiguous. It is an error only where labels are needed."""
    class_columns: Sequence[str] = ()
    unbatched: Sequence[str] = ()
    """The inputs with no batch axis. A batch takes these from its first sample."""
    all_labels: Sequence[str] = ()
    """The different labels of the whole set, so that every slice numbers its classes alike."""
    annotations: Annotations = field(default_factory=Annotations, compare=False)

    def __len__(self) -> int:
        return len(self.items)

    @overload
    def __getitem__(self, index: int) -> Feeds: ...

    @overload
    def __getitem__(self, index: slice) -> "Samples": ...

    def __getitem__(self, index: int | slice) -> "Feeds | Samples":
        if isinstance(index, slice):
            return replace(self, items=self.items[index])
        return self.items[index].load()

    def __iter__(self) -> Iterator[Feeds]:
        return (item.load() for item in self.items)

    def batches(self, size: int) -> Iterator[tuple[Feeds, int]]:
        """Yields batches of exactly `size` samples, each with its number of real samples.

        The last batch is padded by repeating its last sample.
        """
        for start in range(0, len(self), size):
            group = list(self[start : start + size])
            full = group + group[-1:] * (size - len(group))
            batched = (name for name in full[0] if name not in self.unbatched)
            stacks = {name: np.concatenate([one[name] for one in full]) for name in batched}
            yield full[0] | stacks, len(group)

    def shuffled(self, seed: int = 0) -> "Samples":
        """The samples in a seeded random order, so that a slice covers every class."""
        return replace(self, items=tuple(random.Random(seed).sample(self.items, len(self))))

    def without(self, other: "Samples") -> "Samples":
        """The samples that are not in `other`, compared by content and not by name."""
        files_only = all(isinstance(item, ImageFile) for item in self.items + other.items)
        taken = {_digest(item, files_only) for item in other.items}
        kept = (item for item in self.items if _digest(item, files_only) not in taken)
        return replace(self, items=tuple(kept))

    def class_indices(self, classes: int, names: Sequence[str] | None = None) -> np.ndarray | None:
        """Each sample's true class for a model with `classes` outputs, or None without labels."""
        labels = [item.label for item in self.items if item.label is not None]
        if not labels:
            return None
        if self.label_ambiguity:
            raise InputError(self.label_ambiguity)
        strict = not self.labels_are_folders
        indices = class_indices(
            [*labels, *self.all_labels], classes, names, strict, self.class_columns
        )
        if indices is not None and len(labels) < len(self):
            stray = next(item for item in self.items if item.label is None)
            raise InputError(f"{stray.name} has no label but others do: put it in a class folder")
        return None if indices is None else indices[: len(labels)]

    def label_sets(self, classes: int, names: Sequence[str] | None) -> np.ndarray | None:
        """A boolean matrix of samples by classes, or None without labels."""
        if self.all_labels and not self.labels_are_folders:
            labels = [item.label or "" for item in self.items]
            return label_sets(labels, self.all_labels, self.class_columns, classes, names)
        matrix = np.zeros((len(self), classes), bool)
        if (images := self.true_boxes(classes, names)) is not None:
            for row, image in zip(matrix, images, strict=True):
                row[image.labels] = True
        elif (indices := self.class_indices(classes, names)) is not None:
            matrix[np.arange(len(self)), indices] = True
        else:
            return None
        return matrix

    def true_boxes(
        self, classes: int | None, names: Sequence[str] | None
    ) -> list[TrueBoxes] | None:
        """Each image's objects of the model's classes, or None without such annotations."""
        if (source := self.annotations.objects) is None:
            return None
        indices = source.class_indices(classes, names)
        return [
            TrueBoxes(geometry, *source.objects(path, geometry.image).of_classes(indices))
            for path, geometry in self._geometries()
        ]

    def true_masks(
        self, classes: int | None, names: Sequence[str] | None, ignore_index: int
    ) -> list[TrueMask] | None:
        """Each image's mask, which is read only when it is loaded, or None without masks."""
        if (source := self.annotations.masks) is None:
            return None
        loader = source.mask_reader(classes, names, ignore_index)
        return [TrueMask(at, loader(path, at.image)) for path, at in self._geometries()]

    def category_names(self, classes: int) -> list[str] | None:
        """The class names that the annotations give, in the order of the model's indices."""
        if self.class_columns:
            return list(self.class_columns) if len(self.class_columns) == classes else None
        source = self.annotations.objects
        return names_in_order(source.categories, classes) if source else None

    def _geometries(self) -> list[tuple[Path, Geometry]]:
        return [(item.path, item.geometry()) for item in self.items if isinstance(item, ImageFile)]


def _digest(item: Item, by_file: bool) -> bytes:
    if by_file and isinstance(item, ImageFile):
        try:
            return hashlib.sha256(item.path.read_bytes()).digest()
        except OSError as error:
            raise InputError(f"cannot read the image {item.path}: {error.strerror}") from error
    return hashlib.sha256(b"".join(array.tobytes() for array in item.load().values())).digest()


def open_samples(
    source: SampleSource,
    inputs: Sequence[InputSpec],
    preprocessing: Preprocessing | None,
    class_names: Sequence[str] | None = None,
    others: Feeds | None = None,
) -> Samples:
    """Samples for a model with these `inputs`.

    `source` is a folder, an image, a `path label` list, COCO JSON, a .npy or .npz file, an array,
    or an iterable of images, arrays, feeds or `(input, label)` pairs, singly or in batches.
    `others` is one sample, which supplies the inputs that an image file cannot.
    """
    if isinstance(source, Samples):
        return source
    if isinstance(source, str | os.PathLike):
        samples = _from_path(Path(source).expanduser(), inputs, preprocessing, class_names, others)
    else:
        spool = Spool(inputs, preprocessing)
        for entry in [source] if hasattr(source, "shape") or isinstance(source, dict) else source:
            spool.add(entry)
        if not spool.rows:
            raise InputError("the iterable gave no samples (a generator can be read only once)")
        samples = Samples(tuple(spool.rows))
    if preprocessing and inputs[0].dtype != "uint8":
        for item in samples.items:
            if not isinstance(item, ImageFile):
                preprocessing.check_tensor(item.load()[inputs[0].name], item.name)
    return replace(
        samples,
        unbatched=tuple(spec.name for spec in inputs if not spec.batched),
        all_labels=sorted({item.label for item in samples.items if item.label is not None}),
    )


def _from_path(
    path: Path,
    inputs: Sequence[InputSpec],
    preprocessing: Preprocessing | None,
    class_names: Sequence[str] | None,
    others: Feeds | None,
) -> Samples:
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    samples = Samples((), labels_are_folders=path.is_dir())
    if path.is_dir():
        files = find_files(path, IMAGE_SUFFIXES) or find_files(path, TENSOR_SUFFIXES)
        if not files:
            raise InputError(f"{path} holds no images (JPEG, PNG...) and no .npy or .npz tensors")
        labels, doubt = folder_labels([f.relative_to(path).parts[:-1] for f in files], class_names)
        samples = replace(samples, label_ambiguity=doubt and f"in {path}, {doubt}")
        annotations = Annotations(files, folder=path)
    elif path.suffix.lower() in IMAGE_SUFFIXES + TENSOR_SUFFIXES:
        files, labels = [path], [None]
        annotations = Annotations(files)
    elif path.suffix.lower() == ".json":
        coco = read_coco(path)
        files, labels = locate_images(coco), [None] * len(coco.images)
        annotations = Annotations(
            coco=CocoAnnotations.of(coco, files) if coco.has_objects else None
        )
    else:
        listed = read_image_list(path)
        files, labels = listed.images, [None] * len(listed.images)
        labels = [*listed.labels] if listed.labels else labels
        samples = replace(samples, class_columns=listed.columns, label_ambiguity=listed.ambiguity)
        annotations = Annotations(files, listed_masks=listed.masks)
    # Detectors take a list of unbatched inputs of one shape, and each gets the image. Batched
    # inputs, such as a stereo pair, need different images.
    first = inputs[0]
    alike = (s for s in inputs[1:] if not s.batched and replace(s, name=first.name) == first)
    specs = (first, *alike)
    rest = {s.name: others[s.name] for s in inputs if s not in specs} if others else {}
    items: list[Item] = []
    for file, label in zip(files, labels, strict=True):
        if file.suffix.lower() in TENSOR_SUFFIXES:
            items += tensor_file_rows(file, inputs, label)
        elif preprocessing is None or len(specs) + len(rest) != len(inputs):
            raise InputError(f"{path}: this model's input is not a single image; give .npz tensors")
        else:
            items.append(ImageFile(file, label, specs, preprocessing, rest))
    if all(isinstance(item, ImageFile) for item in items):
        samples = replace(samples, annotations=annotations)
    return replace(samples, items=tuple(items))


def find_files(folder: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES) -> list[Path]:
    """Matching files at any depth and through links, in order, without masks or hidden files."""

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read the folder {error.filename}: {error.strerror}")

    found, visited = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(f for f in folders if not f.startswith((".", "__MACOSX", "@eaDir")))
        found += [
            Path(parent, name)
            for name in sorted(names)
            if name.lower().endswith(suffixes) and not name.startswith(".")
        ]
    kept = without_masks(found) if suffixes == IMAGE_SUFFIXES else found
    if found and not kept:
        raise InputError(f"{folder} holds masks, not images: give the folder of the images")
    return kept
