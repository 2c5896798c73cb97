"""The commands that use a finished bundle. None of them imports torch."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

import hvexport
from hvexport.runtime.backends.registry import BACKENDS
from hvexport.runtime.bench import flags
from hvexport.runtime.console import Outcome
from hvexport.sources.user_code import import_metric

Folder = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A folder written by `build`.")]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--target", metavar="T", help=flags.TARGET_LIST, autocompletion=lambda: list(BACKENDS)
    ),
]
Threads = Annotated[int | None, typer.Option(metavar="N", help="Default: all cores.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help=flags.DEVICE)]
Provider = Annotated[str | None, typer.Option(metavar="NAME", help=flags.PROVIDER)]
CandidateName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="A candidate or a precision. Default: the selected one."),
]
Trust = Annotated[bool, typer.Option("--trust", help=flags.TRUST)]


def verify(
    bundle: Folder,
    val: Annotated[
        Path | None,
        typer.Option(metavar="IMAGES", help="Images to validate on. Default: the stored inputs."),
    ] = None,
    targets: Targets = None,
    threads: Threads = None,
    device: Device = None,
    provider: Provider = None,
    trust: Trust = False,
    metric: Annotated[
        str | None, typer.Option(metavar="FILE.py:FUNCTION", help="The metric given to `build`.")
    ] = None,
) -> Outcome:
    """Check a bundle's files, and validate its models on this machine."""
    with ExitStack() as cleanup:
        result = hvexport.verify(
            bundle,
            val,
            targets=targets or (),
            threads=threads,
            device=device,
            provider=provider,
            trust=trust,
            metric=None if metric is None else import_metric(metric, cleanup),
        )
    return Outcome(result, result.parts(), result.passed)


def bench(
    bundle: Folder,
    targets: Targets = None,
    threads: Annotated[
        list[str] | None, typer.Option(metavar="N,...", help=flags.THREAD_LIST)
    ] = None,
    batch: Annotated[list[str] | None, typer.Option(metavar="N,...", help=flags.BATCH_LIST)] = None,
    device: Device = None,
    provider: Provider = None,
    seconds: Annotated[float, typer.Option(help=flags.SECONDS)] = flags.DEFAULT_SECONDS,
    select: Annotated[bool, typer.Option("--select", help=flags.SELECT)] = False,
    profile: Annotated[bool, typer.Option("--profile", help=flags.PROFILE)] = False,
    ssh: Annotated[
        str | None, typer.Option(metavar="HOST", help="Run on this machine instead, through ssh.")
    ] = None,
    ssh_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="An ssh option, such as Port=2222; repeatable."),
    ] = None,
    python: Annotated[str, typer.Option(metavar="PATH", help="The Python on HOST.")] = "python3",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.json", help=flags.RESULTS)
    ] = None,
    trust: Trust = False,
) -> Outcome:
    """Check and time a bundle's candidates, here or over ssh."""
    from hvexport.runtime.bench.remote import Remote

    result = hvexport.bench(
        bundle,
        targets=targets or (),
        threads=flags.numbers(threads or ()),
        batches=flags.numbers(batch or ()),
        device=device,
        provider=provider,
        seconds=seconds,
        select=select,
        ssh=None if ssh is None else Remote(ssh, python, ssh_option or ()),
        output=output,
        trust=trust,
    )
    return Outcome(result, result.parts(profile), result.passed)


def predict(
    bundle: Folder,
    images: Annotated[
        list[Path], typer.Argument(metavar="IMAGE...", help="Images, folders or COCO JSON.")
    ],
    top: Annotated[int, typer.Option(metavar="N", help="Classes to show for each image.")] = 5,
    threshold: Annotated[
        float | None, typer.Option(metavar="SCORE", help="The lowest score of a box. Default: 0.3.")
    ] = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save masks, drawn boxes, COCO results or arrays here."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help="Default: the fastest that runs here.",
            autocompletion=lambda: list(BACKENDS),
        ),
    ] = None,
    candidate: CandidateName = None,
    threads: Threads = None,
    device: Annotated[
        str | None,
        typer.Option("--device", "--provider", metavar="NAME", help="The target's device."),
    ] = None,
    trust: Trust = False,
) -> Outcome:
    """Run a bundle on images: classes, masks, boxes or embeddings."""
    result = hvexport.predict(
        bundle,
        images,
        top=top,
        threshold=threshold,
        save=save,
        target=target,
        threads=threads,
        device=device,
        candidate=candidate,
        trust=trust,
    )
    return Outcome(result, [str(result)])


def package(
    bundle: Folder,
    format: Annotated[
        str,
        typer.Option(
            metavar="cpp|triton|ovms",
            help="A CMake project, or a model repository for Triton or OpenVINO Model Server.",
            autocompletion=lambda: ["cpp", "triton", "ovms"],
        ),
    ] = "cpp",
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="Default: BUNDLE-FORMAT."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="T",
            help="Default: for cpp the fastest that runs here, and for a server its usual one.",
            autocompletion=lambda: list(BACKENDS),
        ),
    ] = None,
    candidate: CandidateName = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The C++ namespace, or the model's name in the server."
        ),
    ] = None,
    trust: Trust = False,
) -> Outcome:
    """Write one candidate as a C++ project or a model repository."""
    result = hvexport.package(
        bundle, output, format, target=target, candidate=candidate, name=name, trust=trust
    )
    return Outcome(result, result.parts())


def report(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="BUNDLE...", help="Bundles, and any JSON files from `bench -o`."),
    ],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: report.html, .md or .csv."),
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="html|md|csv", help="Default: by the file's extension.")
    ] = None,
    images: Annotated[
        bool, typer.Option(help="Show the validation images on which INT8 differs most.")
    ] = True,
) -> Outcome:
    """Write a report on bundles and devices: HTML, Markdown or CSV."""
    path = hvexport.write_report(sources, output, format, images=images)
    return Outcome({"path": path}, [f"wrote {path}"])
