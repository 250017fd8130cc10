"""The base class of a method's client half, its way to the door, and the usual replies."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from flwr.client import NumPyClient

from fedsim.aggregation.door import Door, Stage, Step
from fedsim.aggregation.private import Clip, ClipByClient, Noise, NoiseByClient, Protection
from fedsim.base.arrays import Arrays
from fedsim.data.rows import CHUNK
from fedsim.method import buffers, own_draws
from fedsim.method.declaration import Declaration, is_built_in
from fedsim.method.node_data import NodeData
from fedsim.metrics.scores import assign_groups, score_clients
from fedsim.privacy import clipping
from fedsim.privacy.settings import TRAIN
from fedsim.protocol.messages import (
    GROUPED,
    OCCASION,
    SHARED,
    Reply,
    Request,
    Scalar,
    join_rows,
    merge,
    split_rows,
)
from fedsim.protocol.state import COHORT_NUMBERS, ClientStates, Cohort
from fedsim.training.settings import Sgd

if TYPE_CHECKING:
    from fedsim.training.trainer import Trainer


class Client(NumPyClient):
    """A method's client half. It answers for a whole cohort of clients at once.

    A subclass is a dataclass, whose fields are its keys in the `strategy` config. A request's
    phase names the method that answers it, as `phase(request, cohort)`, which gives a `Reply`.
    By default a round has the phase `train`.

    Attributes:
        site: The node's encoded rows, and the model.
        trainer: Computes the cohort's gradients, or its local epochs of SGD.
        sends_rows: Set it if replies have `rows`. A site that forbids them then refuses at once.

    Example:
        @dataclass
        class Gradients(fedsim.Client):
            def train(self, request, cohort):
                gradients, _ = self.trainer.gradients(request["parameters"], cohort)
                return fedsim.Reply({"weight": len(cohort)}, updates=gradients)
    """

    site: NodeData
    states: ClientStates
    unit: ClassVar[str] = "client"  # as the strategy's
    # The trainer needs it. Without it a cohort is a run of neighbours, which is faster to read.
    largest_first: ClassVar[bool] = True
    sends_rows: ClassVar[bool] = False
    declaration = Declaration()

    def initial_state(self) -> Arrays:
        """What one client remembers between rounds, as it starts. `cohort.state` has a row each.

        Example:
            return {"momentum": np.zeros(self.site.model.size, np.float32)}
        """
        return {}

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray | None:
        """Each client's own parameters, a row each, for a method that has them.

        Args:
            request: Holds the arrays that the strategy's `fitted` gave.
            cohort: The clients to give them for.

        Example:
            return request["parameters"] + cohort.state["offset"]
        """
        return request.rows.get("personal")

    def after_noise(self, gradients: np.ndarray, cohort: Cohort) -> Reply:
        """For a half that declares `steps_after_noise`: its reply, from the noisy gradients."""
        raise NotImplementedError

    def numbers_per_client(self, request: Request) -> int:
        """About how much memory a client takes while it is computed. It sizes the chunks."""
        return self.site.model.size

    @cached_property
    def trainer(self) -> "Trainer":
        return self.site.trainer_for(self.site.train)

    def score(self, request: Request, cohort: Cohort) -> Reply:
        part, how = self.site.parts[request.options["part"]], request.options.get(GROUPED)
        groups = assign_groups(part, cohort.index, cohort.ids, how) if how else None
        own = None if SHARED in request.options else self._own_parameters(request, cohort)
        parameters = request["parameters"] if own is None else own
        rows, size = part.of(cohort.index), getattr(self, "batch_size", None)
        return score_clients(self.site.model, parameters, rows, request, groups, size)

    def export(self, request: Request, cohort: Cohort) -> Reply:
        own = self._own_parameters(request, cohort)
        return Reply(rows={} if own is None else {"personal": own})

    def fit(
        self, parameters: list[np.ndarray], config: dict[str, Scalar]
    ) -> tuple[list[np.ndarray], int, dict[str, Scalar]]:
        """Flower's entry point, for every phase. The arrays' names travel in `names`."""
        options: dict[str, Any] = dict(config)
        arrays, rows = split_rows(dict(zip(options.pop("names").split(), parameters, strict=True)))
        site, train = self.site, self.site.train
        # A stock Flower strategy names no clients: it means the node's own.
        ids = rows.pop("id", None)
        index = np.flatnonzero(train.sizes) if ids is None else ids - site.first
        columns = (index + site.first, index, train.offsets[index], train.sizes[index])
        cohort = Cohort(*columns, site.seed, options["server-round"], self.states)
        request = Request(options["phase"], arrays, rows, options)
        units = cohort if site.batches is None else site.batches.of(request.phase, cohort)
        reply = site.door.seal(request, self.answer(request, units), cohort)
        named = join_rows(reply.sums, reply.rows)
        numbers = {}
        if Step.MASK not in site.door.steps:  # a float would lose the last bits of a masked number
            numbers = {name: float(value) for name, value in named.items() if np.ndim(value) == 0}
        names = [name for name in named if name not in numbers]
        count = int(numbers.pop("num-examples", len(cohort)))
        return [named[name] for name in names], count, {**numbers, "names": " ".join(names)}

    def answer(self, request: Request, cohort: Cohort) -> Reply:
        with np.errstate(over="ignore", invalid="ignore"):  # non-finite values are checked for
            return merge(self._answer_chunks(request, cohort))

    def _answer_chunks(self, request: Request, cohort: Cohort) -> Iterator[Reply]:
        phase, model, door = getattr(self, request.phase), self.site.model, self.site.door
        order = np.argsort(-cohort.sizes, kind="stable") if self.largest_first else None
        step = max(1, COHORT_NUMBERS // self.numbers_per_client(request))
        # No trial proves that code keeps units apart, so where it matters it gets them apart.
        foreign_model = door.protects and not self.site.keeps_units_apart
        foreign_client = door.protects and not is_built_in(self)
        if (foreign_model or foreign_client) and door.clips(request.phase):
            step = 1
        for first in range(0, len(cohort), step):
            if foreign_model:
                model.network.forget(strict=True)
            part = slice(first, first + step) if order is None else order[first : first + step]
            chunk = cohort[part]
            rows = {name: array[part] for name, array in request.rows.items()}
            answer = partial(phase, replace(request, rows=rows), chunk)
            follows_buffers = buffers.WANTED in request.options
            with _keyed(self, request, chunk):
                reply = buffers.with_changes(answer, self.trainer) if follows_buffers else answer()
            reply = door.each(request, self._bounded(request, reply), chunk)
            if reply.state:
                self.states.stage(chunk.index, reply.state)
            yield reply

    def _bounded(self, request: Request, reply: Reply) -> Reply:
        """For a base class with a `clip`, which holds whatever its subclass's `train` does."""
        return reply

    def _own_parameters(self, request: Request, cohort: Cohort) -> np.ndarray | None:
        """A client with no training rows has the shared model, and the method never sees it."""
        shared, trained = request["parameters"], np.flatnonzero(cohort.sizes)
        if len(trained) == len(cohort):
            own = self.personal(request, cohort)
        elif not len(trained):
            return None
        else:
            rows = {name: array[trained] for name, array in request.rows.items()}
            if (theirs := self.personal(replace(request, rows=rows), cohort[trained])) is None:
                return None
            own = np.tile(shared.astype(np.result_type(shared, theirs)), (len(cohort), 1))
            own[trained] = theirs
        if own is None:
            return None
        own = np.broadcast_to(own, (len(cohort), len(shared))).astype(np.result_type(shared, own))
        return buffers.shared_where_unmoved(own, shared, self.site.model)


