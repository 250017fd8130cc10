"""Text through a tiny random BERT."""

import re
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.numpy import load_file, save_file

import fedsim
from fedsim import InputError
from fedsim.base.settings import build
from fedsim.comparisons.design import config_of, design
from fedsim.config.checking import load_config
from fedsim.config.overrides import compose
from fedsim.data.tables.encoder import Encoder
from fedsim.engine.study import start
from fedsim.models import text as text_models
from tests.support.helpers import tensors

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

DEFAULTS = compose(["data=text"])["data"]
WORDS = ["good", "bad", "film", "plot", "the", "007", "7", "na", ",", '"']
AWKWARD = ['the "good"\nfilm, the plot', "007", "NA", "", "bad " * 40, "[PAD] film", "été"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    config = transformers.BertConfig(
        vocab_size=len(vocabulary),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=32,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.BertModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture
def data(bert):
    """Sorted by label, which one word gives away."""
    rng = np.random.default_rng(0)
    labels = np.repeat(["bad", "good"], 20)
    texts = [" ".join([y, *rng.choice(WORDS[2:5], rng.integers(4))]) for y in labels]
    save(texts, label=labels, site=np.arange(40) % 2)
    return f"data=text data.path=t.csv data.target=label data.encoder={bert} data.max_tokens=16"


def save(texts, name="t.csv", **columns):
    pd.DataFrame({"text": texts, **columns}).to_csv(name, index=False)


def reader(*overrides):
    """The `data` group alone, as Hydra is slow."""
    changes = OmegaConf.from_dotlist([w for w in " ".join(overrides).split() if w != "data=text"])
    return build("data", DEFAULTS | OmegaConf.to_container(changes.data))


def test_embeddings_are_those_of_each_text_alone(data, bert):
    save(AWKWARD, label=np.arange(len(AWKWARD)) % 2)
    source = reader(data).load()
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    model = transformers.AutoModel.from_pretrained(bert)
    for text, row in zip(AWKWARD, source.x, strict=True):
        inputs = tokenizer(text, truncation=True, max_length=16, return_tensors="pt")
        np.testing.assert_allclose(row, model(**inputs)[0][0].mean(0).detach(), atol=1e-5)
    assert "1 rows have no text" in source.warnings[0]

    save(["007"], "new.csv")  # alone in its column, it could pass for the number 7
    new = reader(data).read_new(reader(data).path.with_name("new.csv"), {})
    np.testing.assert_allclose(new.x[0], source.x[1], atol=1e-5)


def test_the_cache_is_private_and_follows_texts_encoder_and_settings(data, bert, tmp_path):
    own = shutil.copytree(bert, tmp_path / "own")
    data += " data.encoder=own"
    first = reader(data).load().x
    (file,) = (tmp_path / "cache/fedsim/embeddings").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Encoder, "embed")
        np.testing.assert_array_equal(reader(data).load().x, first)
    file.write_bytes(file.read_bytes()[:200])
    np.testing.assert_array_equal(reader(data).load().x, first)

    assert not np.allclose(reader(data, "data.max_tokens=4").load().x, first)
    weights = {name: 2 * w for name, w in load_file(own / "model.safetensors").items()}
    save_file(weights, own / "model.safetensors", {"format": "pt"})
    changed = reader(data).load().x
    assert not np.allclose(changed, first)
    save(["plot"] * 40, label=[0, 1] * 20)
    assert not np.allclose(reader(data).load().x, changed)


def test_rows_are_sampled_and_dropped_with_their_labels(data):
    ids = data + " data.form=tokens data.client=site"
    source = reader(ids, "data.max_rows=10").load()
    assert len(source.x) == len(source.client) == 10 and set(source.y) == {"good", "bad"}
    assert [WORDS[int(i) - 5] for i in source.x[:, 0, 1]] == list(source.y)

    save(["good", " ", "bad"], label=["p", "p", "q"], site=["a", "b", "c"])
    source = reader(ids, "data.missing=drop").load()
    assert list(source.y) == ["p", "q"] and list(source.client.categories) == ["a", "c"]
    with pytest.raises(InputError, match="line 3, column text: the text is empty"):
        reader(ids, "data.missing=error").load()


@pytest.mark.parametrize(
    "model", ["strategy.lr=0.5 rounds=10", "model=bert data.form=tokens strategy.lr=0.1 rounds=10"]
)
def test_a_run_learns_and_predicts_from_another_folder(
    run, data, bert, model, tmp_path, monkeypatch
):
    shutil.copytree(bert, "own")
    done = run(data, "data.encoder=own data.client=site evaluate_every=0", model)
    save(["good film", "bad,\nthe plot"], "new.csv")
    monkeypatch.chdir(bert)
    assert list(fedsim.load(done.folder).predict(tmp_path / "new.csv").prediction) == [
        "good",
        "bad",
    ]


@pytest.mark.parametrize("name", ["bisr_imdb", "bisr_imdb_full", "bisr_imdb_finetune"])
@pytest.mark.slow
def test_experiments(data, bert, name):
    small = f"data.path=t.csv data.encoder={bert} data.max_tokens=16 participation.per_round=4"
    plan = design([f"experiment={name}", "rounds=2", *small.split()])
    assert len({str(plan.grid(label)) for label in plan.methods}) == 1
    *_, case = plan.cases()
    runs = {label: start(config_of(plan.candidates(label, case)[0])) for label in plan.methods}
    assert runs["no_privacy"].summary["privacy"] is None
    done = runs["bisr"]
    privacy = done.summary["privacy"]
    assert (privacy["epsilon"], privacy["delta"], privacy["unit"]) == (9, 1e-5, "example")
    assert privacy["amplification"] == "none"
    if name.endswith("finetune"):
        before = load_file(bert / "model.safetensors")
        for key in (key for key in before if "pooler" not in key):
            assert np.any(tensors(done)[f"encoder.body.{key}"] != before[key]), key


def test_a_hub_name_is_fetched_only_when_asked_and_only_once(data, bert, tmp_path, monkeypatch):
    asked, home = [], tmp_path / "hub/models--some--bert"

    def fetch(name, allow_patterns):
        asked.append(name)
        assert not any(pattern.endswith((".py", ".bin", "*")) for pattern in allow_patterns)
        (home / "refs").mkdir(parents=True)
        (home / "refs/main").write_text("0" * 40)
        return shutil.copytree(bert, home / "snapshots" / ("0" * 40))

    monkeypatch.setattr(hub, "snapshot_download", fetch)
    with pytest.raises(InputError, match=r"data\.download=true"):
        reader(data, "data.encoder=some/bert").load()
    for download in ("true", "true", "false"):
        reader(data, f"data.encoder=some/bert data.download={download}").load()
    assert asked == ["some/bert"]


def test_the_model_takes_no_encoder_but_the_datas(data, bert):
    config = load_config([*data.split(), "model=bert", "model.encoder=/elsewhere"])
    assert config.model.arguments == {"encoder": str(bert)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.text=review", r"no column review \(data.text\)"),
        ("data.text=label", "both data.target and data.text"),
        ("data.features=[site]", "no setting data.features"),
        ("data.max_tokens=33", "the encoder takes 32"),
        ("data.encoder=/no/such", "there is no folder"),
        ("data.encoder=no/such/folder", "is no folder"),
        ("data.form=tokens data.scale=standard", "would change the token ids"),
    ],
)
def test_bad_settings(data, overrides, message):
    with pytest.raises(InputError, match=message):
        reader(data, overrides).load()


