"""The fixtures that every test can ask for."""

import os
from pathlib import Path

import pytest

import fedsim  # switches off Flower's and Ray's calls home before anything imports them
from fedsim.engine import loop


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("FEDSIM_DATA"):
        pytest.skip("FEDSIM_DATA does not name a folder of real data sets")
    return Path(os.environ["FEDSIM_DATA"]).absolute()


@pytest.fixture
def run(tmp_path):
    """Runs an experiment into a new folder. Each argument may hold several overrides."""
    folders = (tmp_path / f"run{number}" for number in range(10_000))

    def start(*overrides):
        words = [word for text in overrides for word in text.split()]
        return fedsim.run([*words, f"out='{next(folders)}'"])

    return start


@pytest.fixture
def eager_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "CHECKPOINT_SHARE", 1e9)


@pytest.fixture
def train(tmp_path):
    """As `run`, for a module and data from Python, with the batches of tests.support.loops."""
    from tests.support.loops import WORDS

    folders = (tmp_path / f"trained{number}" for number in range(10_000))

    def start(model, data, words="", **more):
        return fedsim.run(f"{WORDS} {words} out={next(folders)}", data=data, model=model, **more)

    return start
