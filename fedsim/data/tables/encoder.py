"""A pretrained text encoder: finding its files, and running it. Needs the `text` extra."""

import hashlib
import importlib.util
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path
from torch import Tensor, nn

from fedsim.base import console
from fedsim.base.devices import pick_device
from fedsim.base.errors import InputError, listed
from fedsim.data import limits

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # the hub's client reads it on import

NEEDED = {
    "config.json": ["config.json"],
    "safetensors weights": ["model.safetensors", "model-*.safetensors"],
    "vocabulary": ["tokenizer.json", "vocab.txt", "vocab.json", "*.model"],
}
# All that is downloaded: no code, and no pickles.
FILES = [pattern for patterns in NEEDED.values() for pattern in patterns]
FILES += ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"]
FILES += ["model.safetensors.index.json"]
LOCAL = {"local_files_only": True, "trust_remote_code": False}
CHARACTERS = 100_000  # of a text; a tokenizer would work through all of it before cutting
BLOCK = 1_000  # texts that are tokenized together
BATCH_TOKENS = 2_048


def find(name: str | Path, download: bool = False) -> Path:
    """The folder with the encoder's files. Only `download` opens a connection."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("data=text needs the text extra: pip install 'flwr-fedsim[text]'.")
    folder = Path(name) if Path(name).is_absolute() else _from_hub(str(name), download)
    if not folder.is_dir():
        raise InputError(f"data.encoder: there is no folder {folder}. Check the path.")
    if lacking := _lacking(folder):
        raise InputError(
            f"data.encoder={name} has no {' and no '.join(lacking)}. Choose another, or write "
            "the model and its tokenizer to one folder with save_pretrained."
        )
    return folder


def _from_hub(name: str, download: bool) -> Path:
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(name, "config.json")
    except ValueError:
        raise InputError(f"data.encoder={name} is no folder and no hub name. Check it.") from None
    if isinstance(cached, str) and not _lacking(Path(cached).parent):
        return Path(cached).parent
    if not download:
        raise InputError(
            f"data.encoder={name} is no folder, and has not been downloaded. Fetch it with "
            "data.download=true, or name a folder that has it."
        )
    try:
        return Path(str(hub.snapshot_download(name, allow_patterns=FILES)))
    except Exception as error:  # the client passes on whatever its HTTP library raises
        raise InputError(
            f"data.encoder={name} couldn't be downloaded: {error}\n"
            "Check the name and the network, or name a folder that has it."
        ) from None


def _lacking(folder: Path) -> list[str]:
    return [what for what, names in NEEDED.items() if not any(any(folder.glob(n)) for n in names)]


def identity(folder: Path) -> list[Any]:
    """Changes when the encoder does, and is quicker than hashing its weights."""
    files = [f for f in sorted(folder.iterdir()) if any(fnmatch(f.name, p) for p in FILES)]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


@contextmanager
def _opening(folder: Path) -> Iterator[Any]:
    """Gives transformers, without its reports of pretraining heads that go unused."""
    import transformers
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except Exception as error:  # each kind of file has a parser with errors of its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The encoder in {folder} can't be loaded: {reason}\n"
            "Restore its files, or choose a data.encoder that needs no code of its own."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def tokenize(folder: Path, texts: list[str], max_tokens: int) -> np.ndarray:
    """Of shape (texts, 2, max_tokens): the ids, and 1 where they are only padding."""
    with _opening(folder) as transformers:
        config = transformers.AutoConfig.from_pretrained(folder, **LOCAL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **LOCAL)
    most = min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", max_tokens))
    if max_tokens > most:
        raise InputError(f"data.max_tokens={max_tokens}, but the encoder takes {most}. Lower it.")
    rows = np.empty((len(texts), 2, max_tokens), np.float32)
    rows[:, 0], rows[:, 1] = tokenizer.pad_token_id or 0, 1
    for first in range(0, len(texts), BLOCK):
        block = [text[:CHARACTERS] for text in texts[first : first + BLOCK]]
        encoded = tokenizer(block, truncation=True, max_length=max_tokens)
        for row, ids in zip(rows[first:], encoded["input_ids"], strict=False):
            row[0, : len(ids)], row[1, : len(ids)] = ids, 0
    return rows


def real_tokens(padding: Tensor) -> Tensor:
    """The attention mask, up to the end of the longest text."""
    real = padding < 1
    real[:, 0] = True
    return real[:, : int(real.any(0).nonzero().max()) + 1].long()


def pooled(states: Tensor, mask: Tensor) -> Tensor:
    return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Encoder(nn.Module):
    """From the rows of `tokenize` to the mean of the last layer over each text's own tokens."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        with _opening(folder) as transformers:
            self.body, report = transformers.AutoModel.from_pretrained(
                folder, use_safetensors=True, output_loading_info=True, **LOCAL
            )
        if self.body.config.is_encoder_decoder:
            raise InputError(f"{folder} has a decoder too. Choose a data.encoder such as BERT.")
        # These would be left random, without a word.
        if absent := sorted(key for key in report["missing_keys"] if "pooler" not in key):
            raise InputError(f"The weights in {folder} lack {listed(absent, 3)}. Save them again.")
        if hasattr(self.body, "pooler"):
            self.body.pooler = None  # unused, yet under privacy it would be given noise
        self.body.float()
        self.width: int = self.body.config.hidden_size

    def forward(self, x: Tensor) -> Tensor:
        mask = real_tokens(x[:, 1])
        return pooled(self.states(x, mask), mask)

    def states(self, x: Tensor, mask: Tensor) -> Tensor:
        # The core tries a module on zeros and random floats, so any numbers must do.
        ids = x[:, 0, : mask.shape[1]].long().clamp(0, self.body.config.vocab_size - 1)
        return self.body(input_ids=ids, attention_mask=mask).last_hidden_state

    def embed(
        self, rows: np.ndarray, device: torch.device, tick: Callable[[float], None]
    ) -> np.ndarray:
        """Texts of like length go together, as padding costs as much as words do."""
        self.eval().to(device)
        lengths = np.maximum(1, (rows[:, 1] == 0).sum(1))
        order, first = np.argsort(-lengths, kind="stable"), 0
        shares = np.cumsum(lengths[order]) / lengths.sum()
        embeddings = np.empty((len(rows), self.width), np.float32)
        with torch.inference_mode():
            while first < len(rows):
                batch = order[first : first + max(1, BATCH_TOKENS // lengths[order[first]])]
                embeddings[batch] = self(torch.tensor(rows[batch], device=device)).cpu().numpy()
                first += len(batch)
                tick(shares[first - 1])
        return embeddings


# -- Texts' embeddings. They are slow to compute, and so are kept in the user's cache folder.

METHOD = 1  # raise it with any change that should make cached embeddings stale


def embed(folder: Path, texts: list[str], max_tokens: int, device: str) -> np.ndarray:
    encoder = Encoder(folder)
    count, fix = len(texts) * encoder.width, "Set data.max_rows, or split the file."
    limits.check_size("The table", count, "numbers once embedded", limits.CELLS, fix)
    with console.working(f"Embedding {len(texts):,} texts") as tick:
        embeddings = encoder.embed(tokenize(folder, texts, max_tokens), pick_device(device), tick)
    if not np.isfinite(embeddings).all():
        raise InputError(f"The encoder in {folder} gives numbers that aren't finite. Restore it.")
    return embeddings


def cached_embeddings(folder: Path, texts: list[str], max_tokens: int, device: str) -> np.ndarray:
    key = hashlib.sha256(json.dumps([METHOD, identity(folder), max_tokens]).encode())
    for text in texts:
        key.update(json.dumps(text).encode())
    path = user_cache_path("fedsim") / "embeddings" / f"{key.hexdigest()}.npy"
    with suppress(OSError, ValueError, EOFError):
        return np.load(path, allow_pickle=False)
    embeddings = embed(folder, texts, max_tokens, device)
    try:
        _store(path, embeddings)
    except OSError as error:
        console.warn(f"The embeddings can't be cached, and will be computed again: {error}.")
    return embeddings


def _store(path: Path, embeddings: np.ndarray) -> None:
    """For the user's eyes only, as an embedding can give its text away."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A scratch folder of its own, as the runs of a sweep may all get here at once.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        scratch = Path(folder) / path.name
        np.save(scratch, embeddings)
        scratch.chmod(0o600)
        scratch.replace(path)