def test_a_run_says_what_it_lacks(run, data):
    with pytest.raises(InputError, match=r"data\.client=COLUMN"):
        run(data)
    with pytest.raises(InputError, match=r"data\.form=tokens"):
        run(data, "data.client=site model=bert")


def test_bad_encoders(data, bert, tmp_path, monkeypatch):
    own = shutil.copytree(bert, tmp_path / "own")
    weights, load = own / "model.safetensors", reader(data, "data.encoder=own").load
    save_file(dict(list(load_file(weights).items())[1:]), weights, {"format": "pt"})
    with pytest.raises(InputError, match="lack"):
        load()
    weights.write_bytes(b"damaged")
    with pytest.raises(InputError, match="can't be loaded"):
        load()
    weights.rename(own / "pytorch_model.bin")
    with pytest.raises(InputError, match="no safetensors weights"):
        load()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"flwr-fedsim\[text\]"):
        load()


def test_an_encoders_own_code_is_never_run(data, bert, tmp_path):
    own = shutil.copytree(bert, tmp_path / "own")
    (own / "mine.py").write_text("open('ran', 'w')")
    (own / "config.json").write_text('{"model_type": "mine", "auto_map": {"AutoConfig": "mine.C"}}')
    with pytest.raises(InputError, match="no code of its own"):
        reader(data, "data.encoder=own").load()
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_private_lora_needs_no_other_keys_and_moves_only_its_own_weights(run, data, bert):
    words = (
        "model=lora model.layers=1 data.client=site privacy=bisr privacy.noise_source=seed rounds=3"
    )
    result = run(data, words)
    assert result.summary["strategy"] == "dp_sgd"
    found = {
        name.removeprefix("encoder.body.").replace(".frozen", ""): value.numpy()
        for name, value in result.module().state_dict().items()
    }
    for name, value in load_file(bert / "model.safetensors").items():
        if "pooler" not in name:
            np.testing.assert_array_equal(found.pop(name), value, err_msg=name)
    own = [value for name, value in found.items() if re.search("up|down|head", name)]
    assert sum(value.size for value in own) == 2 * (4 * 16 + 16 * 4) + 16 + 1
    assert all(value.all() for value in own)
    with pytest.raises(InputError, match="has 1 layers that model=lora can adapt"):
        run(data, "model=lora data.client=site")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg strategy.lr=0.5", "dp_sgd strategy.clip=0.01"])
