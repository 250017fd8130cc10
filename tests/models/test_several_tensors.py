"""Rows of several tensors, Hugging Face's models as they come, and their frozen weights."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import StackDataset, TensorDataset

import fedsim
from tests.support import loops
from tests.support.helpers import scale_noise, tensors


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.kinds, self.values = nn.Embedding(5, 3), nn.Linear(4, 3)

    def forward(self, values, kind):
        return self.values(values) + self.kinds(kind)


FORMS = {
    "tuple": TensorDataset,
    "nested": lambda x, kind, y: StackDataset(TensorDataset(x, kind), y),
    "dict": lambda x, kind, y: StackDataset(kind=kind, labels=y, values=x, note=["n"] * len(y)),
    "dict and target": lambda x, kind, y: StackDataset(StackDataset(values=x, kind=kind), y),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("lazy", [False, True])
def test_several_tensors_are_passed_in_order_or_by_name(train, form, lazy):
    net = Two()
    data = {k: (x, torch.arange(len(y)) % 5, y) for k, (x, y) in loops.problem(3)[1].items()}
    run = train(
        net, {k: FORMS[form](*rows) for k, rows in data.items()}, f"rounds=2 data.lazy={lazy}"
    )

    def loss(module, x, kind, y):
        return nn.functional.cross_entropy(module(x, kind), y)

    loops.assert_ends_at(run, loops.fedavg(net, data, 2, loss=loss))
    x, kind, y = map(torch.cat, zip(*data.values(), strict=True))
    assert run.summary["metrics"]["train_log_loss"] == pytest.approx(
        loss(run.module(), x, kind, y).item(), rel=1e-5
    )


@pytest.mark.parametrize(
    ("rows", "words", "message"),
    [
        ([{"values": [0.0], "kind": 1}], "", "Add its target as `labels`"),
        ([{"a": [1], "labels": 0}, {"a": [1, 2], "labels": 1}], "", "Give all rows one shape"),
        ([{"a": [1], "labels": 0}, {"b": [1], "labels": 1}], "", "Give all rows one shape"),
        ([{"a": [1.0], "labels": 0}, {"a": [np.nan], "labels": 1}], "", "row 1 .* is missing"),
        ([{"a": 2**24, "labels": 0}], "", "Renumber it"),
        ([{"text": "words", "labels": 0}], "", "Tokenize it"),
        (
            [{"a": [1], "labels": 0}, {"a": [2], "labels": 1}],
            "data.scale=standard",
            "no data.scale",
        ),
    ],
)
def test_rows_that_cannot_be_passed_are_refused(train, rows, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        train(Two(), {"only": rows}, words)


def adapted(kind, seed=0):
    """A tiny model with peft's LoRA, and no dropout."""
    import peft
    import transformers as hf

    torch.manual_seed(seed)
    if kind == "causal":
        config = hf.GPT2Config(
            vocab_size=30,
            n_positions=8,
            n_embd=16,
            n_layer=1,
            n_head=2,
            resid_pdrop=0,
            embd_pdrop=0,
            attn_pdrop=0,
        )
        model, task, layers = hf.AutoModelForCausalLM.from_config(config), "CAUSAL_LM", ["c_attn"]
    else:
        config = hf.BertConfig(
            vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
            intermediate_size=16, hidden_dropout_prob=0, attention_probs_dropout_prob=0,
            num_labels=1 if kind == "number" else 3,
        )  # fmt: skip
        model = hf.AutoModelForSequenceClassification.from_config(config)
        task, layers = "SEQ_CLS", ["query", "value"]
    lora = peft.LoraConfig(task_type=task, r=2, target_modules=layers, init_lora_weights=False)
    return peft.get_peft_model(model, lora)


def texts(kind):
    """For each client: ids, a mask with some padding, and labels."""
    generator, data = torch.Generator().manual_seed(0), {}
    for name, rows in (("a", 13), ("b", 9)):
        ids = torch.randint(1, 25, (rows, 6), generator=generator)
        mask = (torch.arange(6) < torch.randint(2, 7, (rows, 1), generator=generator)).long()
        labels = {
            "causal": ids.where(mask == 1, -100),
            "class": ids[:, 0] % 3,
            "number": ids[:, 0] / 9,
        }
        data[name] = ids * mask, mask, labels[kind]
    return data


def as_dicts(data):
    keys = ("input_ids", "attention_mask", "labels")
    return {name: StackDataset(**dict(zip(keys, rows, strict=True))) for name, rows in data.items()}


