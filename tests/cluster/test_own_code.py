"""A site's factory and transform are its operator's, and a comparison sees edits to them."""

import json
import sys

import pytest
import yaml

from fedsim import InputError
from fedsim.comparisons.store import code_digests
from fedsim.config.checking import load_config
from fedsim.config.overrides import compose
from fedsim.site.allowed import config_at
from fedsim.site.data import SiteData
from fedsim.site.settings import Site
from tests.support.helpers import assert_same_model
from tests.support.sites import Wire, configure, founded

CODE = """
import numpy as np

def rows():
    return np.ones((9, 2)), np.arange(27).reshape(9, 3)

def flip(x):
    return -x
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    bundle = founded(tmp_path / "study", "127.0.0.1:1", ["north"], 2).bundle("north")
    (bundle / "north_code.py").write_text(CODE)
    (bundle / "unwanted.py").write_text("raise SystemExit")

    def opened(**data):
        stored = yaml.safe_load((bundle / "site.yaml").read_text())
        (bundle / "site.yaml").write_text(yaml.safe_dump(stored | {"data": data}))
        return Site.open(bundle)

    yield opened
    sys.modules.pop("north_code", None)


def test_the_operators_code_is_used(site):
    north = site(factory="north_code.rows", transform="north_code.flip")
    config = config_at(north, compose(["data=torch"]))
    assert config.data.transform == "north_code.flip"
    outline = SiteData(north, config, None).outline()
    assert outline["names"] == ["north"]
    assert outline["layout"]["the target"] == "labels of shape (3,)"


@pytest.mark.parametrize("key", ["factory", "transform"])
def test_a_runs_code_is_refused(site, key):
    with pytest.raises(InputError, match=rf"unwanted\.{key}"):
        config_at(
            site(factory="north_code.rows"), compose(["data=torch", f"data.{key}=unwanted.{key}"])
        )
    with pytest.raises(InputError, match="reader doesn't take"):
        config_at(site(path="north_code.py"), compose(["data=torch", f"data.{key}=unwanted.{key}"]))


def test_an_operators_slip_shows_at_the_start(site):
    with pytest.raises(InputError, match="Did you mean rows"):
        site(factory="north_code.row")


def test_an_analyst_needs_no_factory(tmp_path):
    folder = founded(tmp_path, "127.0.0.1:1", ["north"]).folder
    words = ["data=torch", "runtime=flower", f"runtime.cluster='{folder}'"]
    assert load_config(words).data.factory is None


@pytest.mark.parametrize("edited", ["some_rows", "some_flips"])
def test_an_edit_changes_the_digest(tmp_path, monkeypatch, edited):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    for name in ("some_rows", "some_flips"):
        (tmp_path / f"{name}.py").write_text(CODE)
    words = ["data=torch", "data.factory=some_rows.rows", "data.transform=some_flips.flip"]
    before = code_digests(load_config(words))
    (tmp_path / f"{edited}.py").write_text(CODE + "# edited")
    assert code_digests(load_config(words)) != before
    for name in ("some_rows", "some_flips"):
        sys.modules.pop(name, None)


def test_another_model_to_start_from_changes_the_digest(tmp_path):
    config, found = load_config(["strategy=fedavg", f"init='{tmp_path}'"]), []
    for weights in (b"first", b"other", b"first"):
        (tmp_path / "model.safetensors").write_bytes(weights)
        found.append(code_digests(config))
    assert found[0] == found[2] != found[1]


def test_a_token_model_trains_at_sites_on_a_text_that_the_server_lacks(run, tmp_path, monkeypatch):
    wire = Wire(founded(tmp_path / "study", "127.0.0.1:1", ["north", "south"], 2))
    wire.plug_in(monkeypatch)
    (tmp_path / "texts").mkdir()
    for site, text in (("north", "a Aa'a "), ("south", "Ab bA b")):
        rows = {"x": [text[end - 2 : end] for end in range(2, 7)], "y": list(text[2:])}
        file = tmp_path / f"texts/{site}.json"
        file.write_text(json.dumps({"user_data": {site: rows}}))
        configure(wire.cluster.bundle(site), data={"path": str(file)}, min_cell=None)
    words = "data=leaf data.test_fraction=0 model=transformer strategy.local.momentum=0.5 rounds=2"
    found = run(words, f"runtime=flower runtime.cluster={wire.cluster.folder}")
    assert_same_model(found, run(words, f"data.path={tmp_path}/texts"), 1e-6)
    assert not any("kept apart" in warning for warning in found.summary["warnings"])
