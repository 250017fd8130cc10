"""Scores of a user's module whose outputs are no logits, or whose loss is no mean over rows."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fedsim
from fedsim.cli import main
from tests.support import loops
from tests.support.helpers import tensors
from tests.support.plain_loop import CLIENT, ROWS, assert_same_state, plain_fedavg, saved_rows

rng = np.random.default_rng(0)
X = rng.normal(size=(ROWS, 6)).astype(np.float32)
TWO, THREE = (X[:, 0] > 0).astype(int), X[:, :3].argmax(1)
WEIGHTS = torch.tensor([1.0, 1.0, 9.0])


def contrastive(outputs, y, reduction="mean"):
    z = functional.normalize(outputs)
    return functional.cross_entropy(z @ z.roll(1, 1).T, torch.arange(len(y)), reduction=reduction)


def hardest_rival(outputs, y):
    return torch.cdist(outputs, outputs.detach()).amax(1).mean()


ENDS = {"none": nn.Identity(), "sigmoid": nn.Sigmoid(), "softmax": nn.Softmax(1)}
ENDS |= {"log_sigmoid": nn.LogSigmoid(), "log_softmax": nn.LogSoftmax(1)}
LOSSES = {
    "none": None,
    "bce": lambda o, y: functional.binary_cross_entropy(o.squeeze(1), y.float()),
    "squeezed": lambda o, y: functional.binary_cross_entropy(o.squeeze(), y.float()),
    "log_bce": lambda o, y: functional.binary_cross_entropy(o[:, 0].exp(), y.float()),
    "logit_bce": lambda o, y: functional.binary_cross_entropy_with_logits(o[:, 0], y.float()),
    "nll": lambda o, y: functional.nll_loss(o.log(), y),
    "log_nll": functional.nll_loss,
    "mean": functional.cross_entropy,
    "sum": lambda o, y: functional.cross_entropy(o, y, reduction="sum"),
    "weighted": lambda o, y: functional.cross_entropy(o, y, WEIGHTS),
    "weighted_rows": lambda o, y: functional.cross_entropy(o, y, WEIGHTS, reduction="none"),
    "contrastive": contrastive,
    "contrastive_rows": lambda o, y: contrastive(o, y, "none"),
    "hardest": hardest_rival,
    "squares": lambda o, y: (o[:, 0] - y) ** 2,
    "poisson": lambda o, y: functional.poisson_nll_loss(o[:, 0], y),
}


class Net(nn.Linear):
    def __init__(self, width, end="none", own="none", zero=False):
        torch.manual_seed(0)
        super().__init__(6, width)
        self.end, self.loss = end, LOSSES[own]
        if zero:  # all rows then have the same loss, and the outputs look like probabilities
            nn.init.zeros_(self.weight)
            nn.init.constant_(self.bias, 1 / width)

    def forward(self, x):
        return ENDS[self.end](super().forward(x))


class Ranked(Net):
    def metrics(self, outputs, y):
        return {"top": outputs[:, 0] == outputs[:, 0].max(), "first": outputs[:, 0]}


def words(folder, y, name="Net", **arguments):
    own = " ".join(f"model.{key}={value}" for key, value in arguments.items())
    return f"{saved_rows(folder, X, y)} model._target_={__name__}.{name} {own}"


def by_row(text):
    return text.replace("strategy=fedavg", "strategy=dp_sgd").replace(
        "strategy.batch_size=4 strategy.shuffle=false", ""
    )


def logits(result):
    state = tensors(result)
    return torch.tensor(X @ state["weight"].T + state["bias"])


def mean_over_batches(result, function, size):
    outputs, total = logits(result), 0.0
    for client in np.unique(CLIENT):
        for rows in torch.tensor(np.flatnonzero(client == CLIENT)).split(size):
            total += len(rows) * float(function(outputs[rows], torch.tensor(THREE)[rows]).mean())
    return total / ROWS


@pytest.mark.parametrize(
    ("width", "end", "own"),
    [
        (1, "sigmoid", "bce"),
        (1, "sigmoid", "none"),
        (1, "log_sigmoid", "log_bce"),
        (1, "none", "logit_bce"),
        (3, "softmax", "nll"),
        (3, "softmax", "none"),
        (3, "log_softmax", "log_nll"),
        (3, "none", "mean"),
    ],
)
@pytest.mark.slow
def test_probabilities_train_score_and_predict_as_their_logits_do(run, tmp_path, width, end, own):
    y, loss = (TWO, LOSSES["logit_bce"]) if width == 1 else (THREE, LOSSES["mean"])
    result = run(words(tmp_path, y, width=width, end=end, own=own, zero=True))
    assert_same_state(tensors(result), plain_fedavg(lambda: Net(width, zero=True), X, y, loss))
    outputs = functional.pad(logits(result), (int(width == 1), 0))
    chances, metrics = outputs.softmax(1).numpy(), result.summary["metrics"]
    assert metrics["train_accuracy"] == pytest.approx(np.mean(chances.argmax(1) == y))
    expected = -np.log(chances[np.arange(ROWS), y]).mean()
    assert metrics["train_log_loss"] == pytest.approx(expected, rel=1e-5)
    found = result.predict(tmp_path / "rows.npz").filter(like="probability")
    np.testing.assert_allclose(found, chances, atol=1e-5)


@pytest.mark.parametrize(
    ("y", "width", "own"),
    [(TWO, 1, "squares"), (THREE, 8, "contrastive"), (THREE + 0.0, 1, "poisson")],
)
def test_outputs_that_the_loss_reads_otherwise_get_no_built_in_score(run, tmp_path, y, width, own):
    result = run(words(tmp_path, y, width=width, own=own))
    assert not result.summary["metrics"].keys() & {"train_accuracy", "train_mse"}
    found = result.predict(tmp_path / "rows.npz").filter(like="output")
    np.testing.assert_allclose(found, logits(result), atol=1e-5)


@pytest.mark.parametrize(
    ("own", "size"),
    [("weighted", ROWS), ("contrastive", 4), ("contrastive_rows", 4), ("hardest", 4)],
)
@pytest.mark.slow
def test_a_loss_across_rows_is_scored_in_batches_and_refused_by_row(run, tmp_path, own, size):
    given = words(tmp_path, THREE, width=3, own=own, zero=own == "weighted")
    for nodes in (1, 2):
        result = run(given, f"runtime.nodes={nodes}")
        expected = mean_over_batches(result, LOSSES[own], size)
        assert result.summary["metrics"]["train_loss"] == pytest.approx(expected, rel=1e-5)
    private = "strategy=clip_sgd privacy=gaussian privacy.unit=example privacy.noise_source=seed"
    for method in ("", private):
        with pytest.raises(fedsim.InputError, match="reduction='none'"):
            run(by_row(given), method)


@pytest.mark.parametrize("own", ["mean", "sum", "weighted_rows"])
def test_a_loss_of_the_rows_own_is_taken_by_row(run, tmp_path, own):
    result = run(by_row(words(tmp_path, THREE, width=3, own=own)))
    expected = mean_over_batches(result, LOSSES[own], 1)
    assert result.summary["metrics"]["train_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_fails_on_one_row_is_scored(run, tmp_path):
    result = run(
        words(tmp_path, TWO, width=1, end="sigmoid", own="squeezed"), "strategy.batch_size=20"
    )
    metrics = result.summary["metrics"]
    assert metrics["train_loss"] == pytest.approx(metrics["train_log_loss"], rel=1e-5)


def test_a_metric_across_rows_is_scored_in_batches(run, tmp_path):
    given = words(tmp_path, THREE, "Ranked", width=3)
    batches = sum(-(-np.bincount(CLIENT) // 4))
    assert run(given).summary["metrics"]["train_top"] == pytest.approx(batches / ROWS)
    held_out = run(given, "data.test_fraction=0.3")
    header = (held_out.folder / "score_groups.csv").read_text().partition("\n")[0]
    assert "test_first" in header and "test_top" not in header


@pytest.mark.slow
def test_batches_of_other_sizes_are_not_ranked(tmp_path, capsys):
    given = words(tmp_path, THREE, width=8, own="contrastive").split()
    given += ["strategy=fedavg,fedprox", "seed=0", "fedprox:strategy.batch_size=2"]
    assert main(["compare", *given, f"out={tmp_path}/out"]) == 2
    assert "one strategy.batch_size" in " ".join(capsys.readouterr().err.split())


def gap_among_test_labels():
    x, y = torch.tensor(X), torch.tensor(THREE)
    return {"train": {"a": (x, y)}, "test": {"a": (x, y.where(y < 2, 50))}}


def test_a_label_that_only_test_rows_have_is_not_renumbered(run):
    data = f"data=torch data.factory={__name__}.gap_among_test_labels strategy=fedavg"
    with pytest.raises(fedsim.InputError, match=r"0, 1, 2, 50, but .* as 0, 1, 2, 3"):
        run(data, f"model._target_={__name__}.Net model.width=1 model.own=squares")


class SoftWhenEvaluated(loops.Net):
    def forward(self, x):
        return super().forward(x) if self.training else super().forward(x).softmax(1)


def test_a_softmax_that_only_evaluation_has_leaves_training_its_logits(train):
    net, data = SoftWhenEvaluated(), loops.problem(4)[1]
    result = train(net, data, "rounds=2")
    loops.assert_ends_at(result, loops.fedavg(net, data, 2))
    x, y = map(torch.cat, zip(*data.values(), strict=True))
    expected = loops.usual_loss(result.module().train(), x, y).item()
    assert result.summary["metrics"]["train_log_loss"] == pytest.approx(expected, rel=1e-5)
