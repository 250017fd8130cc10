"""Whatever a module does in a plain loop, it does here, or it is refused before round 1."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fedsim
from fedsim.training import trial
from tests.support import loops
from tests.support.helpers import assert_same_model, tensors
from tests.support.plain_loop import ROWS, assert_same_state, plain_fedavg, saved_rows

rng = np.random.default_rng(0)
FLOATS, IDS = rng.normal(size=(ROWS, 6)).astype(np.float32), rng.integers(9, size=(ROWS, 6))
LABELS = np.arange(ROWS) % 3


class Net(nn.Module):
    """`middle` is what happens between its two layers, and `prepare` adds what that needs."""

    def __init__(self, prepare, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(6, 6), nn.Linear(6, 3), middle
        prepare(self)

    def forward(self, x):
        return self.last(self.middle(self, self.first(x).tanh()))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient if gradient.abs().max() < 0.05 else -gradient


def nothing(net):
    pass


def running_mean(net, h):
    if net.training:
        net.mean = 0.8 * net.mean + 0.2 * h.mean(0).detach()
    return h - net.mean


def warming_up(net, h):
    net.calls += net.training
    return h * min(1, net.calls / 3)


def clamped(net, h):
    net.last.weight.data.clamp_(-0.2, 0.2)
    return h


def attention(net, h):
    tokens = h.view(-1, 3, 2)
    return ((tokens @ tokens.mT + net.mask).softmax(-1) @ tokens).flatten(1)


def counting(net, h):
    net.seen += len(h)
    return h


def self_starting(net, h):
    if not net.started:
        net.last.bias.data, net.started = h.mean(0)[:3], True
    return h


def with_(**members):
    def prepare(net):
        for name, make in members.items():
            value = make()
            is_buffer = type(value) is torch.Tensor
            net.register_buffer(name, value) if is_buffer else setattr(net, name, value)

    return prepare


def halving(net):
    net.first.weight.register_hook(lambda gradient: gradient / 2)


MAPPED = "with `vmap`"
# Each with the words that its path must be announced in.
CASES = {
    "plain": (nothing, lambda net, h: h * h.sigmoid(), "batched"),
    "masked": (with_(mask=lambda: torch.full((3, 3), -math.inf).triu(1)), attention, "batched"),
    "buffer": (with_(mean=lambda: torch.zeros(6)), running_mean, "changes mean"),
    "counter": (with_(calls=int), warming_up, "changes calls"),
    "clamped": (nothing, clamped, "changes last.weight"),
    "hook": (halving, lambda net, h: h, "first.weight has a hook"),
    "function": (nothing, lambda net, h: Reversed.apply(h), "gradient of its own"),
    "scalar": (
        with_(t=lambda: nn.Parameter(torch.tensor(2.0))),
        lambda n, h: h * n.t,
        MAPPED,
    ),
    "rare_mixing": (nothing, lambda net, h: h / (h.abs().max() * 1.001).clamp(min=1), MAPPED),
    "branch": (nothing, lambda net, h: h if h[:, 0].abs().gt(0).all() else -h, "`all`"),
    "lone_row": (nothing, lambda net, h: h if len(h) == 1 else h.tanh(), MAPPED),
    "many_rows": (nothing, lambda net, h: -h if h.size(0) > 11 else h, MAPPED),
    "along_rows": (nothing, lambda net, h: h + 1e-3 * h.softmax(0), MAPPED),
    "recomputed": (nothing, lambda n, h: checkpoint(n.first, h, use_reentrant=False), "again"),
    "unused": (with_(spare=lambda: nn.Linear(2, 2)), lambda net, h: h, "spare.weight has no"),
    "one_row_of_many_values": (
        with_(norm=lambda: nn.BatchNorm1d(2)),
        lambda net, h: net.norm(h.view(-1, 2, 3)).flatten(1),
        MAPPED,
    ),
    "weight_norm": (
        lambda net: nn.utils.parametrizations.weight_norm(net.last),
        lambda net, h: h,
        "has no batched form",
    ),
}
REFUSED = {
    "integer_state": (with_(seen=lambda: torch.tensor(0)), counting, "changes seen"),
    "self_starting": (with_(started=bool), self_starting, "sets last.bias in its `forward`"),
    "complex": (
        with_(z=lambda: nn.Parameter(torch.ones(6, dtype=torch.cfloat))),
        lambda net, h: (h * net.z).abs(),
        "complex parameters, .*: z",
    ),
    "cumulative": (
        with_(norm=lambda: nn.BatchNorm1d(6, momentum=None)),
        lambda net, h: net.norm(h),
        "norm.num_batches_tracked",
    ),
    "scripted": (with_(part=lambda: torch.jit.script(nn.Tanh())), lambda n, h: h, "TorchScript"),
}


def case(name):
    torch.manual_seed(1)
    return Net(*(CASES | REFUSED)[name][:2])


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_a_module_trains_as_in_a_plain_loop(run, tmp_path, capsys, name):
    words = (
        saved_rows(tmp_path, FLOATS, LABELS),
        f"model._target_={__name__}.case model.name={name}",
    )
    found = tensors(run(*words, "evaluate_every=1"))
    assert_same_state(found, plain_fedavg(lambda: case(name), FLOATS, LABELS))
    (path,) = (line for line in capsys.readouterr().err.splitlines() if line.startswith("Training"))
    assert CASES[name][2] in path
    assert (MAPPED in path) == (CASES[name][2] == MAPPED)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_carried_is_refused_by_name(tmp_path, name):
    words = f"{saved_rows(tmp_path, FLOATS, LABELS)} model._target_={__name__}.case"
    with pytest.raises(fedsim.InputError, match=REFUSED[name][2]):
        fedsim.run(f"{words} model.name={name} out={tmp_path}/run")
    assert not (tmp_path / "run").exists()


def embedded(ids=9, **options):
    torch.manual_seed(1)
    return nn.Sequential(nn.Embedding(ids, 2, **options), nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 4}, {"max_norm": 0.5}, {"sparse": True}])
def test_a_token_model_gets_unscaled_integers(run, tmp_path, options):
    words = [f"model.{key}={value}" for key, value in options.items()]
    words += [f"model._target_={__name__}.embedded data.scale=standard"]
    result = run(saved_rows(tmp_path, IDS, LABELS), *words)
    expected = plain_fedavg(lambda: embedded(**options), IDS, LABELS)
    assert_same_state(tensors(result), expected)
    module = embedded(**options)
    module.load_state_dict({name: torch.tensor(value) for name, value in expected.items()})
    found = result.predict(tmp_path / "rows.npz").filter(like="probability")
    np.testing.assert_allclose(found, module(torch.tensor(IDS)).softmax(1).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("x", "words", "message"),
    [
        (IDS, "model.ids=5", "ids up to 8, but the embedding .* has 5 rows"),
        (FLOATS, "data.scale=standard", "Use data.scale=none"),
        (np.abs(FLOATS), "", "aren't whole numbers"),
    ],
)
def test_inputs_that_are_no_tokens_of_the_model_are_refused(run, tmp_path, x, words, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(saved_rows(tmp_path, x, LABELS), f"model._target_={__name__}.embedded", words)


def test_dp_sgd_leaves_the_padding_row_alone(run, tmp_path):
    words = saved_rows(tmp_path, IDS, LABELS).partition(" strategy=")[0]
    table = tensors(
        run(words, f"strategy=dp_sgd model._target_={__name__}.embedded model.padding_idx=8")
    )["0.weight"]
    assert not table[8].any() and (table[:8] != embedded()[0].weight.detach().numpy()[:8]).all()


def jittery():
    return Net(nothing, lambda net, h: h * random.random() + np.random.rand())  # noqa: NPY002


def test_a_modules_own_random_numbers_are_keyed(run, tmp_path):
    words = saved_rows(tmp_path, FLOATS, LABELS), f"model._target_={__name__}.jittery"
    assert_same_model(run(*words), run(*words, "runtime.nodes=3"), 1e-6)


def test_a_stock_strategys_momentum_leaves_the_buffers_out(run, tmp_path):
    words = saved_rows(tmp_path, FLOATS, LABELS), f"model._target_={__name__}.case rounds=12"
    words += ("model.name=one_row_of_many_values",)
    stock = "strategy=flower strategy.stock=FedAvgM strategy.options.server_momentum=0.9"
    ours = "strategy=fedavgm strategy.server_lr=1 strategy.momentum=0.9"
    assert_same_model(run(*words, stock), run(*words, ours), 1e-3)


def test_outputs_that_are_no_numbers_get_no_accuracy(run, tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "plain", (nothing, lambda n, h: h if n.training else h * math.nan))
    words = saved_rows(tmp_path, FLOATS, LABELS), f"model._target_={__name__}.case model.name=plain"
    summary = run(*words).summary
    assert summary["metrics"]["train_accuracy"] is summary["metrics"]["train_auc"] is None
    assert "outputs are not numbers" in " ".join(summary["warnings"])


def random_module(number):
    """Layers that have batched forms, and now and then one that hasn't."""
    pick = random.Random(number).choice
    torch.manual_seed(number)
    start = pick(
        [
            lambda: [nn.Linear(6, 12)],
            lambda: [nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 3, padding=1), nn.Flatten()],
            lambda: [nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 6, 2), nn.Flatten()],
        ]
    )
    start = [nn.Embedding(9, 2, padding_idx=0), nn.Flatten()] if number % 4 == 0 else start()
    kinds = [nn.Tanh, nn.GELU, nn.Sigmoid, nn.SiLU, nn.PReLU, lambda: nn.Linear(12, 12)]
    kinds += [lambda: nn.LayerNorm(12), lambda: nn.GroupNorm(2, 12), lambda: nn.Dropout(0)]
    return nn.Sequential(*start, *(pick(kinds)() for _ in range(3)), nn.Linear(12, 3))


