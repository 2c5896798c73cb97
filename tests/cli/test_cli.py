import errno
import json
import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_bundles import write_bundle, write_images

import hvexport
from hvexport import CheckFailed, InputError
from hvexport.runtime.console import Outcome, run_command


def run(*arguments):
    """The finished process, with `modules` set to the packages that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "hvexport", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    imports = [line for line in lines if line.startswith("import time:")]
    done.modules = {line.rpartition("|")[2].strip().split(".")[0] for line in imports}
    done.messages = [line for line in lines if not line.startswith("import time:")]
    return done


@pytest.mark.parametrize(
    ("argument", "shown"),
    [("--help", "--install-completion"), ("--version", hvexport.__version__), ("list", "hat-net")],
)
def test_quick_commands_import_nothing_heavy(argument, shown):
    done = run(argument)
    assert shown in done.stdout
    assert not done.modules & {"numpy", "torch", "onnx", "rich", "jinja2"}


@pytest.mark.parametrize("command", ["verify", "bench", "predict", "package", "report", "doctor"])
def test_commands_print_json_and_never_import_torch(tmp_path, command):
    bundle, images = write_bundle(tmp_path / "bundle"), write_images(tmp_path / "photos", 12)
    arguments = {
        "verify": [bundle, "--val", images],
        "bench": [bundle, "--target=openvino", "--seconds=0", "--threads=1,2"],
        "predict": [bundle, images / "red/0.png"],
        "package": [bundle, "-o", tmp_path / "project"],
        "report": [bundle, "-o", tmp_path / "report.html"],
        "doctor": [],
    }
    done = run(command, *arguments[command], "--json")
    assert done.returncode == 0, done.messages
    assert json.loads(done.stdout)
    assert not done.modules & {"torch", "onnx"}


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("b", ["build", "bench"]),
        ("build mixformer-b1 --tar", ["--target"]),
        ("onnx hat-net-t", ["hat-net-tiny"]),
        ("onnx ./net", []),
        ("build net.onnx --precision fp", ["fp32", "fp16"]),
        *(
            (f"{command} x --target o", ["onnxruntime", "openvino"])
            for command in ("onnx", "build", "verify", "bench", "predict", "package")
        ),
    ],
)
def test_bash_completes_commands_options_and_values(tmp_path, typed, offered):
    script = """eval "$(hvexport --show-completion)"
        COMP_WORDS=(hvexport "$@") COMP_CWORD=$#
        _hvexport_completion hvexport && echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", "-c", script, "bash", *typed.split()]
    printed = subprocess.check_output(command, env={"PATH": path}, cwd=tmp_path, text=True)
    assert printed.split() == offered


def test_exit_statuses(tmp_path):
    assert run("verify", write_bundle(tmp_path / "bad", gain=1.5)).returncode == 1
    assert run("verify", "--no-such-flag").returncode == 2
    done = run("verify", tmp_path / "absent")
    assert (done.returncode, done.stdout, len(done.messages)) == (2, "", 1)


@pytest.mark.parametrize(
    ("error", "status", "shown"),
    [
        (CheckFailed("too far"), 1, "too far"),
        (InputError("bad \x1b[2J name"), 2, r"bad \x1b[2J name"),
        (OSError(errno.ENOSPC, "No space left on device", "a.onnx"), 2, "a.onnx: No space left"),
        (KeyboardInterrupt(), 130, "interrupted"),
        (ValueError("one\ntwo"), 3, "unexpected ValueError: one two"),
    ],
)
def test_a_failure_is_one_line(capfd, error, status, shown):
    def command():
        raise error

    assert run_command(command, as_json=True) == status
    out, err = capfd.readouterr()
    assert err.startswith(f"error: {shown}")
    assert err.count("\n") == 1
    assert json.loads(out)["exit_status"] == status


def test_a_request_to_terminate_unwinds_like_ctrl_c():
    assert run_command(lambda: signal.raise_signal(signal.SIGTERM), as_json=False) == 130


def test_whatever_else_prints_goes_to_stderr(capfd):
    def command():
        print("a user's model")
        os.write(1, b"a native library")
        return Outcome({"error": float("inf")}, "")

    assert run_command(command, as_json=True) == 0
    out, err = capfd.readouterr()
    assert json.loads(out) == {"error": "inf"}
    assert "a user's model" in err
    assert "a native library" in err


def test_a_terminal_gets_drawn_tables_in_which_names_stay_text(tmp_path):
    write_bundle(tmp_path, name="[bold]net\x1b[2J")
    ours, terminal = pty.openpty()
    command = [sys.executable, "-m", "hvexport", "verify", tmp_path]
    subprocess.run(
        command,
        stdout=terminal,
        stderr=terminal,
        check=True,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "40"},
    )
    shown = os.read(ours, 1 << 16).decode()
    while select.select([ours], [], [], 0)[0]:
        shown += os.read(ours, 1 << 16).decode()
    assert "──" in shown and "onnxruntime/int8 *" in shown and "90%" in shown
    assert "[bold]net\\x1b[2J" in shown
    assert "──" not in subprocess.run(command, capture_output=True, text=True).stdout
