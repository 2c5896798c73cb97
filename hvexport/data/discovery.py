"""The annotations of a set of images, looked for only when a task asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hvexport.data.annotations import MaskAnnotations, ObjectAnnotations
from hvexport.data.coco import CocoAnnotations, find_coco
from hvexport.data.mask_files import MaskFiles
from hvexport.data.mask_folders import find_masks
from hvexport.data.yolo import find_yolo


@dataclass
class Annotations:
    """Every slice of a set shares one of these, and looks its images up by path."""

    images: Sequence[Path] = ()
    folder: Path | None = None
    """Where the images were found, unless they were listed."""
    coco: CocoAnnotations | None = None
    listed_masks: Sequence[Path] | None = None

    @cached_property
    def objects(self) -> ObjectAnnotations | None:
        return self._instances or find_yolo(self.images)

    @cached_property
    def masks(self) -> MaskAnnotations | None:
        if self.listed_masks:
            return MaskFiles(dict(zip(self.images, self.listed_masks, strict=True)))
        if files := find_masks(self.images):
            return MaskFiles(files)
        return self._instances if self._instances and self._instances.has_masks else None

    @cached_property
    def _instances(self) -> CocoAnnotations | None:
        return find_coco(self.folder, self.images) if self.folder else self.coco
