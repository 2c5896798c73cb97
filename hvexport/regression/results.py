"""What `check` found, as text and as Markdown for a GitHub step summary."""

from collections import Counter
from dataclasses import dataclass, field

from hvexport.report.formats import markdown_text
from hvexport.runtime.text import printable


@dataclass(frozen=True)
class Difference:
    """With `fails` false it is a note: an improvement, or something that was not checked."""

    cause: str
    text: str
    fails: bool = True

    def __str__(self) -> str:
        return f"{self.cause}: {self.text}" if self.fails else f"note, {self.cause}: {self.text}"


@dataclass
class RecipeResult:
    recipe: str
    differences: list[Difference] = field(default_factory=list)
    versions: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The packages that changed, each with its version in the baseline and now."""
    speedups: dict[str, float] = field(default_factory=dict)
    accuracy: list[str] = field(default_factory=list)
    """The task, and each selected candidate's metrics with their limits."""
    wrote: str | None = None
    error: str | None = None
    """Why the recipe could not be checked at all."""
    bad_input: bool = False
    seconds: float = 0.0

    @property
    def failures(self) -> list[Difference]:
        return [difference for difference in self.differences if difference.fails]

    @property
    def passed(self) -> bool:
        return self.error is None and not self.failures

    @property
    def status(self) -> str:
        if not self.passed:
            return "FAILED" if self.error is None else "ERROR"
        return "updated" if self.wrote else "passed"

    def details(self) -> list[str]:
        lines = [] if self.error is None else [self.error]
        lines += map(str, sorted(self.differences, key=lambda difference: not difference.fails))
        if self.versions:
            changes = (f"{name} {old} -> {new}" for name, (old, new) in self.versions.items())
            lines.append(f"packages changed since the baseline: {', '.join(changes)}")
        lines += self.accuracy
        if self.speedups:
            metrics = (f"{key} {speedup:.2f}x" for key, speedup in self.speedups.items())
            lines.append(f"speed-up over the unoptimized export: {', '.join(metrics)}")
        return lines + [f"wrote {self.wrote}"] * bool(self.wrote)

    def __str__(self) -> str:
        # Every line gets a prefix, since CI runners take a line that starts with `::` as a command.
        lines = [f"{self.status}  {self.recipe}", *(f"  - {line}" for line in self.details())]
        return "\n".join(printable(line).replace("\n", "\n  | ") for line in lines)


@dataclass
class CheckReport:
    recipes: list[RecipeResult]
    passed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.passed = all(result.passed for result in self.recipes)

    @property
    def tally(self) -> str:
        counts = Counter(result.status.lower() for result in self.recipes)
        return ", ".join(f"{n} {status}" for status, n in counts.items()) or "no recipe to check"

    def __str__(self) -> str:
        changed = any(item.cause != "parity" for result in self.recipes for item in result.failures)
        hint = (
            ". If a change is intended, run again with --update and commit the baseline" * changed
        )
        return "\n".join([*map(str, self.recipes), self.tally + hint])

    def markdown(self) -> str:
        lines = ["", f"## hvexport check: {self.tally}", ""]
        lines += ["| Recipe | Result | Causes | Seconds |", "|---|---|---|--:|"]
        for result in self.recipes:
            causes = ", ".join(dict.fromkeys(item.cause for item in result.failures))
            name = markdown_text(result.recipe)
            lines.append(f"| {name} | {result.status} | {causes} | {result.seconds:.0f} |")
        for result in sorted(self.recipes, key=lambda result: result.passed):
            lines += ["", f"### {result.status}: {markdown_text(result.recipe)}", ""]
            lines += [f"- {markdown_text(line)}" for line in result.details()]
        return "\n".join(lines) + "\n"
