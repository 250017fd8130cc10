"""Fine-tuning a pretrained text encoder."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from fedsim.base.errors import InputError
from fedsim.base.settings import Count
from fedsim.data.tables.encoder import Encoder, find, pooled, real_tokens

QUERIES_AND_VALUES = {"query", "value", "q", "v", "q_lin", "v_lin", "q_proj", "v_proj"}
# Stacks of plain layers, in which no text acts on another. A mixture of experts might let it.
KNOWN = {"bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta"}
# Of the embedding that the head sees. With it, one rate suits the head and the adapters.
LENGTH = 8.0


class Bert(nn.Module):
    """The whole encoder trains, under a linear head on its mean-pooled output."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, encoder: str | None) -> None:
        super().__init__()
        self.encoder = _encoder("bert", input_shape, encoder)
        self.head = nn.Linear(self.encoder.width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))


class Lora(nn.Module):
    """A linear head, and low-rank adapters (Hu et al. 2021) in the last layers' attention."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        outputs: int,
        encoder: str | None,
        rank: Count,
        layers: Count,
    ) -> None:
        super().__init__()
        self.encoder = _encoder("lora", input_shape, encoder).requires_grad_(False)
        places = [
            (parent, name)
            for parent in self.encoder.modules()
            for name, child in parent.named_children()
            if name in QUERIES_AND_VALUES and isinstance(child, nn.Linear)
        ]
        if len(places) < 2 * layers:
            raise InputError(
                f"model.layers={layers}, but the encoder has {len(places) // 2} layers that "
                "model=lora can adapt. Lower it, or choose a data.encoder such as BERT."
            )
        for parent, name in places[-2 * layers :]:
            setattr(parent, name, Adapted(getattr(parent, name), rank))
        for module in self.encoder.modules():
            if isinstance(module, nn.Dropout):  # a few weights under noise need no more of it
                module.p = 0.0
        self.head = nn.Linear(self.encoder.width, outputs)
        nn.init.zeros_(self.head.weight)
        self.is_known = self.encoder.body.config.model_type in KNOWN

    def forward(self, x: Tensor) -> Tensor:
        return self.head(LENGTH * normalize(self.encoder(x)))

    def halves(self) -> tuple[nn.Module, nn.Module]:
        """The layers below the first adapter, and the rest. They share this module's weights."""
        lower, upper = (
            copy.deepcopy(self, {id(p): p for p in self.parameters()}) for _ in range(2)
        )
        below, above = (
            next(m for m in each.modules() if type(m) is nn.ModuleList) for each in (lower, upper)
        )
        first = [any(p.requires_grad for p in layer.parameters()) for layer in above].index(True)
        adapted = dict(list(above.named_children())[first:])
        del below[first:]
        above._modules = {**adapted}  # under their old numbers, which name their weights
        lower.encoder.__class__, upper.encoder.__class__ = _Lower, _Upper
        upper.encoder.body.embeddings = _AsGiven()
        return lower.encoder, upper


class _Lower(Encoder):
    """For each token, whether it is padding, and then its state."""

    def forward(self, x: Tensor) -> Tensor:
        states = self.states(x, real_tokens(x[:, 1]))
        return torch.cat(
            [x[:, 1, :, None], pad(states, (0, 0, 0, x.shape[2] - states.shape[1]))], 2
        )


class _Upper(Encoder):
    def forward(self, x: Tensor) -> Tensor:
        mask = real_tokens(x[:, :, 0])
        given = x[:, : mask.shape[1], 1:].contiguous()
        return pooled(self.body(inputs_embeds=given, attention_mask=mask).last_hidden_state, mask)


class _AsGiven(nn.Module):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return next(t for t in (*args, *kwargs.values()) if isinstance(t, Tensor) and t.dim() == 3)


class Adapted(nn.Module):
    def __init__(self, frozen: nn.Linear, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = nn.Linear(frozen.in_features, rank, bias=False)
        self.up = nn.Linear(rank, frozen.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


def _encoder(model: str, input_shape: tuple[int, ...], name: str | None) -> Encoder:
    if name is None or len(input_shape) != 2:
        raise InputError(f"model={model} takes token ids. Use data=text data.form=tokens.")
    return Encoder(find(name))
