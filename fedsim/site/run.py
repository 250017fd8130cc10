"""One run at one site: the steps that set it up, and the requests that it answers."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import ConfigRecord, Message, RecordDict

from fedsim.aggregation.door import Stage
from fedsim.aggregation.private import Protection
from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError
from fedsim.config.overrides import EDITION
from fedsim.data.formula.design import is_extra
from fedsim.data.rows import Rows
from fedsim.data.statistics import Description, without_extremes
from fedsim.data.tables import cohort
from fedsim.data.tables.settings import TableSettings, steps_of
from fedsim.method.client import Client
from fedsim.privacy.mechanism import Mechanism
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import SCALES, SCORES
from fedsim.protocol.messages import (
    BEGIN,
    DESCRIBE,
    DESCRIPTION,
    EXPORT,
    ROWS,
    SCORE,
    SETUP,
    Reply,
    Request,
    from_json_array,
    from_record,
    pack_reply,
    to_json_array,
)
from fedsim.protocol.state import Cohort
from fedsim.site.allowed import config_at, describes
from fedsim.site.budget import LEDGER, Ledger
from fedsim.site.comparison import COMPARE, MATCH, SiteComparison
from fedsim.site.data import NoRows, SiteData, without_small_parts
from fedsim.site.gate import Asked, Cell, Gate, Summed, small_cells
from fedsim.site.lasting import RUN_ID, LastingSpend, LastingStates, OwnResults, read_terms
from fedsim.site.published import Published, publish
from fedsim.site.rules import (
    ROWS_REFUSED,
    Disclosure,
    Rules,
    least_scored,
    parts_read,
    sends_unallowed_rows,
)
from fedsim.site.settings import Site
from fedsim.site.table.cells import RowsRefusal

RESUMABLE_KEYS = ("rounds", "evaluate_every", "device", "workdir")  # a resume may change them
MASKED_ONLY = (
    "It sends only masked sums, which takes runtime.secure=true and all the charter's sites, of "
    "which there must be three or more. Its operator can allow others with `secure: false` in "
    "site.yaml."
)
SUMMED: tuple[Summed, ...] = ("rows", "target", "columns", "terms")
FINISH = "site.finish"  # the phase that says that a release has its results


def versions() -> dict[str, str]:
    """The analyst and the sites must have the same."""
    return {"fedsim": version("flwr-fedsim"), "Flower": version("flwr").rpartition(".")[0]}


def _check_versions(theirs: dict[str, str]) -> None:
    for name, own in versions().items():
        if theirs.get(name) != own:
            raise InputError(
                f"It has {name} {own}, but the analyst has {theirs.get(name)}. "
                "Install the same on both."
            )


@dataclass(frozen=True)
class Holdings:
    """What a site's runs share. It is read once, when the node starts."""

    ledger: Ledger
    published: Published | None
    gate: Gate | None
    rows_each: int  # the most that one person has

    @classmethod
    def of(cls, site: Site) -> "Holdings":
        published, gate = publish(site), None
        most = published.most_of_a_person() if published else {}
        if published is not None and site.min_cell and not site.is_noise_only:
            gate = Gate(site.folder, published, site.min_cell)
        ledger = Ledger(site.folder / LEDGER, site.budget, most)
        return cls(ledger, published, gate, most.get("example", 1))


def declared_phases(client: Client) -> dict[str, Summed]:
    """With fedsim's own. Scores sum all that the method does, as predictions are made of that."""
    phases = dict(client.declaration.phases)
    most = max(["columns", *phases.values()], key=SUMMED.index)
    own: dict[str, Summed] = {SCALES: "columns", EXPORT: "rows", SCORE: most, SCORES: most}
    return phases | own