def its_own_loss(module, ids, mask, labels):
    return module(input_ids=ids, attention_mask=mask, labels=labels).loss


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["class", "number", "causal"])
def test_lora_equals_a_plain_loop_and_stores_no_frozen_weights(train, kind):
    net, data = adapted(kind), texts(kind)
    run = train(net, as_dicts(data), "rounds=2")
    loops.assert_ends_at(run, loops.fedavg(net, data, 2, loss=its_own_loss))
    assert tensors(run).keys() == {name for name, p in net.named_parameters() if p.requires_grad}

    trained = fedsim.load(run.folder, model=adapted(kind)).module()
    rows = zip(
        *(torch.cat(each).split(1) for each in zip(*data.values(), strict=True)), strict=True
    )
    score = run.summary["metrics"]["train_mse" if kind == "number" else "train_log_loss"]
    assert score == pytest.approx(np.mean([its_own_loss(trained, *r).item() for r in rows]), 1e-5)
    with pytest.raises(fedsim.InputError, match="other frozen weights"):
        fedsim.load(run.folder, model=adapted(kind, seed=1)).module()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "public"), [("class", "[0,1,2]"), ("causal", "{low:0,high:29}")])
def test_a_release_takes_each_rows_clipped_gradient(tmp_path, monkeypatch, kind, public):
    scale_noise(monkeypatch, 0)
    net, data = adapted(kind), texts(kind)
    words = (
        "strategy=dp_sgd privacy=gaussian participation=all rounds=1 strategy.lr=1 "
        f"strategy.clip=0.1 strategy.momentum=0 data.test_fraction=0 data.public.y={public} "
        f"out={tmp_path / 'run'}"
    )
    run = fedsim.run(words, data=as_dicts(data), model=net)
    assert run.summary["privacy"]["kind"] == "release"
    x, steps = loops.vector(net), []
    for row in zip(
        *(torch.cat(each).split(1) for each in zip(*data.values(), strict=True)), strict=True
    ):
        steps.append(loops.change(net, x, row, its_own_loss, clip=0.1) / loops.LR)
    loops.assert_ends_at(run, x + torch.stack(steps).mean(0))


def half_frozen(pretrained):
    net = loops.Net()
    if pretrained:
        nn.init.eye_(net.body[0].weight), nn.init.zeros_(net.body[0].bias)
    net.body.requires_grad_(False)
    return net


@pytest.mark.parametrize("pretrained", [False, True])
def test_frozen_weights_are_stored_only_if_the_constructor_draws_them(train, pretrained):
    data, words = loops.problem(2)[1], f"rounds=1 model.pretrained={pretrained}"
    first = train(half_frozen, data, words)
    assert ("body.0.weight" in tensors(first)) != pretrained
    second = train(half_frozen, data, f"{words} seed=1 init={first.folder}")
    assert torch.equal(second.module().body[0].weight, first.module().body[0].weight)
    loops.assert_ends_at(second, loops.fedavg(first.module(), data, 1))


class Unbiased(nn.Module):
    """As Llama does, it gives only zeros for padding. It may do so for all rows of a trial."""

    def __init__(self, silent):
        super().__init__()
        self.table, self.head = nn.Embedding(25, 4), nn.Linear(4, 3, bias=False)
        self.silent = silent

    def forward(self, input_ids, attention_mask):
        shown = attention_mask * (input_ids >= self.silent)
        return self.head((self.table(input_ids) * shown[..., None]).mean(1))


@pytest.mark.parametrize("silent", [0, 2])
def test_outputs_of_zero_for_padding_are_not_taken_for_probabilities(train, silent):
    def loss(module, ids, mask, y):
        return nn.functional.cross_entropy(module(ids, mask), y)

    net, data = Unbiased(silent), texts("class")
    run = train(net, as_dicts(data), "rounds=1")
    loops.assert_ends_at(run, loops.fedavg(net, data, 1, loss=loss))
    expected = loss(run.module(), *map(torch.cat, zip(*data.values(), strict=True))).item()
    assert run.summary["metrics"]["train_log_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_sole_input_may_have_any_name_and_others_are_named_in_a_refusal(train):
    net, data = loops.problem(2)
    run = train(net, {k: StackDataset(image=x, label=y) for k, (x, y) in data.items()}, "rounds=1")
    loops.assert_ends_at(run, loops.fedavg(net, data, 1))
    with pytest.raises(fedsim.InputError, match=r"(?s)^Net can't .* index \(\), x \(4,\)"):
        train(net, {k: StackDataset(x=x, index=y, label=y) for k, (x, y) in data.items()})
