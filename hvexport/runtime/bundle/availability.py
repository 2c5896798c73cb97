"""Which of a bundle's targets a command runs on this machine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hvexport.runtime.backends.base import MODEL
from hvexport.runtime.backends.registry import BACKENDS, find_backend
from hvexport.runtime.bundle.folder import PORTABLE, Bundle, DamagedFileError
from hvexport.runtime.bundle.manifest import Candidate
from hvexport.runtime.errors import InputError


@dataclass
class Runnable:
    """Each target that runs here with its device, and why each other one does not.

    `skipped` also has the key of each candidate that does not run, though its target does.
    """

    devices: dict[str, str | None] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def candidates(self, bundle: Bundle) -> list[Candidate]:
        return [item for item in bundle.candidates(self.devices) if item.key not in self.skipped]


def runnable(
    bundle: Bundle,
    targets: Sequence[str] = (),
    device: str | None = None,
    provider: str | None = None,
    rebuild: bool = False,
) -> Runnable:
    """The targets that run here. Raises if one that was asked for does not.

    Each back end uses either `device` or `provider`, and giving one also asks for that back end.
    """
    named = {"device": device, "provider": provider}
    devices = {name: named.get(backend.device_option or "") for name, backend in BACKENDS.items()}
    asked = [*targets, *(target for target, name in devices.items() if name)]
    bundle.candidates(asked)
    bundle.trust_if_named(asked)
    found = Runnable()
    for target in asked if targets else bundle.manifest.targets:
        try:
            found.skipped |= require_target(bundle, target, rebuild)
            found.devices[target] = devices.get(target)
        except DamagedFileError:
            raise
        except InputError as error:
            if target in asked:
                raise
            found.skipped[target] = str(error)
    if not found.devices:
        raise nothing_runs(found.skipped.values())
    return found


def require_target(bundle: Bundle, target: str, rebuild: bool = False) -> dict[str, str]:
    """Raises if none of the target's candidates runs here. Returns why some do not, by key."""
    find_backend(target).require()
    own, problems = [item for item in bundle.manifest.kept if item.target == target], {}
    for candidate in own:
        try:
            bundle.require(candidate, rebuild)
        except DamagedFileError:
            raise
        except InputError as error:
            problems[candidate.key] = str(error)
            if len(problems) == len(own):
                raise
    return problems


def nothing_runs(problems: Iterable[str]) -> InputError:
    return InputError(f"nothing in the bundle runs here: {'; '.join(problems)}")


def portable(target: str) -> Candidate:
    """The bundle's FP32 `model.onnx`, which is the reference where PyTorch is not available."""
    return Candidate(PORTABLE, target, "fp32", [PORTABLE], roles=[MODEL])
