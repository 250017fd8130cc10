"""Small models for token ids. Each gives one prediction a row, or one for each token."""

import math

import torch
from torch import Tensor, nn

from fedsim.base.errors import InputError
from fedsim.base.settings import Count

PADDING = 0  # ids after a row's last other one


class _TokenModel(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        target_shape: tuple[int, ...],
        outputs: int,
        classes: int | None,
        vocabulary: int,
        width: int,
    ) -> None:
        super().__init__()
        if len(input_shape) != 1:
            raise InputError(
                f"This model takes a sequence of ids, not rows of shape {input_shape}."
            )
        self.by_token = target_shape == input_shape
        if self.by_token:
            outputs = classes if classes and classes > 2 else 1
        elif classes and classes > 2:
            outputs = classes * math.prod(target_shape)
        self.embedding, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, outputs)

    def predict(self, states: Tensor, x: Tensor) -> Tensor:
        """A row's prediction comes from its last token that isn't padding."""
        if self.by_token:
            return self.head(states)
        last = ((x != PADDING) * torch.arange(x.shape[1], device=x.device)).amax(1)
        return self.head(states[torch.arange(len(x), device=x.device), last])


class Lstm(_TokenModel):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        target_shape: tuple[int, ...],
        outputs: int,
        classes: int | None,
        vocabulary: Count,
        width: Count,
        layers: Count,
    ) -> None:
        super().__init__(input_shape, target_shape, outputs, classes, vocabulary, width)
        self.lstm = nn.LSTM(width, width, layers, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.predict(self.lstm(self.embedding(x))[0], x)


class Transformer(_TokenModel):
    """A token sees only those before it, so that next tokens can be the labels."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        target_shape: tuple[int, ...],
        outputs: int,
        classes: int | None,
        vocabulary: Count,
        width: Count,
        layers: Count,
        heads: Count,
    ) -> None:
        super().__init__(input_shape, target_shape, outputs, classes, vocabulary, width)
        if width % heads:
            raise InputError(f"model.width={width} must be a multiple of model.heads={heads}.")
        self.positions = nn.Parameter(0.1 * torch.randn(input_shape[0], width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, heads, 2 * width, 0, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        states = self.embedding(x) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], x.device)
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.predict(self.norm(states), x)
