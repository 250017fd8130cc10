"""What the server knows of the federation, and how a strategy asks it questions."""

from collections.abc import ItemsView
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.aggregation.door import Aggregator, Query
from fedsim.aggregation.updates import Apart, Attacked
from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data.formula.terms import Formula
from fedsim.data.schema import Schema
from fedsim.data.statistics import Description
from fedsim.data.tables.cohort import flow_table
from fedsim.method.clock import Clock
from fedsim.models.model import Model
from fedsim.models.settings import LinearModel
from fedsim.participation import All, Participation, Schedule
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import OCCASION, Reply, Request, is_for_node


@dataclass(kw_only=True)
class Census:
    """Who the clients are, and where, as a runtime finds before any rows are described."""

    names: pd.Index  # of all clients
    population: int  # the first so many clients have training rows
    bounds: np.ndarray  # the i-th node hosts the clients from bounds[i] up to bounds[i + 1]
    target: str
    fingerprint: str  # a resume needs the same
    warnings: list[str]
    missing: pd.DataFrame | None  # empty cells by client and column, and the rows left out
    imputed: bool  # whether any of them are filled in
    scored: np.ndarray  # whether each client gives its scores
    # Under secure sums: by part, how many groups of scores every site can fill; and the cells of
    # cross tables that the sites must know to be large enough in total.
    most_groups: dict[str, int] = field(default_factory=dict)
    cells: list[str] = field(default_factory=list)
    all_coarse: bool = False  # whether every site sends its scores in wide bins
    kept_back: np.ndarray | None = None  # whether each client's own model must stay at its site
    methods: set[str] | None = None  # those that all sites allow without noise, if any has a list
    flow: dict[str, int] = field(default_factory=dict)  # the rows left by each step of data.where
    truth: Arrays = field(default_factory=dict)  # of generated data


class Sizes(np.ndarray):
    """An array of each client's training rows, in which a part's name gives that part's."""

    _parts: Arrays

    @classmethod
    def of(cls, parts: Any) -> "Sizes":
        sizes = parts["train"].view(cls)
        sizes._parts = dict(parts.items())
        return sizes

    def __getitem__(self, key: Any) -> Any:
        return self._parts[key] if isinstance(key, str) else np.asarray(self)[key]

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        """What is computed from it is a plain array."""
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def items(self) -> ItemsView[str, np.ndarray]:
        """There is no `keys`, for which pandas would take it as a dict."""
        return self._parts.items()


