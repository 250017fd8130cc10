"""The hardware, the versions, and the memory in use."""

import platform
import re
from importlib import metadata
from pathlib import Path

import psutil

PACKAGES = ("flwr-fedsim", "flwr", "torch", "numpy", "pandas", "opacus", "ray")


def describe() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores, memory = len(psutil.Process().cpu_affinity()), psutil.virtual_memory().total
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in PACKAGES)
    return (
        f"{named[1] if named else platform.machine()}, {cores} cores, {memory / 1e9:.0f} GB; "
        f"load {psutil.getloadavg()[0]:.1f} at the start.\n"
        f"Linux {platform.release()}, Python {platform.python_version()}, {versions}.\n"
        "Cells are the median (least–most)."
    )


def peak_gigabytes() -> float:
    """Of this process. `getrusage` would count its parent's memory from before the exec."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e9
