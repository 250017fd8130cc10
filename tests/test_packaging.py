"""The wheel, and the rules on what may import what."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.helpers import fedsim_command

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_default_job_runs_from_a_wheel(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    installed = {
        p.relative_to(tmp_path / "site").as_posix().removeprefix("fedsim/")
        for p in (tmp_path / "site").rglob("*")
    }
    for folder in ("fedsim", "strategies", "clients", "conf"):
        for path in (source / folder).rglob("*.*"):
            assert path.relative_to(source).as_posix().removeprefix("fedsim/") in installed
    done = fedsim_command(
        "run", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    )
    assert "groups, with log-likelihood" in done.stdout, done.stderr


def test_the_import_rules_can_fail(tmp_path):
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    for folder in ("fedsim", "strategies", "clients"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.pyc"))
    wrong = {
        "fedsim/base/upwards.py": "def lazily():\n    import fedsim.engine.loop",
        "fedsim/base/naming.py": "from fedsim import strategies",
        "strategies/reaching.py": "import fedsim.engine.loop",
        "strategies/crossing.py": "import fedsim.clients.sgd",
        "strategies/hen.py": "from . import egg",
        "strategies/egg.py": "from . import hen",
    }
    for name, text in wrong.items():
        (tmp_path / name).write_text(text)

    def complaints(tool, *words):
        command = [Path(sys.executable).with_name(tool), *words, "--no-cache"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 1, done.stderr
        return done.stdout

    broken = complaints("lint-imports")
    assert "fedsim.base.upwards -> fedsim.engine.loop" in broken
    assert "strategies.reaching -> fedsim.engine.loop" in broken
    assert "No cycles BROKEN" in broken
    banned = json.loads(complaints("ruff", "check", "--select=TID251", "--output-format=json"))
    assert {Path(each["filename"]).name for each in banned} == {"naming.py", "crossing.py"}