def test_loras_lower_layers_are_run_once_with_the_plain_loops_result(
    run, data, bert, tmp_path, monkeypatch, method
):
    config = transformers.BertConfig.from_pretrained(bert, num_hidden_layers=3)
    transformers.BertModel(config).save_pretrained(deep := tmp_path / "deep")
    transformers.AutoTokenizer.from_pretrained(bert).save_pretrained(deep)
    words = f"{data} data.encoder={deep} model=lora data.client=site strategy={method} rounds=4"
    calls, forward = [], text_models._Lower.forward
    monkeypatch.setattr(
        text_models._Lower, "forward", lambda *a: calls.append(len(a[1])) or forward(*a)
    )
    fast = tensors(run(words))
    assert calls[2:] == [32]  # after two trials, all the training rows
    monkeypatch.setattr(text_models, "KNOWN", ())
    for name, value in tensors(run(words)).items():
        np.testing.assert_allclose(fast[name], value, rtol=1e-3, atol=1e-7, err_msg=name)
    assert len(calls) == 3


class Lora(torch.nn.Module):
    def __init__(self, outputs, encoder):
        from peft import LoraConfig, get_peft_model

        super().__init__()
        body = transformers.AutoModel.from_pretrained(encoder)
        self.body = get_peft_model(body, LoraConfig(r=2, target_modules=["query", "value"]))
        self.head = torch.nn.Linear(body.config.hidden_size, outputs)

    def forward(self, x):
        ids, real = x[:, 0].long(), 1 - x[:, 1]
        states = self.body(input_ids=ids, attention_mask=real).last_hidden_state
        return self.head((states * real[..., None]).sum(1) / real.sum(1, keepdim=True))


@pytest.mark.slow
@pytest.mark.parametrize("private", [False, True])
def test_with_lora_only_the_adapters_and_the_head_move(run, data, bert, private):
    pytest.importorskip("peft")
    words = f"data.form=tokens data.client=site model._target_={__name__}.Lora model.encoder={bert}"
    adam = "strategy.local.optimizer=adam strategy.lr=0.05 rounds=6"
    rehearsal = "strategy=dp_sgd privacy=gaussian privacy.noise_source=seed rounds=2"
    result = run(data, words, rehearsal if private else adam)

    trained = 2 * (2 * 16 + 16 * 2) + 16 + 1  # two adapters of rank 2, and the head
    saved = load_file(result.folder / "checkpoint/state.safetensors")
    assert saved["server/parameters"].shape == (trained,)
    assert max(array.size for array in saved.values()) == trained
    found = {
        name.removeprefix("body.base_model.model.").replace(".base_layer", ""): value.numpy()
        for name, value in result.module().state_dict().items()
    }
    for name, value in load_file(bert / "model.safetensors").items():
        np.testing.assert_array_equal(found[name], value, err_msg=name)
    assert sum(value.all() for name, value in found.items() if "lora_B" in name) == 2  # from zero
    if not private:
        assert result.summary["bytes_sent"] <= 6 * 2 * trained * 8
        assert result.summary["metrics"]["test_auc"] > 0.9