def _keyed(client: "Client", request: Request, chunk: Cohort) -> AbstractContextManager[None]:
    if is_built_in(client):  # its draws are keyed by client
        return nullcontext()
    occasion = request.options.get(OCCASION, 0)
    # Where the units are rows, two chunks may begin with the same client.
    first = int(chunk.ids[0]), int(chunk.starts[0])
    return own_draws.of_client(client.site, request.phase, chunk.round, occasion, *first)


def build_door(client: Client, private: Protection | None, total_rows: int, *stages: Stage) -> Door:
    """A node's door for one run: the stages of any privacy plan, and those given."""
    if private is None:
        return Door(*stages)
    plan, model, first = private.mechanism.plan, client.site.model, client.site.first
    if client.declaration.steps_after_noise:
        noise = NoiseByClient(private, model, first, client.after_noise, total_rows)
        return Door(ClipByClient(plan, model), noise, *stages)
    return Door(Clip(plan, model), Noise(private, model, first), *stages)


# -- Training replies. An update that isn't finite is left out here, and counted.


def mean_change(
    client: Client, start: np.ndarray, cohort: Cohort, how: Sgd, clip: float | None = None
) -> Reply:
    """Local SGD from one start. Clients weigh as their rows do, or with a clip all the same."""
    trainer, site = client.trainer, client.site
    if site.private:  # the door clips
        return Reply(updates=trainer.sgd(start, cohort, how)[0])
    if clip is None and site.door.takes_updates:
        return each_change(*trainer.sgd(start, cohort, how), cohort.sizes)
    if clip is None:
        total, losses = trainer.summed_sgd(start, cohort, how)
        if np.isfinite(total).all() and np.isfinite(losses).all():
            weight, loss = cohort.sizes.sum(), cohort.sizes @ losses
            return Reply({"update": total, "weight": weight, "loss": loss, "non_finite": 0})
        step = max(1, COHORT_NUMBERS // site.model.size)  # again, to find whose
        chunks = (cohort[first : first + step] for first in range(0, len(cohort), step))
        return merge(_weighted(*trainer.sgd(start, each, how), each.sizes) for each in chunks)
    changes, losses = trainer.sgd(start, cohort, how)
    lengths = clipping.clip(changes[:, : site.model.trainable], clip)
    losses[~np.isfinite(lengths)] = np.nan
    return (each_change if site.door.takes_updates else _weighted)(
        changes, losses, np.ones(len(cohort))
    )


def each_change(changes: np.ndarray, losses: np.ndarray, weights: np.ndarray) -> Reply:
    """The clients' own changes, for the door to add up."""
    finite = np.isfinite(losses) & np.isfinite(changes).all(axis=1)
    changes[~finite], weights = 0, weights * finite
    sums = {"weight": weights.sum(), "loss": weights[finite] @ losses[finite]}
    return Reply(sums | {"non_finite": np.sum(~finite)}, updates=changes, weights=weights)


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
    if client.site.private:  # the door clips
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
