"""Take the README's picture of a report, with Chromium.

python benchmarks/report_picture.py BUNDLE... [-o docs/report.png]
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from PIL import Image

import hvexport

_WIDTH = 1240
_TOOLBAR = 200  # pixels that a headless window reserves and leaves blank at the bottom
_FLAGS = (
    "--headless --hide-scrollbars --disable-gpu --disable-quic --no-first-run --disable-sync "
    "--disable-background-networking --disable-component-update"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundles", nargs="+")
    parser.add_argument("-o", "--output", type=Path, default=Path("docs/report.png"))
    parser.add_argument("--height", type=int, default=920, help="in pixels")
    parser.add_argument("--browser", default="chromium")
    args = parser.parse_args()
    if shutil.which(args.browser) is None:
        parser.error(f"there is no {args.browser} on the PATH: install it, or give --browser")
    with tempfile.TemporaryDirectory() as folder:
        page = hvexport.write_report(args.bundles, Path(folder, "report.html"))
        command = [args.browser, *_FLAGS.split(), f"--user-data-dir={folder}/profile"]
        if hasattr(os, "geteuid") and os.geteuid() == 0:
            command.append("--no-sandbox")  # Chromium does not start as root otherwise
        command += [
            f"--window-size={_WIDTH},{args.height + _TOOLBAR}",
            f"--screenshot={folder}/a.png",
        ]
        subprocess.run([*command, page.as_uri()], check=True, capture_output=True)
        with Image.open(Path(folder, "a.png")) as picture:
            picture.crop((0, 0, _WIDTH, args.height)).save(args.output, optimize=True)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
