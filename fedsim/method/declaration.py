"""What a method says of itself, so that the core needn't look for hooks or at names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from fedsim.protocol.messages import Request


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A half's attribute, as in `declaration = Declaration(not_counts=("steps",))`."""

    # By the server half:
    formula_parts: tuple[str, ...] = ()  # of `PARTS` in config/implied.py, such as `offset`
    predicts: bool = True  # or else it has no model to score, and none to predict with
    # Which way is better, for those of its own metrics whose names don't tell.
    directions: Mapping[str, Literal["higher", "lower"]] = field(default_factory=dict)
    trains_linear_models: bool = False  # by SGD, though it needs every client as exact methods do
    fits_groups: bool = False  # each model is meant to fit the rows of the clients that pick it
    # The two halves that take its place under privacy, by the protected unit or for `any`.
    private_halves: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    works_from_bounds: bool = False  # the public ones, so that no budget goes on scales

    reads_sizes: bool = False  # each client's own, so that they aren't masked under secure sums

    # By the client half:
    # What the sums of each phase are made of, for a site's gate, which refuses any other phase:
    # its `rows` as a whole, their `target`, each of their `columns`, or a formula's `terms` too.
    phases: Mapping[str, Literal["rows", "target", "columns", "terms"]] = field(
        default_factory=lambda: {"train": "rows"}
    )
    updates: tuple[str, ...] = ()  # its terms in `train` that are steps of the model
    # Its results for each client are sums that a term for the client would give too.
    rows_are_terms: bool = False
    reads_cells: bool = False  # it gets the rows as they were read too, in `site.cells`
    sends_moments: bool = False  # sums of products of the columns, which a site checks as a whole
    sends_own_moments: bool = False  # those of each client by itself
    # For a request: the sums that count rows by level, each with its column in `site.cells`.
    counts: Callable[[Request], Mapping[str, str]] | None = None
    # For a site's gate, where its sums are over parts of the rows that no formula names:
    by: str | None = None  # a column of categories that divides all of them
    life_table: tuple[float, ...] = ()  # the times at which it counts each group's rows
    baselines: tuple[float, ...] = ()  # the times up to which it sums each stratum's events
    fits_alone: bool = False  # its results for each client come from all of that client's sums
    # Its sums that are no counts of rows. A site takes any other small whole number for one.
    not_counts: tuple[str, ...] = ()
    steps_after_noise: bool = False  # its `after_noise` gets each client's own noisy gradient


def is_built_in(half: object) -> bool:
    """Of a half or its class. A user's subclass of a built-in half is the user's own."""
    kind = half if isinstance(half, type) else type(half)
    return kind.__module__.startswith(("fedsim.strategies.", "fedsim.clients."))
