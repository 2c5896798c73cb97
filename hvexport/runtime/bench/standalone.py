"""The command line of `bench.pyz`, for a device that has NumPy and one runtime."""

import argparse
import sys
from pathlib import Path

from hvexport.runtime.bench import flags
from hvexport.runtime.console import Outcome, run_command


def main() -> int:
    parser = argparse.ArgumentParser(prog="python3 bench.pyz", description=flags.BENCH)
    add = parser.add_argument
    add("bundle", nargs="?", default=Path(sys.argv[0]).parent, help="Default: this file's folder.")
    add("--target", action="append", default=[], help=flags.TARGET_LIST)
    add("--threads", action="append", default=[], metavar="N,...", help=flags.THREAD_LIST)
    add("--batch", action="append", default=[], metavar="N,...", help=flags.BATCH_LIST)
    add("--device", help=flags.DEVICE)
    add("--provider", help=flags.PROVIDER)
    add("--seconds", type=float, default=flags.DEFAULT_SECONDS, help=flags.SECONDS)
    add("--select", action="store_true", help=flags.SELECT)
    add("--profile", action="store_true", help=flags.PROFILE)
    add("--trust", action="store_true", help=flags.TRUST)
    add("-o", "--output", type=Path, help=flags.RESULTS)
    add("--json", action="store_true", help=flags.JSON)
    add("-q", "--quiet", action="store_true", help=flags.QUIET)
    add(flags.SERVE, type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    return run_command(lambda: _bench(arguments), arguments.json, arguments.quiet)


def _bench(arguments: argparse.Namespace) -> Outcome:
    # Imported here, so that a missing NumPy is reported like any other failure.
    from hvexport.runtime.bench.remote import serve
    from hvexport.runtime.bench.selection import bench
    from hvexport.runtime.bundle.folder import Bundle

    if arguments.serve:
        return Outcome(serve(Bundle(arguments.bundle), arguments.serve))
    result = bench(
        arguments.bundle,
        targets=arguments.target,
        threads=flags.numbers(arguments.threads),
        batches=flags.numbers(arguments.batch),
        device=arguments.device,
        provider=arguments.provider,
        seconds=arguments.seconds,
        select=arguments.select,
        output=arguments.output,
        trust=arguments.trust,
    )
    return Outcome(result, result.parts(arguments.profile), result.passed)
