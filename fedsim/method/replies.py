"""Training replies. An update that isn't finite is left out here, and counted."""

from typing import TYPE_CHECKING

import numpy as np

from fedsim.data.rows import CHUNK
from fedsim.method.client import Client
from fedsim.privacy import clipping
from fedsim.privacy.form import TRAIN
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request
from fedsim.training.settings import Sgd

if TYPE_CHECKING:
    from fedsim.training.trainer import Trainer


def mean_change(
    client: Client, start: np.ndarray, cohort: Cohort, how: Sgd, clip: float | None = None
) -> Reply:
    """Local SGD from one start. Clients weigh as their rows do, or with a clip all the same."""
    trainer, site = client.trainer, client.site
    if site.private:  # the sender clips
        return Reply(updates=trainer.sgd(start, cohort, how)[0])
    if clip is None:
        total, losses = trainer.summed_sgd(start, cohort, how)
        if np.isfinite(total).all() and np.isfinite(losses).all():
            weight, loss = cohort.sizes.sum(), cohort.sizes @ losses
            return Reply({"update": total, "weight": weight, "loss": loss, "non_finite": 0})
        return _weighted(*trainer.sgd(start, cohort, how), cohort.sizes)  # to find whose
    changes, losses = trainer.sgd(start, cohort, how)
    lengths = clipping.clip(changes[:, : site.model.trainable], clip)
    losses[~np.isfinite(lengths)] = np.nan
    return _weighted(changes, losses, np.ones(len(cohort)))


def own_changes(client: Client, name: str, cohort: Cohort, how: Sgd) -> Reply:
    """Local SGD on the parameters that each client keeps in its state, under `name`."""
    own = cohort.state[name]
    changes, losses = client.trainer.sgd(own, cohort, how)
    finite = np.isfinite(changes).all(axis=1) & np.isfinite(losses)
    own[finite] += changes[finite]
    return Reply(_weighted(changes, losses, cohort.sizes).sums, state={name: own})


def mixed_changes(
    trainer: "Trainer", models: np.ndarray, weights: np.ndarray, cohort: Cohort, how: Sgd
) -> Reply:
    """For each model m, Σ_k weights[k, m] · (client k's change to it), over the weights above 0."""
    members, model_numbers = np.nonzero(weights)
    order = np.argsort(-cohort.sizes[members], kind="stable")
    total, broken = np.zeros_like(models), np.zeros(len(cohort), bool)
    step = max(1, CHUNK // models.shape[1])
    for pairs in np.split(order, range(step, len(order), step)) if len(order) else ():
        k, m = members[pairs], model_numbers[pairs]
        changes, _ = trainer.sgd(models[m], cohort[k], how)
        finite = np.isfinite(changes).all(axis=1)
        broken[k[~finite]] = True
        changes *= weights[k, m, None].astype(changes.dtype)
        for pair in np.flatnonzero(finite):
            total[m[pair]] += changes[pair]
    return Reply({"update": total, "non_finite": broken.sum()})


def trained_model(client: Client, start: np.ndarray, cohort: Cohort, how: Sgd) -> Reply:
    """One client's whole model after local SGD, as Flower's own strategies expect it."""
    (change,), (loss,) = client.trainer.sgd(start, cohort, how)
    return Reply(
        {
            "parameters": start + change,
            "num-examples": cohort.sizes[0],
            "train_loss": loss,
            "non_finite": not (np.isfinite(change).all() and np.isfinite(loss)),
        }
    )


def clipped_gradients(client: Client, at: np.ndarray, rows: Cohort, clip: float | None) -> Reply:
    """Each row's own gradient, as its update."""
    gradients, losses = client.trainer.row_terms(at, rows)
    sums = {"loss": losses.sum(), "weight": len(rows)}
    if client.site.private:  # the sender clips
        return Reply(sums, updates=gradients)
    if isinstance(gradients, np.ndarray):
        if clip is not None:
            clipping.clip(gradients, clip)
        return Reply(sums, updates=gradients)
    gradients = gradients.widened()
    scales = clipping.factors(clipping.norms(gradients), clip) if clip else np.ones(len(rows))
    total = np.zeros(client.site.model.size, np.float32)
    total[: gradients.shape[1]] = gradients.weighted_sum(scales)
    return Reply(sums | {"update": total})


def numbers_per_row(client: Client, request: Request) -> int:
    """`numbers_per_client`, for a client whose `train` takes each row's gradient."""
    return client.trainer.numbers_per_term if request.phase == TRAIN else client.site.model.size


def _weighted(changes: np.ndarray, losses: np.ndarray, weights: np.ndarray) -> Reply:
    finite = np.isfinite(losses)
    total = np.einsum("c,cp->p", weights.astype(changes.dtype), changes)
    if not (finite.all() and np.isfinite(total).all()):
        finite &= np.isfinite(changes).all(axis=1)
        total = np.einsum("c,cp->p", weights[finite].astype(changes.dtype), changes[finite])
    return Reply(
        {
            "update": total,
            "weight": weights[finite].sum(),
            "loss": weights[finite] @ losses[finite],
            "non_finite": (~finite).sum(),
        }
    )
