"""What every target says about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hvexport.graph.drafts import Draft
from hvexport.graph.files import file_bytes
from hvexport.quantize.placement import Rules
from hvexport.quantize.plan import Integers
from hvexport.runtime.sessions import Session, open_session

Form = Mapping[str, Any]
"""One value for each of a target's knobs. It is plain JSON, and decides the file that is made."""


class Target(ABC):
    name: str
    rules: Rules
    writable: tuple[str, ...]
    """The precisions that it can be asked for."""
    half_in_graph: tuple[str, ...] = ()
    """The precisions whose float operators are FP16 in the file itself."""

    def native(self) -> tuple[str, ...]:
        """The precisions that it has kernels for here, and so those that `auto` tries."""
        return self.writable

    def knobs(self, precision: str) -> dict[str, tuple[Any, ...]]:
        """The choices whose best value depends on the model or the machine; the usual one first."""
        return {}

    def usual_form(self, precision: str) -> dict[str, Any]:
        return {knob: values[0] for knob, values in self.knobs(precision).items()}

    @abstractmethod
    def lower(self, model: ir.Model, form: Form, integers: Mapping[str, Integers]) -> None:
        """Turns the portable graph into this target's, with integer kernels for `integers`."""

    def settings(self, precision: str, form: Form) -> dict[str, Any]:
        return {}

    def open_for_tuning(
        self, draft: Draft, threads: int | None, settings: Mapping[str, Any], timed: bool
    ) -> Session:
        return open_session(self.name, draft.path, threads=threads, settings=settings, timed=timed)

    def save(self, draft: Draft, precision: str, stem: Path) -> list[Path]:
        """Writes the files; the runtime opens the first."""
        file = stem.with_suffix(".onnx")
        file.write_bytes(file_bytes(draft.load()))
        return [file]
