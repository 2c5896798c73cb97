"""How to install TensorRT and CUDA's bindings on this machine."""

import platform


def is_jetson() -> bool:
    """The same test by which TensorRT's pip package refuses to install."""
    return "tegra" in platform.release()


def tensorrt_hint() -> str:
    if is_jetson():
        return (
            "on a Jetson it comes with JetPack 6.1 or later (sudo apt install nvidia-jetpack), "
            "not from pip. Use the system's python3, or a venv made with --system-site-packages"
        )
    return "pip install 'hvexport[tensorrt]', or 'hvexport[tensorrt-rtx]' to build with no GPU"


def bindings_hint() -> str:
    """The bindings' major version must not be newer than the driver's CUDA version."""
    pinned = "pip install 'cuda-bindings==12.*'"
    if is_jetson():
        return f"on JetPack 6, {pinned}; on JetPack 7, pip install 'cuda-bindings==13.*'"
    return f"pip install cuda-bindings, or {pinned} if nvidia-smi shows CUDA 12"
