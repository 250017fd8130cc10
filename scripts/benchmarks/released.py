"""The released commit, as a contestant. It borrows this environment's libraries."""

import io
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.bench import Bench, Failure

COMMIT = "1e875ac"
ROOT = Path(__file__).parents[2]
INSTALLED_INSIDE = ("clients", "conf", "strategies")


def python(bench: Bench) -> Path:
    """An interpreter whose `fedsim` is the released one, for `bench.worker` or `bench.fresh`.

    Of the jobs in `ours`, it can do `run` and `timed_run`.
    """
    site = bench.folder / "released"
    script = site / "python"
    if not script.exists():
        _unpack(site)
        path = f"{shlex.quote(str(site))}${{PYTHONPATH:+:$PYTHONPATH}}"
        script.write_text(f'#!/bin/sh\nPYTHONPATH={path} exec {shlex.quote(sys.executable)} "$@"\n')
        script.chmod(0o755)
        subprocess.run([script, "-m", "compileall", "-q", site], check=True)  # as pip would
    return script


def _unpack(site: Path) -> None:
    command = ["git", "archive", COMMIT, "fedsim", *INSTALLED_INSIDE]
    done = subprocess.run(command, cwd=ROOT, capture_output=True)
    if done.returncode:
        raise Failure(f"This needs a clone with commit {COMMIT}: {done.stderr.decode().strip()}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(site, filter="data")
    for name in INSTALLED_INSIDE:
        (site / name).rename(site / "fedsim" / name)
