"""Large models with their rows, in plain torch: a wide MLP, ResNet-18, and LoRA on MiniLM."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.results import Tensors
from benchmarks.workloads import CLASSES, PIXELS, WIDE

TOKENS, WORDS, RANK, ADAPTED = 64, 1000, 4, 2
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


class Adapter(nn.Module):
    def __init__(self, frozen: nn.Linear) -> None:
        super().__init__()
        self.frozen, width = frozen, frozen.in_features
        self.down, self.up = nn.Linear(width, RANK, bias=False), nn.Linear(RANK, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + self.up(self.down(x))


class Lora(nn.Module):
    """It has the names of `model=lora`, so that both can start from the same weights."""

    def __init__(self, folder: Path) -> None:
        from transformers import BertModel

        super().__init__()
        body = BertModel.from_pretrained(folder, add_pooling_layer=False).requires_grad_(False)
        for layer in body.encoder.layer[-ADAPTED:]:
            heads = layer.attention.self
            heads.query, heads.value = Adapter(heads.query), Adapter(heads.value)
        self.encoder = nn.ModuleDict({"body": body})
        self.head = nn.Linear(body.config.hidden_size, CLASSES)

    def forward(self, ids: Tensor) -> Tensor:
        states = self.encoder["body"](input_ids=ids.long()).last_hidden_state
        return self.head(8 * nn.functional.normalize(states.mean(1)))


class OwnCnn(nn.Module):
    """As a user would write one, with a `forward` of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 5), nn.Conv2d(16, 32, 5)
        self.head = nn.Linear(32 * 4 * 4, CLASSES)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.first(x).relu(), 2)
        x = nn.functional.max_pool2d(self.second(x).relu(), 2)
        return self.head(x.flatten(1))


def network(model: str, path: Path, tensors: Tensors) -> nn.Module:
    if model == "wide":
        layers = [nn.Flatten(), nn.Linear(PIXELS, WIDE), nn.ReLU(), nn.Linear(WIDE, WIDE)]
        module: nn.Module = nn.Sequential(*layers, nn.ReLU(), nn.Linear(WIDE, CLASSES))
    elif model == "resnet18":
        from torchvision.models import resnet18

        module = resnet18(num_classes=CLASSES)
    else:
        module = Lora(path.with_suffix("")).train()
    module.load_state_dict({name: torch.from_numpy(a) for name, a in tensors.items()}, strict=False)
    return module


def write_texts(path: Path, clients: int, rows: int) -> None:
    """An npz file of token ids; the same as a CSV file of texts; and a folder with an encoder.

    The encoder has the sizes of MiniLM-L6 and random weights, which cost as much as trained ones.
    """
    import pandas as pd
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    vocabulary = [*SPECIAL, *(f"w{number}" for number in range(WORDS))]
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    config = BertConfig(hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    BertModel(config).save_pretrained(path.with_suffix(""))
    tokenizer = BertTokenizer(vocab={word: number for number, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(path.with_suffix(""))

    rng, client = np.random.default_rng(0), np.arange(clients).repeat(rows)
    y = np.arange(len(client)) % CLASSES
    ids = len(SPECIAL) + rng.integers(WORDS // 2, size=(len(y), TOKENS)) + 50 * y[:, None]
    ids[:, 0], ids[:, -1] = SPECIAL.index("[CLS]"), SPECIAL.index("[SEP]")
    np.savez(path, x=ids, y=y, client=client, is_test=np.zeros(len(y), bool))
    texts = [" ".join(vocabulary[each] for each in row[1:-1]) for row in ids]
    table = pd.DataFrame({"text": texts, "label": y, "client": client})
    table.to_csv(path.with_suffix(".csv"), index=False)
    table[:CLASSES].to_csv(path.with_suffix(".test.csv"), index=False)
