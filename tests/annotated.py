"""Tiny datasets on disk, for the tests of annotations."""

import zlib

import numpy as np
from PIL import Image

from hvexport.data.dataset import open_samples
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import InputSpec

HEIGHT, WIDTH = 20, 30
PREPROCESSING = Preprocessing((8, 8))


def write(path, content=None, **options):
    """Writes text, an array or a Pillow image. The default is noise that depends on the name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content, encoding="utf-8", newline="")
        return path
    if content is None:
        seed = zlib.crc32(f"{path.parent.name}/{path.name}".encode())
        content = np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(path, **options)
    return path


def quarter_turn():
    """The option that saves an image which viewers show `WIDTH` high and `HEIGHT` wide."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


def samples(source):
    return open_samples(source, [InputSpec("input", (1, 3, 8, 8))], PREPROCESSING)


def stems(found):
    return [item.path.stem for item in found.items]
