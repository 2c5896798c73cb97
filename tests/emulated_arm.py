"""Sets up an emulated aarch64 Python on x86-64 Debian: `python3 tests/emulated_arm.py FOLDER`.

`QEMU_CPU=cortex-a72 FOLDER/python` then has NumPy, Pillow, ONNX Runtime and OpenVINO. Everything
is unpacked into FOLDER from the machine's own apt and pip sources, so it needs no root rights.
"""

import platform
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WHEELS = ("numpy", "pillow", "onnxruntime", "openvino")
LAUNCHER = """\
#!/bin/sh
folder=$(cd "$(dirname "$0")" && pwd)
export PYTHONHOME="$folder/usr" PYTHONPATH="$folder/wheels" QEMU_LD_PREFIX="$folder"
# With this script as sys.executable, child processes are emulated too.
exec "$folder/usr/bin/qemu-aarch64" -0 "$folder/python" "$folder/usr/bin/python3" "$@"
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


class Apt:
    """An apt for one architecture, with its state in `folder` and nothing installed."""

    def __init__(self, folder, architecture, sources=None):
        self.folder = folder
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "archives/partial").mkdir(parents=True)
        (folder / "status").touch()
        self.settings = {
            "APT::Architecture": architecture,
            "APT::Architectures": architecture,
            "APT::Install-Recommends": "false",
            "APT::Sandbox::User": "root",  # apt's own user cannot write to a private folder
            "Acquire::Languages": "none",
            "Dir::Cache": folder,
            "Dir::State": folder,
            "Dir::State::status": folder / "status",
        }
        if sources:
            (folder / "sources.list").write_text(sources)
            self.settings |= {"Dir::Etc::SourceList": folder / "sources.list"}
            self.settings |= {"Dir::Etc::SourceParts": folder / "none"}
            (folder / "none").mkdir()
        self("update")

    def __call__(self, *arguments):
        flags = [f"-o{key}={value}" for key, value in self.settings.items()]
        return run("apt-get", "-qq", *flags, *arguments, cwd=self.folder / "archives")

    @property
    def downloads(self):
        return sorted(self.folder.glob("archives/*.deb"))


def download_qemu(scratch, mirror, release):
    """Debian 12's own QEMU shows the host's /proc/cpuinfo, on which ONNX Runtime crashes."""
    suite = f"{release}-backports" if release == "bookworm" else release
    apt = Apt(scratch / "qemu", "amd64", f"deb {mirror} {suite} main\n")
    apt("download", "qemu-user")
    return apt.downloads


def install_wheels(folder, python, glibc_minor):
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, glibc_minor + 1))]
    run(
        *(sys.executable, "-m", "pip", "install", "-qq", "--no-compile", "--only-binary=:all:"),
        *(f"--platform={tag}_aarch64" for tag in tags),
        *(f"--python-version={python}", f"--target={folder}", *WHEELS),
    )


def version_of(package, archives):
    """The first two numbers of a Debian package's version."""
    (archive,) = (path for path in archives if path.name.startswith(f"{package}_"))
    return run("dpkg-deb", "--field", archive, "Version").replace("-", ".").split(".")[:2]


def set_up(folder, scratch):
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    apt = Apt(scratch / "arm64", "arm64")
    apt("install", "--download-only", "python3", "libstdc++6")
    mirror = apt("indextargets", "--format=$(REPO_URI)", f"Codename: {release}").split()[0]
    python, glibc = (version_of(name, apt.downloads) for name in ("python3", "libc6"))
    with ThreadPoolExecutor() as pool:
        wheels = pool.submit(install_wheels, folder / "wheels", ".".join(python), int(glibc[1]))
        for archive in [*apt.downloads, *download_qemu(scratch, mirror, release)]:
            run("dpkg-deb", "--extract", archive, folder)
        wheels.result()
    if not (folder / "lib").exists():  # from Debian 13 on, no package holds this link
        (folder / "lib").symlink_to("usr/lib")
    # Written last, since `make` takes it as the sign that the set-up is whole.
    (folder / "python").write_text(LAUNCHER)
    (folder / "python").chmod(0o755)


def main():
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if platform.machine() != "x86_64" or not Path("/etc/debian_version").exists():
        sys.exit("error: the emulated aarch64 Python can be set up only on x86-64 Debian")
    folder = Path(sys.argv[1]).absolute()
    if folder.exists():
        sys.exit(f"error: {folder} exists: remove it, or name a new folder")
    folder.mkdir(parents=True)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            set_up(folder, Path(scratch))
    except subprocess.CalledProcessError as error:
        shutil.rmtree(folder)
        sys.exit(f"error: {Path(error.cmd[0]).name} failed, so nothing was set up")


if __name__ == "__main__":
    main()
