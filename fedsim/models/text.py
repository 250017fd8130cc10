"""Fine-tuning a pretrained text encoder."""

from torch import Tensor, nn

from fedsim.base.errors import InputError
from fedsim.data.tables.encoder import Encoder, find


class Bert(nn.Module):
    """The whole encoder trains, under a linear head on its mean-pooled output."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, encoder: str | None) -> None:
        super().__init__()
        if encoder is None or len(input_shape) != 2:
            raise InputError("model=bert takes token ids. Use data=text data.form=tokens.")
        self.encoder = Encoder(find(encoder))
        self.head = nn.Linear(self.encoder.width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(x))
