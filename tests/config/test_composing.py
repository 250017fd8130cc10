"""Composing a config from overrides and files."""

import hydra
import pytest

import fedsim
from fedsim.config import overrides
from fedsim.config.checking import load_config


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_values_are_set_as_hydra_sets_them_and_do_not_linger():
    words = ["data=mixture", "data.public={x1:{center:0,scale:1}}", "data.public.y=[a,b]"]
    words += ["seed=4", "rounds=${seed}", "seed=5", "model=mlp", "model.hidden=[3]"]
    with hydra.initialize_config_module("fedsim.conf", version_base="1.3"):
        expected = overrides.resolve(hydra.compose("config", overrides.prepare(words)))
    assert overrides.compose(words) == expected
    assert overrides.compose(["data=mixture", "model=mlp"])["data"]["public"] == {}


def test_an_edit_to_ones_own_option_is_seen(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    for width in (1, 2):
        (tmp_path / "conf/model/mine.yaml").write_text(f"width: {width}")
        assert overrides.compose(["model=mine"])["model"] == {"width": width}


def test_a_field_may_not_hide_a_member_of_the_base_class(tmp_path):
    (tmp_path / "hiding.py").write_text(
        "import dataclasses\nfrom fedsim.strategies.sgd.fedavg import FedAvg\n"
        "@dataclasses.dataclass\nclass Mine(FedAvg):\n    cohort: int"
    )
    with pytest.raises(fedsim.InputError, match=r"would hide Strategy\.cohort"):
        load_config(["strategy=fedavg", "strategy._target_=hiding.Mine", "strategy.cohort=3"])
