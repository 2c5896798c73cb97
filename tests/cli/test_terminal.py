"""The stages that a long command shows, and the sentence that ends a build."""

import logging
import os
import pty
import re
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from tiny_bundles import candidate, manifest_for

from hvexport.export.stages import Stage, Stages
from hvexport.report.build_table import bundle_notes
from hvexport.report.conclusion import conclusion
from hvexport.report.terminal import RichDisplay
from hvexport.runtime.progress import Display, log, track

STAGES = Stage("Loading", 1), Stage("Calibrating", 1), Stage("Building", 2)


def work():
    with Stages(*STAGES) as stages:
        log.info("reading")
        stages.skip(STAGES[1])
        stages.begin(STAGES[2])
        for _ in stages.steps(["a", "[b]"], "building {}".format):
            list(track(range(3), "validating"))
        log.warning("careful")
    log.info("after")


def test_a_log_gets_numbered_stages_with_their_details(capsys):
    with Display().showing_progress(quiet=False):
        work()
    assert re.sub(r"after \d+ s", "after N s", capsys.readouterr().err).splitlines() == [
        "[1/3] Loading",
        "      reading",
        "[2/3] Calibrating: not needed (25% done after N s)",
        "[3/3] Building (50% done after N s)",
        "      building a",
        "      building [b]",
        "warning: careful",
        "after",
    ]


def test_quiet_shows_only_warnings(capsys):
    with Display().showing_progress(quiet=True):
        work()
    assert capsys.readouterr().err == "warning: careful\n"


def test_a_caller_of_the_api_gets_the_stages_through_logging(caplog, capsys):
    with caplog.at_level(logging.INFO, "hvexport"):
        work()
    assert caplog.messages[:2] == ["[1/3] Loading", "reading"] and not capsys.readouterr().err


def test_a_terminal_gets_one_bar_that_never_goes_back(monkeypatch):
    ours, theirs = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with os.fdopen(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        with RichDisplay().showing_progress(quiet=False):
            work()
        shown = ""
        while "after" not in shown:
            shown += os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    percents = [int(number) for number in re.findall(r"(\d+)%", shown)]
    assert percents == sorted(percents) and percents[-1] == 75
    assert "[3/3] Building" in shown and "validating: 3/3" in shown and "building a" not in shown


def built(**changes):
    int8 = candidate("int8", "native", "int8", "int8.so", ms=0.5)
    int8.accuracy.metrics.update(agreement=0.99, top1=0.8, reference_top1=0.805)
    candidates = [candidate("fp32", "openvino", "fp32", "fp32.xml"), replace(int8, **changes)]
    return manifest_for(candidates)


@pytest.mark.parametrize(
    ("manifest", "sentence"),
    [
        (
            built(),
            "Selected native/int8, which is 8.0x as fast as PyTorch, with 99.0% agreement and "
            "80.0% top-1 (PyTorch: 80.5%); next, run `hvexport predict 'my net' IMAGE`.",
        ),
        (built(accuracy=None), "accuracy unchecked; next, run `hvexport verify 'my net' --val"),
        (
            replace(built(), busy=True),
            "Selected native/int8, a default, since the machine was busy, with 99.0% agreement",
        ),
    ],
)
def test_a_build_ends_with_its_choice_and_the_next_command(manifest, sentence):
    assert sentence in conclusion(manifest, Path("my net"))


def test_fp32_gets_no_note_on_its_accuracy():
    manifest = built()
    for item in manifest.kept:
        item.accuracy.limits.append("top-1 loss 0.0 points")
    assert [note.split(",")[0] for note in bundle_notes(manifest)[1:]] == ["native/int8"]
