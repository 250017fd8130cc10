"""Server halves that take a step on the trainable parameters, and see nothing else."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import Positive
from fedsim.method.strategy import Strategy
from fedsim.privacy.adaptive import LEAST, MOST
from fedsim.privacy.settings import PrivateForm
from fedsim.protocol.messages import Reply, Request

# -- The settings `clip` and `clip_start` of the built-in methods.

START = 0.1


def _not_adaptive(value: Any) -> Any:
    if value == "adaptive":  # the words follow "it should" in the message
        raise ValueError(
            "It should be a number, as this method's clients clip for themselves, and Clip21's "
            "must remember exactly what they sent. For Clip-SGD with an adaptive norm, use "
            "strategy=fedavg strategy.batch_size=null"
        )
    return value


FixedClip = Annotated[Positive, BeforeValidator(_not_adaptive)]
Start = Annotated[float, Field(ge=LEAST, le=MOST, strict=True)]


@dataclass(kw_only=True)
class MayAdapt(Strategy):
    """A server half whose `clip` may be `adaptive`."""

    clip: Any
    clip_start: Start | None = None

    def check(self) -> None:
        if self.clip != "adaptive" and self.clip_start is not None:
            raise InputError("strategy.clip_start needs strategy.clip=adaptive. Add that.")
        if self.clip == "adaptive" and not self.federation.unit_noise:
            raise InputError(
                "strategy.clip=adaptive finds the norm for private noise, and this run has none. "
                "Add a mechanism, such as privacy=gaussian, or give strategy.clip a number."
            )

    def _with_clip(self, form: PrivateForm, clip: Any) -> PrivateForm:
        if clip == "adaptive":
            return replace(form, clip=self.clip_start or START, adaptive=True)
        return replace(form, clip=clip)


# -- Server halves that take a step on the trainable parameters, and see nothing else.


class Optimiser(Strategy):
    """Buffers, such as BatchNorm's running statistics, are plainly averaged."""

    steps_when_empty: ClassVar[bool] = False  # in a round that nobody answered

    @abstractmethod
    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        """The next parameters and memory. `total` is the updates' sum, and `weight` their weight.

        The memory starts empty.
        """

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not (reply.sums.get("weight") or self.steps_when_empty):
            return state
        trainable, weight = self.federation.model.trainable, reply.sums.get("weight") or 1
        x, buffers = state["parameters"][:trainable], state["parameters"][trainable:]
        total = reply["update"] if "update" in reply.sums else np.zeros_like(state["parameters"])
        memory = {name: each[:trainable] for name, each in state.items() if name != "parameters"}
        x, memory = self.step(x, total[:trainable].astype(x.dtype, copy=False), weight, memory)
        if len(total) > trainable:
            buffers = buffers + total[trainable:] / weight
        return {"parameters": np.concatenate([x, buffers]) if len(buffers) else x, **memory}


@dataclass(kw_only=True)
class GradientStrategy(Optimiser):
    """The server half for a GradientClient. It keeps the parameters in float64."""

    clip: FixedClip
    diagnostics: bool

    default_rounds = 500
    steps_when_empty = True

    def initial_state(self) -> Arrays:
        return {"parameters": self.federation.model.initial.astype(np.float64)}

    def private_form(self) -> PrivateForm:
        return PrivateForm(self.clip)

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        metrics = super().metrics(state, reply)
        if "clipped" in reply.sums:
            metrics["clipped_share"] = reply["clipped"] / len(reply.clients)
        return metrics

    def probe(self, state: Arrays, round_: int) -> dict[str, float]:
        """Diagnostics have no noise, so a run that really protects anyone has none."""
        if not self.diagnostics or self.federation.aggregator.protects:
            return {}
        request = Request("full_gradient", {"parameters": state["parameters"]})
        reply = self.federation.poll(request, round_=round_)
        if len(reply.clients) < self.federation.population:
            return {}
        return {"gradient_norm": float(np.linalg.norm(reply["update"])) / len(reply.clients)}
