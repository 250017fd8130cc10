"""The code that a config names, which a site vets and a comparison watches for edits."""

import sys

import pytest
import yaml

from fedsim import InputError
from fedsim.comparisons.store import code_digests
from fedsim.config.checking import load_config
from fedsim.config.overrides import compose
from fedsim.site.allowed import config_at
from fedsim.site.settings import Site
from tests.support.helpers import unequal_table
from tests.support.sites import founded

STACK = ["model._target_=own_stack.Stack", "model.layers=[{_target_:own_layer.Layer}]"]


@pytest.fixture
def bundle(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder = founded(tmp_path / "study", "127.0.0.1:1", ["north"], 2).bundle("north")
    monkeypatch.chdir(folder)
    unequal_table().assign(stock=1.0).to_csv("rows.csv", index=False)
    (folder / "own_stack.py").write_text("def Stack(layers): ...")
    (folder / "own_layer.py").write_text("def Layer(): ...")
    settings = yaml.safe_load((folder / "site.yaml").read_text())
    settings |= {"data": {"path": "rows.csv"}, "modules": ["own_stack"]}
    (folder / "site.yaml").write_text(yaml.safe_dump(settings))
    yield folder
    for name in ("own_stack", "own_layer"):
        sys.modules.pop(name, None)


def test_a_column_named_stock_is_no_code(bundle):
    words = ["data=csv", "data.target=y", "strategy=fedavg", "data.public={stock:{low:0.5,high:9}}"]
    assert config_at(Site.open(bundle), compose(words)).data.public.keys() == {"stock"}


@pytest.mark.parametrize(
    "words", [["strategy=fedavg", *STACK], ["strategy=flower", "strategy.stock=own_layer.Layer"]]
)
def test_a_site_refuses_code_wherever_it_is_named(bundle, words):
    with pytest.raises(InputError, match=r"The run names own_layer\.Layer"):
        config_at(Site.open(bundle), compose(["data=csv", "data.target=y", *words]))


def test_an_edit_to_code_that_a_list_names_changes_the_digest(bundle):
    config = load_config(["strategy=fedavg", *STACK])
    before = code_digests(config)
    (bundle / "own_layer.py").write_text("def Layer(): return 1")
    assert code_digests(config) != before
