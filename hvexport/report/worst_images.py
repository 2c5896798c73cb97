"""The validation images on which INT8 differs most, with both results drawn on them.

They are kept in this user's cache and not in the bundle, since bundles get shared and the images
may be private.
"""

import base64
import hashlib
import io
from dataclasses import dataclass
from pathlib import Path

from hvexport.runtime.cache import cache_folder
from hvexport.runtime.errors import InputError
from hvexport.runtime.formats import WORST_IMAGES_FORMAT
from hvexport.runtime.progress import log
from hvexport.runtime.records import dumps, from_json, to_json, write_atomically
from hvexport.runtime.tasks.results import Result

_SIDE, _LINES, _BUILDS_KEPT = 400, 4, 100


@dataclass(frozen=True)
class Picture:
    jpeg: str
    """In base 64."""
    lines: list[str]

    @classmethod
    def of(cls, result: Result, image: Path) -> Picture:
        drawn, file = result.draw(image), io.BytesIO()
        drawn.thumbnail((_SIDE, _SIDE))
        drawn.save(file, "JPEG", quality=80)
        lines = [" ".join(row).strip() for row in result.rows(_LINES)]
        more = [f"and {len(lines) - _LINES} more"] * (len(lines) > _LINES)
        return cls(base64.b64encode(file.getvalue()).decode(), lines[:_LINES] + more)


@dataclass(frozen=True)
class ComparedImage:
    name: str
    reference: Picture
    candidate: Picture


WorstImages = dict[str, list[ComparedImage]]
"""By candidate, the worst first."""


def store_worst_images(build_id: str, images: WorstImages) -> None:
    if not images:
        return
    try:
        path = _path(build_id)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        data = WORST_IMAGES_FORMAT.header | {"images": to_json(images)}
        write_atomically(path, dumps(data).encode())
        newest = sorted(path.parent.glob("*.json"), key=lambda file: -file.stat().st_mtime)
        for old in newest[_BUILDS_KEPT:]:
            old.unlink(missing_ok=True)
    except (OSError, RuntimeError) as error:  # the second is for a user with no home folder
        log.warning("the report will show no images, since they could not be stored: %s", error)


def stored_worst_images(build_id: str) -> WorstImages:
    """Empty unless this user made the build."""
    try:
        data = WORST_IMAGES_FORMAT.read(_path(build_id))
        return from_json(WorstImages, data.get("images"), "the cache")
    except OSError, RuntimeError, InputError:
        return {}


def _path(build_id: str) -> Path:
    return cache_folder() / "worst-images" / f"{hashlib.sha256(build_id.encode()).hexdigest()}.json"
