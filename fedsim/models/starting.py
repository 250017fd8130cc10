"""`init=RUN`: starting from an earlier run's model, which needs its rows encoded as they were."""

from dataclasses import dataclass, replace
from pathlib import Path

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema


@dataclass(frozen=True)
class Start:
    folder: Path
    tensors: Arrays
    schema: Schema

    @classmethod
    def read(cls, folder: Path) -> "Start":
        if not (folder / "summary.json").is_file():
            raise InputError(
                f"init={folder} is not a finished run. Name a run folder that has a summary.json."
            )
        tensors, notes = files.read_arrays(folder / "model.safetensors")
        return cls(folder, tensors, Schema(**notes["schema"]))

    @property
    def checksum(self) -> int:
        return files.checksum({}, self.tensors)

    def encoding_for(self, new: Schema) -> Schema:
        """The earlier run's schema, with what a constant would predict for the new rows."""
        old = self.schema
        if difference := _difference(old, new):
            raise InputError(
                f"init={self.folder} was trained on other data: {difference}. "
                "Give it data of the same form, or leave init out."
            )
        shares = dict(zip(new.classes or [], new.class_shares or [], strict=True))
        return replace(
            old,
            target=new.target,
            class_shares=[shares.get(name, 0.0) for name in old.classes] if old.classes else None,
            target_mean=new.target_mean,
            target_variance=new.target_variance,
            output_means=new.output_means,
        )


def _difference(old: Schema, new: Schema) -> str | None:
    def kinds(schema: Schema) -> dict[str, bool]:
        return {name: levels is None for name, levels in schema.columns.items()}

    if kinds(old) != kinds(new) or (not old.columns and old.shape != new.shape):
        return f"its inputs were {listed(old.columns, 20) or tuple(old.shape)}"
    if (old.design or new.design) and not (new.design and set(new.terms) <= set(old.terms)):
        return f"its terms were {listed(old.terms, 20)}"
    if old.target_shape != new.target_shape or (old.classes is None) != (new.classes is None):
        return f"its task was the {old.task.describe()}"
    if old.vocabulary and (new.vocabulary or 0) > old.vocabulary:
        return f"it knows only {old.vocabulary:,} token ids"
    known = old.columns | {new.target: old.classes}
    for name, levels in (new.columns | {new.target: new.classes}).items():
        if unknown := [level for level in levels or [] if level not in (known[name] or [])]:
            return f"it never saw these values of {name}: {listed(unknown)}"
    return None
