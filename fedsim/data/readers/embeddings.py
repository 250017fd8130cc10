"""Texts' embeddings. They are slow to compute, and so are kept in the user's cache folder."""

import hashlib
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from fedsim.base import console
from fedsim.base.devices import pick_device
from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.encoder import Encoder, identity, tokenize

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


def cached(folder: Path, texts: list[str], max_tokens: int, device: str) -> np.ndarray:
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
