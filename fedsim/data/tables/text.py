"""A table with a column of text, which a pretrained encoder turns into numbers."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import Field

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Name, Names
from fedsim.data import limits
from fedsim.data.source import Source
from fedsim.data.spelling import look_up, spell
from fedsim.data.tables.reader import Csv
from fedsim.data.tables.sheet import Layout, Sheet, Values, distinct, refuse_overlap


@dataclass(kw_only=True)
class Text(Csv):
    """The keys are explained in conf/data/text.yaml."""

    text: Name
    encoder: Name | Path
    download: bool
    form: Literal["embeddings", "tokens"]
    max_tokens: Annotated[int, Field(ge=4, le=32_768, strict=True)]
    max_rows: Count | None
    device: Literal["auto", "cpu", "cuda"]

    # The text is the only feature, so these keys of a table don't apply.
    features: Names | None = field(init=False, default=None)
    exclude: Names = field(init=False, default_factory=list)
    categorical: Names = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        if self.formula is not None:
            raise InputError("data=text has one input, its text, and takes no data.formula.")
        roles = {"data.target": self.target, "data.client": self.client, "data.text": self.text}
        refuse_overlap([(key, name) for key, name in roles.items() if name])
        self.features = [self.text]
        super().__post_init__()
        if self.form == "tokens" and self.scale != "none":
            raise InputError(f"data.scale={self.scale} would change the token ids. Set it to none.")
        if not self.encoder:
            raise InputError("data.encoder is empty. Give a hub name or a folder.")
        # A Path is saved as an absolute one, so that the run can be opened from elsewhere.
        if (folder := Path(self.encoder).expanduser()).is_dir() or folder.is_absolute():
            self.encoder = folder.absolute()

    def load(self) -> Source:
        source = super().load()
        empty = (source.x[self.text] == "").to_numpy()
        if empty.all():
            raise InputError(f"{self.location}: column {self.text} is empty. Check data.text.")
        if self.missing == "drop" and empty.any():
            warning = f"{empty.sum():,} of {len(empty):,} rows are left out: they have no text."
            source = source.take(np.flatnonzero(~empty), warning)
        if self.max_rows is not None and self.max_rows < len(source.y):
            # Not the first rows, as files are often sorted by class or by client.
            order = randomness.generator(self.split_seed, "texts").permutation(len(source.y))
            source = source.take(np.sort(order[: self.max_rows]))
        return self._encoded(source, cache=True)

    def read_new(self, path: Path | pd.DataFrame, columns: dict[str, bool]) -> Source:
        return self._encoded(super().read_new(path, {self.text: False}), cache=False)

    def _layout(self, expected: list[str]) -> Layout:
        layout = super()._layout(expected)
        return replace(layout, verbatim=[*layout.verbatim, self.text])

    def _choose_features(self, sheets: list[Sheet], training_files: int) -> list[str]:
        for sheet in sheets:
            sheet.require(self.text, "data.text")
        return super()._choose_features(sheets, training_files)

    def _read_features(self, sheets: list[Sheet], names: list[str], warnings: list[str]) -> Values:
        return {self.text: self._texts(sheets)}

    def _new_feature(
        self, sheets: list[Sheet], name: str, categorical: bool, warnings: list[str]
    ) -> np.ndarray:
        return self._texts(sheets)

    def _texts(self, sheets: list[Sheet]) -> np.ndarray:
        absent = look_up(self.na_values, self.text) or []
        parts = []
        for sheet in sheets:
            codes, values = distinct(sheet.column(self.text))
            spelled = ["" if text in absent else text for text in map(spell, values)]
            parts.append(np.array([*spelled, ""], dtype=object)[codes])
            if self.missing == "error" and (empty := parts[-1] == "").any():
                problem = "the text is empty. Fill it in, or set data.missing=impute or drop."
                raise sheet.error(int(np.argmax(empty)), self.text, problem)
        return np.concatenate(parts)

    def _encoded(self, source: Source, cache: bool) -> Source:
        # Here, so that checking a config doesn't import torch.
        from fedsim.data.tables import encoder

        texts = source.x[self.text].tolist()
        count, fix = 2 * len(texts) * self.max_tokens, "Lower data.max_tokens or data.max_rows."
        limits.check_size("The table", count, "numbers once tokenized", limits.CELLS, fix)
        folder = encoder.find(self.encoder, self.download)
        if self.form == "tokens":
            x = encoder.tokenize(folder, texts, self.max_tokens)
        elif cache:
            x = encoder.cached_embeddings(folder, texts, self.max_tokens, self.device)
        else:  # rows to predict, perhaps on a machine without the training's device
            x = encoder.embed(folder, texts, self.max_tokens, "auto")
        empty = texts.count("")
        warning = f"{empty:,} rows have no text, and are encoded as an empty one."
        return replace(source, x=x, warnings=source.warnings + ([warning] if empty else []))
