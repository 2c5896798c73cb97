"""Whether a bundle's machine code may run without being asked for.

A build records the hashes of the code that it wrote, outside the bundle, so that no bundle can
vouch for itself. The weights count too, since they hold the offsets at which the code reads.
"""

import hashlib
from pathlib import Path

from hvexport.runtime.backends.plugins import has_plugin
from hvexport.runtime.backends.registry import find_backend
from hvexport.runtime.bundle.manifest import Candidate, Manifest
from hvexport.runtime.cache import cache_folder
from hvexport.runtime.progress import log


def has_machine_code(candidate: Candidate) -> bool:
    return find_backend(candidate.target).runs_bundled_code or has_plugin(candidate.roles)


def record_as_built_here(manifest: Manifest) -> None:
    try:
        for candidate in manifest.kept:
            if has_machine_code(candidate):
                record = _record(manifest, candidate)
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()
    except (OSError, RuntimeError) as error:  # the second is for a user with no home folder
        log.warning("this build was not recorded (%s), so its kernels will need --trust", error)


def was_built_here(manifest: Manifest, candidate: Candidate) -> bool:
    try:
        return _record(manifest, candidate).is_file()
    except (OSError, RuntimeError):
        return False


def is_running_from(archive: Path) -> bool:
    """Whoever runs a bundle's own `bench.pyz` already runs that bundle's code."""
    return Path(__file__).parents[3].resolve() == archive


def _record(manifest: Manifest, candidate: Candidate) -> Path:
    hashes = [manifest.hashes.get(name) for name in candidate.files]
    name = hashlib.sha256(repr([candidate.roles, hashes]).encode()).hexdigest()
    return cache_folder() / "built" / name