def check_at_gate(gate: Gate, asked: dict[str, Asked], site: Site, client: Client) -> list[Cell]:
    """All that a run will ask, before any of it leaves. Gives the training rows' cross tables."""
    summed, train = declared_phases(client)[SCORE], asked["train"]
    by_client, declared = client.sends_rows and not site.allow_rows, client.declaration
    train.declare(declared)
    gate.check(*train.sums(summed, np.unique(train.owners), by_client))
    for part, held_out in asked.items():
        if held_out is train:
            continue
        try:
            gate.check(*held_out.sums(summed, np.unique(held_out.owners), False))
        except RowsRefusal as error:
            raise RowsRefusal(
                f"{error} That is among its {part} rows, so data.{part}_fraction=0 would do too."
            ) from None
    if summed != "terms" and not declared.by:
        return []
    found = train.cross_tables(by_client, gate.table.persons)
    # Where each client is judged by itself, only the weights' balance is a sum over them all.
    return [c for c in found if not declared.fits_alone or any(map(is_extra, c.variables))]


class SiteRun:
    """Every message repeats the set-up steps, so a restarted node catches up from any of them."""

    secure = False  # whether its sums leave under masks

    def __init__(self, site: Site, holdings: Holdings, analyst: str) -> None:
        self.site, self._holdings, self._analyst = site, holdings, analyst
        self._ledger = holdings.ledger
        self._admitted: set[tuple[Any, ...]] = set()  # by the gate
        self._steps: list[dict[str, Any]] = []
        self._reply: dict[str, Any] = {}  # to the latest of them
        self._description: Description = {}  # of its training rows, once it has given one
        self.run: str | None = None
        self.plan: Plan | None = None
        self.comparison: SiteComparison | None = None

    def answer(self, message: Message, steps: list[dict[str, Any]]) -> RecordDict:
        if [step["phase"] for step in steps] != list(SETUP[: len(steps)]) or (
            steps[: len(self._steps)] != self._steps
        ):
            raise RunError("The run's set-up is out of order, or has changed.")
        options = message.content.config_records["config"]
        begin = partial(self._begin, replayed=options["phase"] != BEGIN)
        handlers = (self._open, self._split, self._describe, self._encode, begin, self._rescale)
        for number in range(len(self._steps), len(steps)):
            self._steps.append(steps[number])
            before = self._reply if steps[number]["phase"] == DESCRIBE else {}  # they go together
            self._reply = before | handlers[number](steps[number])
        if options["phase"] == steps[-1]["phase"]:
            return pack_reply(self._reply, {})
        if options["phase"] in (COMPARE, MATCH):
            return pack_reply(self._compare(str(options["phase"]), str(options["question"])), {})
        return self._serve(message, options)

    # The steps of the set-up, in order.

    def _open(self, step: dict[str, Any]) -> dict[str, Any]:
        _check_versions(json.loads(step["versions"]))
        if self.site.secure and not self.secure:
            raise InputError(MASKED_ONLY)
        # The run that it starts from is the analyst's, and comes as the first parameters.
        tree = json.loads(step["config"]) | {"init": None}
        site = self.site = self.site.for_run(tree)
        config = self.config = config_at(site, tree)
        self._private = config.privacy is not None
        self._adds_noise = config.privacy is not None and config.privacy.trust != "central"
        asked = tree["data"]  # a choice that only its operator has made is no step of the run's
        self._flow_steps = cohort.step_names(steps_of(asked.get("where"), asked.get("weights")))
        client = config.make_client()
        self._check_method(client)
        self._allows_rows = site.allow_rows or client.sends_rows
        self._by_client = client.sends_rows and not site.allow_rows
        least_held_out = 1 if self._is_older(step.get("resumes")) else None
        codes = self._codes()
        try:
            self._data = SiteData(site, config, self._holdings.published, least_held_out)
        except NoRows:
            return {"about": to_json_array({"empty": self._attest_no_rows(step)} | codes)}
        self._choose_scores(client)
        self._choose_rules()
        allowed = {
            "scores": self._scores,
            "fits_alone": client.declaration.fits_alone,
            "rows": self._allows_rows,
            "coarse": self._least_scored > 1,
            "methods": site.methods,
        }
        return {"about": to_json_array(self._data.outline() | allowed | codes)}

    def _codes(self) -> dict[str, Any]:
        """No level's name leaves in a run that has public ones."""
        data = self.config.data
        if not (self.site.publishes and isinstance(data, TableSettings)) or data.public:
            return {}
        return {"codes": self.site.vocabulary.codes(data)}

    def _check_method(self, client: Client) -> None:
        site, steps = self.site, self.config.update_steps
        if type(client).fit is not Client.fit:  # which takes every reply through the door
            raise InputError(
                f"{type(client).__name__}.fit could send what its rules never see. Write the "
                "client with `train` and other phases, and leave `fit` as it is."
            )
        if steps.attack is not None:
            raise InputError("It runs no attacks. Simulate them with runtime=local.")
        if sends_unallowed_rows(site, client) or (steps.sends_each and not site.allow_rows):
            raise InputError(ROWS_REFUSED)
        if self._private and not self.config.data.public:
            raise InputError("A private run must give its columns' scales in data.public.")

    def _choose_scores(self, client: Client) -> None:
        """Whether the run gets exact scores, whether for each client, and how coarse they are."""
        site = self.site
        only_totals = self.secure or len(self._data.names) == 1
        scores = (site.allow_scores or not self._private) and (site.allow_rows or only_totals)
        if client.declaration.fits_alone:  # it has no model, and its terms' sums aren't judged
            scores = False
        if scores and self._data.too_few_to_score(by_client=not only_totals):
            console.warn("The run gets no scores: a client has fewer training rows than min_cell.")
            scores = False
        self._scores, self._scores_by_client = scores, scores and not only_totals
        self._least_scored = least_scored(site, self._holdings.rows_each)

    def _choose_rules(self) -> None:
        """A run that is charged to the budget meets neither the gate nor min_cell's refusals."""
        site, self._rules = self.site, None
        if site.min_cell:
            rows_each = self._holdings.rows_each
            self._rules = Disclosure(site.min_cell, self.config, self.secure, rows_each)
        # Any noise is chosen by the run, so only the operator's budget says that it is enough.
        is_charged = site.budget is not None
        if is_charged and not self._adds_noise:
            raise InputError(
                "The run's config says both that the site adds noise, and that it doesn't."
            )
        self._in_force = None if is_charged else self._rules
        self._gate = None if is_charged else self._holdings.gate

    def _attest_no_rows(self, opening: dict[str, Any]) -> str:
        """So that the other sites go on without it."""
        return ""

    def _split(self, step: dict[str, Any]) -> dict[str, Any]:
        config, self._first = self.config, int(step["first"])
        if "kinds" in step:
            self._data.settle(json.loads(step["kinds"]))
        parts, self._fingerprint, remarks = self._data.split(self._first, self.secure)
        if undescribed := self._undescribable():
            parts, remarks["undescribed"] = self._data.without(undescribed), undescribed
        self._names, source = self._data.names, self._data.source
        self._asked = self._data.asked() if self._gate else {}
        flow = self._data.flow() if self._gate and self._flow_steps else None
        if self._flow_steps and not self._private:
            remarks["flow"] = self._data.counted_flow(self._flow_steps, self._gate is not None)
        del self._data
        remarks = {} if self._private else remarks
        if (rules := self._rules) is not None:
            if self._in_force:  # or the refusal would itself tell of the rows
                rules.check_rows(parts)
            parts, withheld = without_small_parts(parts, rules.least, self._scores_by_client)
            for part in withheld:
                console.warn(f"Some {part} rows aren't scored, as they are fewer than min_cell.")
            if withheld:
                remarks["withheld"] = [*remarks.get("withheld", ()), *withheld]
        if not self._private:  # nothing without noise may leave a private run, as a verdict would
            remarks["kept"] = sum(len(rows.y) for rows in parts.values())
            if isinstance(source.x, pd.DataFrame) and self.site.budget is None:
                self.comparison = SiteComparison(source, parts["train"], self.site.min_cell or 1)
        self.sizes = {part: rows.sizes for part, rows in parts.items()}
        self._train_rows, self._vocabulary = len(parts["train"].y), parts["train"].vocabulary
        self._node = config.build_node(self._first, parts)
        self._cells: list[Cell] = []
        if self._gate is not None:
            if flow is not None:
                self._gate.check(*flow)
            self._cells = check_at_gate(self._gate, self._asked, self.site, self._node.client)
            if flow is not None:
                self._gate.admit(*flow, self._analyst)
        self._withheld: set[int] = set()
        if self._node.client.declaration.fits_alone:
            clients = np.flatnonzero(parts["train"].sizes).tolist()
            self._withheld = {
                each for each in clients if not self._fits_alone(parts["train"], each)
            }
        return {"about": to_json_array(remarks)}

    def _undescribable(self) -> list[str]:
        """A rare level costs a cohort's table this site's cells of that column, and no more."""
        if self._gate is None or not describes(self.config.tree):
            return []
        train = self._data.asked()["train"]
        train.declare(self.config.make_client().declaration)
        return self._gate.undescribable(train)

    def _fits_alone(self, train: Rows, client: int) -> bool:
        """Whether the rules would let that client's own sums leave. The analyst isn't told why."""
        try:
            if self._in_force:
                self._in_force.check_client(train, client)
            if self._gate is not None:
                own = self._asked["train"].of_client(client)
                self._gate.check(*own.sums("terms", np.array([client]), False))
                self._refuse_small(own.cross_tables(False, self._gate.table.persons), set())
        except InputError as error:
            console.warn(f"{self._names[client]} gives no estimates of its own. {error}")
            return False
        return True

    def _refuse_small(self, cells: list[Cell], vouched: set[str]) -> None:
        if small := small_cells(cells, self.site.least_rows, vouched):
            elsewhere = ", and the other sites have too few in it" if self.secure else ""
            raise RowsRefusal(
                f"The sums would give the cross table of {' and '.join(small[0].variables)}, where "
                f"a cell has fewer than {self.site.min_cell} people{elsewhere}. Leave one out, "
                "or merge levels by a condition, as in I(stage > 2)."
            )

    def _pass_the_gate(
        self, part: str, summed: Summed, clients: np.ndarray, by_client: bool = False
    ) -> None:
        key = part, summed, clients.tobytes(), by_client
        if self._gate is not None and key not in self._admitted:
            self._gate.admit(*self._asked[part].sums(summed, clients, by_client), self._analyst)
            self._admitted.add(key)

    def _describe(self, step: dict[str, Any]) -> dict[str, Any]:
        everyone = np.arange(len(self._names))
        for part in self._asked:
            self._pass_the_gate(part, "columns" if part == "train" else "rows", everyone)
        reply = self._node.describe({}, step)
        description = from_json_array(reply[DESCRIPTION])
        self._classes = set(description["target"].get("levels", []))
        for column in description.get("columns", {}).values():
            if "levels" in column:  # the encoding has no use for those that no training row has
                column["levels"] = {level: n for level, n in column["levels"].items() if n}
        if self._rules is not None:
            description = without_extremes(description)
            if "ids" in description:  # unless the reader fixes it, it tells the greatest value
                description["ids"] = self._vocabulary
        self._description = description
        return reply | {DESCRIPTION: to_json_array(description)}

    def _compare(self, phase: str, question: str) -> dict[str, Any]:
        if self.comparison is None or not self._description:
            raise InputError(f"It does not answer '{phase}' in this run.")
        own = None if self.config.data.public else self._description
        return self.comparison.answer(phase, question, own)

    def _encode(self, step: dict[str, Any]) -> dict[str, Any]:
        # Training would fail on just those rows, and so tell of them.
        if self._classes - set(json.loads(step["schema"])["classes"] or []):
            raise InputError("The run's encoding lacks some of the classes.")
        # Under masks only a cell's total leaves, so it is enough if that is large.
        vouched = set(json.loads(step.get("vouched", "[]")) if self.secure else ())
        if not self._node.client.declaration.by:
            self._refuse_small(self._cells, vouched)
        self._total_rows = step["total_rows"]
        if self._in_force:
            self._in_force.check_batches(self._train_rows, self._total_rows)
        reply = self._node.encode({}, step)
        held = self._node.client.site
        held.withheld = self._withheld
        if (gate := self._gate) is not None:
            train = self._asked["train"]
            train.join_intervals(vouched, gate.least, gate.table.persons)
            held.intervals = train.intervals
            small = small_cells(self._cells, self.site.least_rows, vouched)
            held.undivided = {cell.variables[-1] for cell in small}
        if held.model.summed_metrics and self._least_scored > 1:
            raise InputError(
                "The states of a module's summed_metrics can count single rows. Take them out, or "
                "have its operator set `allow_rows: true` and `min_cell: null` in site.yaml."
            )
        return reply

    def _begin(self, step: dict[str, Any], replayed: bool) -> dict[str, Any]:
        client, run = self._node.client, step["run"]
        resumed = self._steps[0].get("resumes")
        if not RUN_ID.fullmatch(run) or (run != resumed and self._is_older(resumed)):
            raise RunError("The run has no valid id.")
        plan = self.plan = Plan.from_stored(json.loads(step["plan"])) if self._private else None
        if plan is not None:
            self._check_plan(plan, client)
        if self.site.budget is not None:
            self._ledger.check(run, plan, self.secure)
        if self.site.rehearsal is None:
            folder = self.site.folder / "runs" / run
        else:  # a throw-away cluster is removed, so its state goes with the run's checkpoint
            folder = Path(step["secrets_folder"], self.site.name)
        # A replayed step still says `fresh`, though the run is under way.
        new = self._claim(folder, step["fresh"] and not replayed and run not in self._ledger.runs)
        self._clients = len(client.site.train.sizes)
        self._states = LastingStates(self._node.initial_state(), self._clients, folder)
        private = None
        if plan is not None:
            self._mechanism = Mechanism(plan, 0, folder, new)
            spend = LastingSpend.of_clients(plan, self._clients)
            spend.keep_in(folder / "spend.safetensors")
            private = Protection(self._mechanism, spend)
        if not self._is_older(run):
            client.site.least_rows = self._in_force.least_batch if self._in_force else 1
        if self._gate is not None:
            train = self._asked["train"]
            client.site.quantities = train.variables.keys() - train.coded.keys()
        self._node.start(self._states, private, step, *self._stages())
        if self._in_force:
            self._in_force.check_schedule(client.site, plan, self._total_rows)
        if self._private or not self.site.allow_rows:  # a private run's have no noise
            client.site.keep = OwnResults(folder, self._names)
        if new:
            files.write_text(folder / "run.json", json.dumps(self._terms() | {"edition": EDITION}))
        self.run = run
        kind = ", private" if self._private else ""
        console.say(f"Run {run}: {self.config.strategy_name}{kind}")
        return {}

    def _check_plan(self, plan: Plan, client: Client) -> None:
        guarantee = plan.guarantee
        if not (plan.protects and guarantee.unit == client.unit):
            raise InputError("The privacy plan has seeded noise, or is not this method's.")
        if self._adds_noise and guarantee.trust == "central":
            raise InputError("The run's config has the site add noise, but its plan doesn't.")
        sharing = len(self.site.charter.sites) if self.secure else None
        if guarantee.distributed and guarantee.sites != sharing:
            raise InputError(
                "The privacy plan shares its noise among other sites than its charter's."
            )

    def _stages(self) -> list[Stage]:
        """The site's own, which follow those of any privacy plan."""
        client, least = self._node.client, self._least_scored
        return [Rules(client, self._allows_rows, least, self._in_force, self._admit)]

    def _rescale(self, step: dict[str, Any]) -> dict[str, Any]:
        if self.plan is None or not self.plan.bounds(SCALES):
            raise RunError("Only a run with private scales can change its encoding.")
        return self._node.rescale({}, step)

    # What the site has kept of the run.

    def _is_older(self, run: object) -> bool:
        """Whether an earlier release began it here. It then keeps its split and its last batches.

        The site's own file decides, as a config could claim any edition.
        """
        if not RUN_ID.fullmatch(str(run)):
            return False
        folder = self.site.folder / "runs" / str(run)
        return (folder / "run.json").exists() and "edition" not in read_terms(folder)

    def _claim(self, folder: Path, fresh: bool) -> bool:
        """Whether the run is new here. If it isn't, it must be as it was."""
        if not (folder / "run.json").exists():
            if not fresh:
                raise RunError("It has lost what it kept of this run. Start a new run.")
            return True
        stored, now = read_terms(folder), self._terms()
        # The terms first: under other terms, whether the split is the same would tell of the rows.
        if stored["terms"] != now["terms"]:
            raise InputError(
                "The run's config or encoding has changed since it began. The encoding is pooled, "
                "so the cause may be in any site's data. Undo the change, or start anew."
            )
        if stored["data"] != now["data"]:
            raise InputError(
                "Its data have changed since this run began. Put them back, or start anew."
            )
        return False

    def _terms(self) -> dict[str, Any]:
        opening, _, _, encoding, beginning = self._steps
        tree = {k: v for k, v in json.loads(opening["config"]).items() if k not in RESUMABLE_KEYS}
        terms = [tree, self._first, encoding["schema"], encoding["total_rows"], beginning["plan"]]
        digest = hashlib.sha256(json.dumps(terms, sort_keys=True).encode()).hexdigest()
        return {"format": files.FORMAT, "data": self._fingerprint, "terms": digest}

    # The requests that follow the set-up.

    def _serve(self, message: Message, options: ConfigRecord) -> RecordDict:
        if self.run is None:
            raise RunError("The run has not been set up.")
        phase = str(options["phase"])
        self._check_request(message, phase, options["server-round"])
        content = self._node.handle(message).content
        self._states.save()
        if self.plan is not None and self.plan.has_update(phase):
            self._mechanism.forget(int(str(options["server-round"])))
        return content

    def _admit(self, request: Request, reply: Reply, cohort: Cohort) -> None:
        """Every reply passes here: an exact one goes to the gate, and a noisy one to the ledger."""
        phase, plan = request.phase, self.plan
        if self._gate is not None:
            declared = declared_phases(self._node.client)
            if phase not in declared:
                raise InputError(
                    f"The method doesn't declare what its phase '{phase}' sums. Give the client's "
                    "class `declaration = Declaration(phases={'train': 'rows', "
                    f"'{phase}': 'rows'}})`."
                )
            by_client = self._by_client and bool(reply.rows) and phase != SCORE
            for part in parts_read(request, self._asked):
                self._pass_the_gate(part, declared[phase], cohort.index, by_client)
            if self._node.client.declaration.fits_alone and reply.rows:
                for client in sorted(set(cohort.index.tolist()) - self._withheld):
                    self._pass_the_gate("train", declared[phase], np.array([client]))
        if plan is not None and plan.bounds(phase) and plan.guarantee.trust != "central":
            self._ledger.charge(str(self.run), plan, self.secure)

    def _check_request(self, message: Message, phase: str, round_: object) -> None:
        methods_own = phase.isidentifier() and phase[0] != "_" and not hasattr(Client, phase)
        if phase == SCORE:
            allowed = self._scores and not self._private
        elif self.plan is not None and phase in (SCALES, SCORES):
            # Without its own noise, the site's scores would reach the server as they are.
            exact_scores = phase == SCORES and not self._adds_noise
            allowed = bool(self.plan.bounds(phase)) and (self._scores or not exact_scores)
        elif self.plan is not None:
            allowed = methods_own and bool(self.plan.bounds(phase))
        else:
            allowed = methods_own or phase == EXPORT
        if not allowed:
            raise InputError(f"It does not answer '{phase}' in this run.")
        arrays = from_record(message.content.array_records["arrays"])
        if any(name.split() != [name] for name in arrays):  # the client would read another name
            raise RunError("The name of a request's array can't hold white space.")
        ids = arrays.get(ROWS + "id")
        if type(round_) is not int or not (ids is None or self._hosts(ids)):
            raise RunError("A request has no round, or names clients that are not the site's.")

    def _hosts(self, ids: np.ndarray) -> bool:
        if ids.dtype != np.int64 or ids.ndim != 1 or np.any(ids[1:] <= ids[:-1]):
            return False
        if not len(ids):  # it still has a mask to add
            return self.secure
        return self._first <= int(ids[0]) and int(ids[-1]) < self._first + self._clients
