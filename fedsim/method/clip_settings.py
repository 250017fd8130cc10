"""The settings `clip` and `clip_start` of the built-in methods."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Positive
from fedsim.method.strategy import Strategy
from fedsim.privacy.adaptive import LEAST, MOST
from fedsim.privacy.form import PrivateForm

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
