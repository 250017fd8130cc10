"""What an option declares in its file, and what the comparison and the report make of it."""

import json
from pathlib import Path

import pytest

import fedsim
from fedsim.comparisons.design import design
from fedsim.comparisons.suitable import with_suitable_methods
from fedsim.config import catalogue, overrides
from fedsim.config.checking import check, load_config
from fedsim.config.overrides import as_words
from fedsim.report.client_charts import group_charts, weight_charts
from fedsim.report.runs import Entry, RunSet
from fedsim.report.scoring import Metric
from fedsim.report.standings import Row
from fedsim.report.table import caveats
from tests.support.helpers import save, unequal_table
from tests.support.own_files import write

RATES = "strategy.lr=0.01,0.03,0.1,0.3"
CLIPPED = "strategy.lr=0.03,0.1,0.3 strategy.clip=0.03,0.3,3"
DITTO = f"ditto {RATES} strategy.mu=0.1,1"
TRAINED = [f"{name} {RATES}" for name in ("local", "pooled", "fedavg", "scaffold")]
TRAINED += [f"ifca {RATES} strategy.restarts=1", f"finetune {RATES}", DITTO, f"qagg {RATES}"]
EXACT = ["local", "pooled strategy.ridge=auto", f"fedavg {RATES}", f"scaffold {RATES}", "fedem"]
EXACT += [f"ifca {RATES} strategy.components=2,4", "blend", DITTO, "qagg", "mixed"]
MINE = "strategy/mine.yaml"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def data(classes=None):
    return save(unequal_table(clients=4, classes=classes), Path.cwd())


def picked(classes=None, more=""):
    """Each method, with the words of its grid."""
    methods = with_suitable_methods(design(f"{data(classes)} {more}".split())).methods
    return [
        " ".join(as_words({k: ",".join(v) for k, v in own.items()})).removeprefix("strategy=")
        for own in methods.values()
    ]


@pytest.mark.parametrize(
    ("classes", "more", "expected"),
    [
        (None, "", EXACT),
        (None, "model=mlp", TRAINED),
        (2, "", [*TRAINED, "glm"]),
        (3, "", TRAINED),
        (
            2,
            "privacy=gaussian",
            [f"{n} {CLIPPED}" for n in ("fedavg", "fedavgm", "clip21_sgd2m", "dp_sgd")],
        ),
    ],
)
@pytest.mark.slow
def test_the_built_in_methods_and_their_grids(classes, more, expected):
    assert picked(classes, more) == expected


@pytest.mark.slow
def test_real_sites_are_not_pooled(monkeypatch):
    monkeypatch.setattr("fedsim.config.config.Runtime.deployed", True)
    assert picked() == [each for each in EXACT if not each.startswith("pooled")]


@pytest.mark.slow
def test_a_method_of_ones_own_joins_in_and_inherits_nothing():
    suits = "{trained: {lr: [1, 2]}, two_classes: {batch_size: [null, 4], shuffle: false}}"
    write(MINE, f"defaults: [fedavg, _self_]\n_about_: {{rank: 0, suits: {suits}}}")
    write("strategy/child.yaml", "defaults: [mine, _self_]")
    write("strategy/broken.yaml", "[")
    assert picked() == EXACT
    assert picked(3) == ["mine strategy.lr=1,2", *TRAINED]
    assert picked(2)[0] == "mine strategy.batch_size=null,4 strategy.shuffle=false"


def test_it_is_never_a_setting():
    write(MINE, "defaults: [fedavg, _self_]\n_about_:\n  suits:\n    trained:\n      lr: 1  # no")
    write("strategy/whole.yaml", "# @package _global_\nstrategy._about_.rank: 1\nstrategy.lr: 1")
    for word in ("strategy=mine", "strategy=whole", "strategy=fedprox", "model=bert"):
        assert "_about_" not in json.dumps(overrides.compose([word])) + catalogue.describe(word)
    listed = [" ".join(line.split()) for line in catalogue.describe("strategy=mine").splitlines()]
    assert "strategy.lr=0.05 the clients' learning rate" in listed  # and not the block's comment


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (MINE, "_about_: [private]", "must hold `key: value`"),
        (MINE, "_about_: {suit: {}}", "Did you mean _about_.suits"),
        (MINE, "_about_: {suits: [private]}", "_about_.suits=.* dictionary"),
        (MINE, "_about_: {suits: {linear: {}}}", "linear.* 'least_squares'"),
        (MINE, "_about_: {suits: {private: {lr: []}}}", "suits.private.lr is empty"),
        (MINE, "_about_: {rank: first}", "_about_.rank=first"),
        (MINE, "_about_: {charts: [pie]}", "pie.* 'weights'"),
        (MINE, "_about_: {note: Hello}", "Add `name: mine`"),
        ("model/mine.yaml", "_about_: {from_data: [path]}", "Add its `_target_`"),
        ("experiment/mine.yaml", "strategy._about_.rank: 1", "option's own file"),
    ],
)
def test_a_mistake_is_refused_by_name(file, text, message):
    write(file, f"defaults: [fedavg, _self_]\n{text}" if file == MINE else text)
    with pytest.raises(fedsim.InputError, match=f"{file}: .*{message}"):
        load_config([f"{Path(file).parent}=mine"])


def test_it_is_no_word_of_a_command():
    with pytest.raises(fedsim.InputError, match="option's own file"):
        load_config(["strategy._about_.rank=1"])


def test_a_model_takes_its_keys_from_the_data_even_in_a_tree_from_elsewhere():
    tree = overrides.compose(["data=text", "data.path=t.csv", "data.target=y", "model=bert"])
    tree["model"]["encoder"] = "elsewhere"
    assert check(tree).tree["model"]["encoder"] == tree["data"]["encoder"]
    write("model/mine.yaml", "_target_: scaled_model.net\n_about_: {from_data: scale}")
    Path("scaled_model.py").write_text("def net(inputs, outputs, scale): ...")
    assert load_config(["model=mine", "data.scale=none"]).model.arguments == {"scale": "none"}


@pytest.mark.parametrize(
    ("parent", "text", "drawn"),
    [
        ("blend", "", False),
        ("blend", "name: mine", True),
        ("blend", "name: mine\n_about_: {charts: [groups]}", False),
        ("fedem", "name: mine\ncomponents: 1", True),
        ("fedem", "name: mine\ncomponents: 1\n_about_: {charts: []}", False),
    ],
)
def test_a_method_draws_what_it_declares(run, parent, text, drawn):
    write(MINE, f"defaults: [{parent}, _self_]\n{text}")
    study = RunSet([Entry(run(data(), "strategy=mine"), "mine", {}, 0.0)], "test_mse")
    assert bool([*weight_charts(study), *group_charts(study)]) == drawn


def test_notes_follow_the_ranks(run):
    write(MINE, "defaults: [local, _self_]\nname: mine\n_about_: {note: Mine is odd.}")
    names = ("mine", "pooled", "local")
    rows = [Row(name, {}, runs=[run(data(), f"strategy={name}")]) for name in names]
    notes = list(caveats(rows, Metric("test_mse")))
    assert [note.split()[0] for note in notes[-3:]] == ["local", "pooled", "Mine"]