@dataclass(kw_only=True)
class Federation(Census):
    """A strategy's `self.federation`.

    Attributes:
        names: Of all the clients, in the order of their numbers.
        population: The first so many clients have training rows.
        sizes: An array of each client's number of training rows, in the order of `names`.
            `sizes["validation"]` and `sizes["test"]` give those of the held-out rows.
        schema: How rows are encoded, with the numbers of `inputs` and `outputs`.
        model: Has `size`, the length of the flat vector of parameters, and its `initial` value.

    Example:
        rows = self.federation.sizes.sum()
    """

    channel: Channel
    aggregator: Aggregator  # a private run wraps it before the first round
    sizes: Sizes | Arrays  # given by part
    scale: str
    public: bool  # whether the schema was given, and not learnt from the rows
    schema: Schema
    model: Model
    participation: Participation
    unit: str  # client or example
    seed: int
    rounds: int
    deployed: bool
    must_cover: bool  # whether a question outside the privacy plan is refused, and not just listed
    secure: bool  # whether the server sees only the total of the nodes' sums
    has_own_sizes: bool  # or else masks have hidden them, and `sizes` has only the right totals
    state_bytes: int  # that all clients remember between rounds
    state_on_disk: bool
    description: Description  # with data.public: what it says of each column
    # Under privacy, a declared statistic that is asked of everyone has noise of the deviation
    # unit_noise · bound · √(releases / share), whoever adds it.
    unit_noise: float = 0.0
    formula: Formula | None = None
    has_ordered_target: bool = False  # whether a formula or a file gives its classes' order
    clock: Clock | None = None
    attackers: np.ndarray | None = None
    occasions: np.random.Generator | None = None  # while a user's own strategy runs

    def __post_init__(self) -> None:
        self.sizes = Sizes.of(self.sizes)

    def ask(self, request: Request, clients: np.ndarray | None = None, round_: int = 0) -> Reply:
        """Ask a question outside the rounds, and stop the run if anyone fails to answer.

        Args:
            request: Its phase names the client's method that answers it.
            clients: Their numbers, in ascending order. By default, all that have training rows.
            round_: The clients see it as `cohort.round`, which keys their randomness.

        Example:
            total = self.federation.ask(Request("count"))["positives"]
        """
        return self.aggregator.ask(self._query(request, clients, round_, needs_all=True))

    def poll(self, request: Request, clients: np.ndarray | None = None, round_: int = 0) -> Reply:
        """As `ask`, but absent clients are done without."""
        return self.aggregator.ask(self._query(request, clients, round_, needs_all=False))

    def rng(self, purpose: str, *keys: int) -> np.random.Generator:
        """A generator that depends only on the run's seed and the arguments.

        Args:
            purpose: Any words that tell this use from others.
            keys: Whole numbers, such as the round.

        Example:
            start = self.federation.rng("start", attempt).standard_normal(size)
        """
        return randomness.generator(self.seed, purpose, *keys)

    @property
    def rows(self) -> int:
        """How many training rows all the clients have."""
        return int(self.sizes["train"].sum())

    @property
    def flow_table(self) -> pd.DataFrame | None:
        used = sum(int(sizes.sum()) for _, sizes in self.sizes.items())
        return flow_table(self.flow, used) if self.flow else None

    @property
    def units(self) -> int:
        """How many there are to take turns."""
        return self.rows if self.unit == "example" else self.population

    @cached_property
    def schedule(self) -> Schedule:
        """The units' turns. A run whose sampling is secret replaces it."""
        return self.participation.schedule(self.units, self.units, self.rng)

    def cohort(self, round_: int) -> np.ndarray:
        """The clients asked in a round. Where rows take turns, their nodes pick them."""
        return self._training if self.unit == "example" else self.schedule(round_)

    def checked_choice(self, chosen: Any, candidates: np.ndarray) -> np.ndarray:
        """A strategy may only leave clients out, which any plan for the candidates still covers."""
        if chosen is candidates:
            return candidates
        kept = candidates[np.isin(candidates, chosen)]
        if np.shape(chosen) != kept.shape or np.asarray(chosen).dtype == bool:
            raise InputError(
                "A strategy's `choose_clients` must give some of its candidates, each once."
            )
        if self.secure and len(kept) < len(candidates):
            raise InputError(
                "Under secure sums a strategy can't choose its clients, as the sums with and "
                "without one would reveal its update. Use runtime.secure=false."
            )
        return kept

    def round(self, request: Request, cohort: np.ndarray, number: int, needs_all: bool) -> Query:
        def reachable(clients: np.ndarray, attempt: int) -> np.ndarray:
            present = participation.present(clients, seed, number, attempt)
            return present if clock is None else clock.in_time(present)

        participation, seed, clock = self.participation, self.seed, self.clock
        if clock is not None:
            clock.wait_for(cohort)
        if number == 1:
            self._check_rule(cohort if clock is None else clock.in_time(cohort))
        query = Query(request, cohort, number, True, needs_all, reachable=reachable)
        if not (needs_all or self.deployed) and len(query.first_asked) < len(cohort):
            self.channel.count_lost(request, np.setdiff1d(cohort, query.first_asked))
        return query

    def _check_rule(self, first: np.ndarray) -> None:
        """A sample's size may vary by chance, so the first round's would say little."""
        sampling = self.participation
        for stage in self.aggregator.stages:
            if isinstance(stage, Apart) and stage.rule is not None:
                is_all = isinstance(sampling, All)
                stage.rule.check(len(first) if is_all else sampling.size(self.population))

    def about_model(self, phase: str, fitted: Arrays, **options: Any) -> Request:
        """A request that carries a model, as `Strategy.fitted` gives it."""
        arrays, rows = dict(fitted), {}
        if "personal" in arrays:
            untrained = len(self.names) - self.population
            rows["personal"] = np.pad(arrays.pop("personal"), ((0, untrained), (0, 0)))
        return Request(phase, arrays, rows, options)

    def scorable(self, part: str) -> np.ndarray:
        """The clients that have such rows, and give their scores."""
        clients = np.flatnonzero(self.sizes[part] * self.scored)
        for stage in self.aggregator.stages:
            # A model that an attacker has spoilt for itself would count against personal methods.
            if isinstance(stage, Attacked) and stage.attack.poisons:
                honest = np.setdiff1d(clients, stage.attackers)
                clients = honest if len(honest) else clients
        every_site = np.diff(np.searchsorted(clients, self.bounds)).all()
        return clients if every_site or not self.secure else clients[:0]

    @property
    def linear(self) -> bool:
        return isinstance(self.model, LinearModel)

    @property
    def least_squares(self) -> bool:
        """Whether the model is linear regression, which can be solved exactly."""
        return self.linear and self.schema.classes is None and not self.schema.target_shape

    def require_everyone(self) -> None:
        if not isinstance(self.participation, All):
            raise InputError("This strategy needs every client. Use participation=all.")

    def require_no_batch_statistics(self) -> None:
        if not self.linear:
            from fedsim.training.examples import refuse_batch_statistics

            refuse_batch_statistics(self.model.network)

    def require_one_prediction(self) -> None:
        if self.schema.target_shape or not self.model.predicts:
            raise InputError(
                "This strategy needs a model that predicts one number or class for each row. "
                "Use strategy=fedavg or strategy=local."
            )

    def require_linear(self, strategy: str) -> None:
        self.require_one_prediction()
        if not self.linear or self.scale != "standard":
            raise InputError(
                f"strategy={strategy} needs model=linear and data.scale=standard. "
                "Its results are in the data's own units all the same."
            )

    def _query(
        self, request: Request, clients: np.ndarray | None, round_: int, needs_all: bool
    ) -> Query:
        if clients is None:
            clients = self.channel.everyone if is_for_node(request.phase) else self._training
        if self.occasions is not None:  # or a client that is asked twice would draw the same
            if np.any(np.diff(clients) <= 0):
                raise InputError(
                    "A strategy must ask its clients in ascending order and each once, as a "
                    "reply's rows come in that order. Use np.unique(clients)."
                )
            occasion = int(self.occasions.integers(2**62))
            request = replace(request, options=request.options | {OCCASION: occasion})
        return Query(request, clients, round_, needs_all=needs_all)

    @property
    def _training(self) -> np.ndarray:
        return self.channel.everyone[: self.population]