def cosine(round_):
    return 0.1 * (1 + math.cos(math.pi * round_ / 2)) / 2


OPTIMISERS = {
    "": lambda p, _: torch.optim.SGD(p, 0.1),
    "momentum=0.8 weight_decay=0.05": lambda p, _: torch.optim.SGD(p, 0.1, 0.8, weight_decay=0.05),
    "schedule=cosine steps=5": lambda p, round_: torch.optim.SGD(p, cosine(round_)),
    # Without decay, Adam would blow up the rounding of gradients that are zero in theory.
    "optimizer=adam weight_decay=0.1": lambda p, _: torch.optim.Adam(p, 0.001, weight_decay=0.1),
    "optimizer=adam weight_decay=0.1 momentum=0.5 schedule=linear steps=5": lambda p, round_: (
        torch.optim.Adam(p, 0.001 * (1 - round_ / 2), (0.5, 0.999), weight_decay=0.1)
    ),
}


@pytest.mark.parametrize("local", OPTIMISERS)
@pytest.mark.parametrize("number", range(8))
@pytest.mark.slow
def test_each_path_gives_torchs_optimisers_result(run, tmp_path, monkeypatch, number, local):
    x = IDS if number % 4 == 0 else FLOATS
    words = [saved_rows(tmp_path, x, LABELS), "strategy.lr=0.001" if "adam" in local else ""]
    words += [f"model._target_={__name__}.random_module model.number={number} evaluate_every=0"]
    words += [f"strategy.local.{word}" for word in local.split()]
    steps = 5 if "steps" in local else None
    expected = plain_fedavg(
        lambda: random_module(number), x, LABELS, optimiser=OPTIMISERS[local], steps=steps
    )
    assert_same_state(tensors(run(*words)), expected)
    for kernels in (trial.KERNELS[1:], []):  # without the fastest path, and with only `vmap`
        monkeypatch.setattr(trial, "KERNELS", kernels)
        assert_same_state(tensors(run(*words)), expected)
    monkeypatch.setattr(trial, "MOST_MAPPED_PARAMETERS", 0)
    assert_same_state(tensors(run(*words)), expected)


class Drops(loops.Net):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout

    def forward(self, x):
        h = self.body[0](x).view(-1, 3, 2)
        return self.head((h + self.dropout(h)).flatten(1))


@pytest.mark.filterwarnings("ignore:dropout2d")
@pytest.mark.parametrize("dropout", [nn.Dropout(0.5, inplace=True), nn.Dropout2d(0.5)])
def test_batched_dropout_acts_as_torchs_own_layer(train, capsys, dropout):
    net, data = Drops(dropout), loops.problem(4)[1]
    batched = train(net, data, "rounds=1")
    assert "Training batched, many" in capsys.readouterr().err
    net.register_forward_hook(lambda *_: None)  # which leaves only the plain loop
    loops.assert_ends_at(batched, loops.vector(train(net, data, "rounds=1").module()))
