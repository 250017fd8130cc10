"""Any torch module as a Model."""

import copy
import ctypes
import inspect
import platform
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.base import given, randomness
from fedsim.base.arrays import Arrays
from fedsim.base.devices import CPU, chunk_size, pick_device, seeded
from fedsim.base.errors import InputError
from fedsim.base.settings import locate
from fedsim.data.rows import CHUNK
from fedsim.data.schema import Schema
from fedsim.data.source import NO_LABEL
from fedsim.models import calling, isolation, probing
from fedsim.models.isolation import Snapshot, is_built_in
from fedsim.models.model import SUPPLIED, SUPPLIED_IF_NEEDED, Model, checksum
from fedsim.models.objective import Head, Objective, Scale
from fedsim.models.probing import Effects, Inputs, ModuleState, refuse_lost_changes
from fedsim.models.trials import TRIAL_ROWS, Mixing, Trials

LORA = "fedsim.models.text.Lora"
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


@cache
def keep_freed_memory() -> None:
    """Each step frees and takes the same few large arrays, and fresh pages can double its time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)


# -- Building a user's module, and fitting the encoding of the rows to it.


def construct(target: str, arguments: dict[str, Any], schema: Schema) -> nn.Module:
    parts = schema.parts or []
    known = {
        "input_shape": tuple(parts[0][1] if len(parts) == 1 else schema.shape),
        "inputs": schema.inputs,
        "outputs": schema.given_outputs or schema.outputs,
        "target_shape": schema.task.shape,
        "classes": schema.classes and len(schema.classes),
        "vocabulary": schema.vocabulary,
    }
    supplied = {name: known[name] for name in _supplied(target, arguments)}
    if supplied.get("vocabulary", 1) is None:
        raise InputError(
            f"{target} takes token ids, but the inputs aren't whole numbers from 0, or "
            "data.public or a site's min_cell hides how many ids there are. Give token data, or "
            "set model.vocabulary."
        )
    module = locate(target, "model._target_")(**supplied, **arguments)
    if not isinstance(module, nn.Module):
        raise InputError(f"model._target_={target} must give a torch.nn.Module.")
    return module


def fitted_schema(
    schema: Schema, target: str, arguments: dict[str, Any], inputs: Inputs, head: Head | None
) -> Schema:
    if inputs.are_tokens:
        schema = _unscaled(schema, target, inputs)
    if "vocabulary" not in _supplied(target, arguments):
        schema = replace(schema, vocabulary=None)
    if head and schema.classes and head.width > len(schema.classes):
        schema = _widened(schema, head.width)
    return schema


def _supplied(target: str, arguments: dict[str, Any]) -> list[str]:
    declared = inspect.signature(locate(target, "model._target_")).parameters
    needed = [n for n, p in declared.items() if p.default is p.empty and n not in arguments]
    return [n for n in SUPPLIED if n in declared] + [n for n in SUPPLIED_IF_NEEDED if n in needed]


def _unscaled(schema: Schema, target: str, inputs: Inputs) -> Schema:
    if schema.vocabulary is None:
        if schema.is_scaled:
            raise InputError(
                f"{target} takes its inputs as token ids, which scaling would change. "
                "Use data.scale=none."
            )
        return schema
    if inputs.tables and schema.vocabulary > max(inputs.tables):
        raise InputError(
            f"The inputs have ids up to {schema.vocabulary - 1:,}, but the embedding of {target} "
            f"has {max(inputs.tables):,} rows. A constructor that declares `vocabulary` is given "
            "the number that it needs."
        )
    return replace(schema, center=[0.0], scale=[1.0], unit_rows=False)


def _widened(schema: Schema, width: int) -> Schema:
    """A class for each output. Labels that number the outputs do so, as they would in torch."""
    assert schema.classes is not None and schema.class_shares is not None
    shares = dict(zip(schema.classes, schema.class_shares, strict=True))
    classes = [str(number) for number in range(width)]
    if not shares.keys() <= set(classes):
        classes = [*shares, *(f"unseen {number + 1}" for number in range(width - len(shares)))]
    return replace(
        schema,
        classes=classes,
        class_shares=[shares.get(name, 0.0) for name in classes],
        given_outputs=schema.given_outputs or schema.outputs,
    )


# -- The module as one flat vector.

Stack = list[Tensor]  # the model's tensors in order, each with a leading axis of clients


class Network(Model):
    """It has one real module, into which each use loads its own parameters."""

    def __init__(
        self, target: str, arguments: dict[str, Any], schema: Schema, seed: int, device: str
    ) -> None:
        keep_freed_memory()
        self.name, self.device = target, pick_device(device)
        self.chunk = chunk_size(self.device, CHUNK)
        self.kernels: dict[str, Any] = {}  # what trials have chosen for it, shared by all nodes
        self._start: Snapshot | None = None
        seed = int(randomness.generator(seed, "model").integers(2**63))
        make = partial(construct, target, arguments, schema)
        with seeded(seed // 2, CPU), randomness.global_seed(seed // 2):
            parts, frozen = ([], {}) if self.vetted else _first_look(make())
        with seeded(seed, CPU), randomness.global_seed(seed):
            module, originals = isolation.unshared(make, parts, target) if parts else (make(), [])
            self.module = module.float().cpu()
            if target == given.MODULE:  # for messages
                self.name = type(module).__name__
            self.is_adapted = bool(schema.parts)  # whether `calling` translates for it
            if schema.parts:
                calling.take_parts(self.module, schema.parts)
            with isolation.leaving_alone(originals, target):
                self._inspect(target, arguments, schema)
        self.pretrained = {name: each for name, each in frozen.items() if name in self.constants}
        self.summed_metrics = _summed_metrics(self.module, self.name)
        self.module.to(self.device)

    def _inspect(self, target: str, arguments: dict[str, Any], schema: Schema) -> None:
        module, name, shape = self.module, self.name, tuple(schema.shape)
        probing.refuse_unsupported(module, name)
        fix = calling.how_called(schema.parts) if schema.parts else probing.FIX
        if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
            probing.find_inputs(module, name, shape, fix)  # which gives them their shapes
        self._lay_out()
        module.train()  # as it is for the trial below: transformers note the mode in an attribute
        state, start = ModuleState(module), Snapshot(module, strict=False)
        self.inputs = probing.find_inputs(module, name, shape, fix)
        if schema.parts:  # only some of them are ids
            self.inputs = replace(self.inputs, tables=(), whole=calling.whole_places(schema.parts))
        self.numbers_per_row, outputs = probing.measure(module, self.inputs)
        if calling.gives_dict(outputs):
            state.restore_tensors()
            start.restore()
            calling.give_predictions(module)
            self.is_adapted = True
            return self._inspect(target, arguments, schema)
        first = probing.first_tensor(outputs)
        by_row = isinstance(first, Tensor) and first.shape[:1] == (2,)
        head = Head.of(tuple(first.shape[1:]), schema.task) if by_row else None
        self.schema = fitted_schema(schema, target, arguments, self.inputs, head)
        if by_row:
            self.objective = Objective(module, name, self.schema.task, head, outputs)
        if not by_row or not (self.objective.own_loss or (head and first is outputs)):
            raise _unfit(name, outputs, schema)
        self.predicts, self.width = head is not None, first.numel() // 2
        self.has_own_scores = self.objective.own_loss or self.objective.own_metrics
        self._takes_labels = self.is_adapted and head is not None and self._tries_labels(head)

        x = probing.sample(module, self.inputs, 3)
        with suppress(Exception):  # on real rows it may work, or fail as in any loop
            module.train()(x)
        self.effects: Effects = state.changes()
        refuse_lost_changes(state, self.effects, module, self.layout, name)
        state.restore_tensors()
        self.mixing = Mixing()
        if not self.vetted:
            self._interpret(head)
        if self.effects.attributes:
            start.restore()
        # State outside the vector, which each client must find as it was.
        unsent = self.effects.attributes or set(self.effects.tensors) - module.state_dict().keys()
        self._forgets = bool(unsent)

    def _tries_labels(self, head: Head) -> bool:
        """Whether it works out its own loss from `labels`, as Hugging Face's models do."""
        schema, x = self.schema, self.inputs.constant(2, 1)
        y = torch.zeros(2, *schema.task.shape, dtype=self.objective.label_type)
        is_log_odds = schema.classes is not None and head.width == 1  # it would take a number
        if self.objective.own_loss or is_log_odds:
            return False
        if calling.loss_from_labels(self.module, x, y) is None:
            return False
        if schema.classes and y.dim() == 2 and calling.predicts_next(self.module, x, y):
            self.schema = replace(schema, predicts_next=True)
        return True

    def _interpret(self, head: Head | None) -> None:
        """What the outputs of a user's module mean, and how its own scores must be taken."""
        objective, trials = self.objective, Trials(self.module, self.inputs, self.schema.task)
        if head is not None:
            objective.scale = trials.scale(head)
            if objective.scale is not Scale.LOGITS:
                objective.training_scale = trials.scale(head, training=True)
            self.predicts = not objective.own_loss or trials.predicts(objective, head)
        if not self.predicts:
            objective.scale = Scale.LOGITS  # which are passed on as they are
        if self.has_own_scores:
            self.mixing = trials.mixing(objective)
            self.batched_scores = frozenset(self.mixing.batched)

    def _lay_out(self) -> None:
        tensors: dict[str, Tensor] = {
            name: tensor for name, tensor in self.module.named_parameters() if tensor.requires_grad
        }
        if not tensors:
            raise InputError(f"{self.name} has no trainable parameters.")
        self.trainable = sum(tensor.numel() for tensor in tensors.values())
        self.trainable_tensors = len(tensors)
        stored = self.module.state_dict()
        for name, buffer in self.module.named_buffers():
            # One with infinities is a mask, of which no change could be sent.
            if name in stored and buffer.is_floating_point() and buffer.isfinite().all():
                tensors[name] = buffer
        self.layout, end = {}, 0
        for name, tensor in tensors.items():
            self.layout[name] = slice(end, end + tensor.numel()), tuple(tensor.shape)
            end += tensor.numel()
        self.initial = torch.cat([t.detach().reshape(-1) for t in tensors.values()]).numpy()
        shared = {tensor.data_ptr(): name for name, tensor in tensors.items()}
        again = {n: t.data_ptr() for n, t in stored.items() if n not in tensors}
        self.aliases = {name: shared[place] for name, place in again.items() if place in shared}
        self.constants = {
            n: t.numpy().copy() for n, t in stored.items() if t.data_ptr() not in shared
        }

    @property
    def network(self) -> "Network":
        return self

    @property
    def vetted(self) -> bool:
        return is_built_in(self.name)

    @property
    def has_known_encoder(self) -> bool:
        """Whether it is `model=lora` on an encoder of transformers that keeps rows apart."""
        return self.name == LORA and bool(self.module.is_known) and not isolation.has_global_hooks()

    def with_module(self, module: nn.Module, inputs: Inputs) -> "Network":
        """For a module that has the same vector and outputs, but takes other inputs."""
        other = copy.copy(self)
        other.module, other.inputs, other.kernels = module, inputs, {}
        other.numbers_per_row = probing.measure(module, inputs)[0]
        vars(other).pop("_holders", None)
        return other

    def move(self, device: torch.device) -> None:
        self.device = device
        self.module.to(device)

    @contextmanager
    def on_cpu(self) -> Iterator[None]:
        """For trials, which leave no trace. On a card, one bad index would end the process."""
        device = self.device
        self.move(CPU)
        try:
            yield
        finally:
            self.move(device)
            self.module.train()  # every layer, as a trial may have set the mode of only some
            self.load(self.shared(self.initial))
            self.module.zero_grad()

    def forget(self, strict: bool = False) -> None:
        """Puts back what the module keeps outside the vector. Once `strict`, it stays so."""
        if self._start is None or (strict and not self._start.strict):
            self._start = Snapshot(self.module, strict)
        self._start.restore()

    def adopt(self, tensors: Arrays, origin: object, left_out: Mapping[str, int]) -> None:
        super().adopt(tensors, origin, left_out)
        saved = self.to_tensors(self.initial) | self.constants
        self.module.load_state_dict({n: torch.tensor(a) for n, a in saved.items()}, strict=False)

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.float32, device=self.device)

    def shared(self, array: np.ndarray) -> Tensor:
        """As `tensor`, only to be read: a large array isn't copied."""
        if array.size < CHUNK or array.dtype != np.float32 or min(array.strides) < 0:
            return self.tensor(array)
        with warnings.catch_warnings(action="ignore"):  # of an array that is read-only
            return torch.from_numpy(array).to(self.device)

    def rows(self, x: np.ndarray) -> Tensor:
        """Encoded rows, in the type that the module takes. It may share their memory."""
        x = np.asarray(x)
        is_whole = x.dtype.kind in "iu" or self.inputs.dtype != torch.int64 or not (x % 1).any()
        if not is_whole:
            raise InputError(f"{self.name} takes token ids, but some inputs aren't whole numbers.")
        x = np.require(x, requirements="W")
        return torch.as_tensor(x, dtype=self.inputs.dtype, device=self.device)

    def labels(self, y: np.ndarray) -> Tensor:
        y = np.require(y, requirements="W")
        return torch.as_tensor(y, dtype=self.objective.label_type, device=self.device)

    def empty(self, shape: Sequence[int]) -> Tensor:
        """By NumPy where it can be: glibc seldom reuses torch's large, aligned blocks."""
        if self.device.type == "cpu":
            return torch.from_numpy(np.empty(tuple(shape), np.float32))
        return torch.empty(shape, device=self.device)

    def views(self, parameters: Tensor) -> dict[str, Tensor]:
        return {name: parameters[place].view(shape) for name, (place, shape) in self.layout.items()}

    def stack(self, rows: Tensor) -> Stack:
        """Views of a row of parameters for each client."""
        return [rows[:, place].view(len(rows), *shape) for place, shape in self.layout.values()]

    def live(self) -> list[Tensor]:
        """The module's own tensors, in the vector's order. A `forward` may replace a buffer."""
        return [getattr(layer, key) for layer, key in self._holders]

    def load(self, parameters: Tensor) -> list[Tensor]:
        """Makes the module as a new copy with that vector would be, and gives its tensors."""
        if not self.module.training:  # `eval` may have merged adapters, for `train` to take out
            self.module.train()
        if self._forgets:
            self.forget()
        tensors = self.live()
        with torch.no_grad():
            for tensor, value in zip(tensors, self.views(parameters).values(), strict=True):
                tensor.detach().copy_(value)
        return tensors

    @cached_property
    def _holders(self) -> list[tuple[nn.Module, str]]:
        places = (name.rpartition(".") for name in self.layout)
        return [(self.module.get_submodule(layer), key) for layer, _, key in places]

    def outputs(self, parameters: np.ndarray, x: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(x), self.width), np.float32)
        for block, made in self._blocks(parameters, x):
            outputs[block] = self.objective.flat(made).cpu().numpy()
        return outputs

    def evaluate(
        self, parameters: np.ndarray, x: np.ndarray, y: np.ndarray, batch_size: int | None = None
    ) -> tuple[np.ndarray, Arrays]:
        outputs, scores = np.empty((len(x), self.width), np.float32), Arrays()
        for block, made in self._blocks(parameters, x, batch_size if self.mixing.sized else None):
            outputs[block] = self.objective.flat(made).cpu().numpy()
            for name, values in self._own_scores(made, self.labels(y[block])).items():
                scores.setdefault(name, np.empty(len(x)))[block] = values.cpu().numpy()
        return outputs, scores

    def row_losses(self, parameters: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        if "loss" in self.batched_scores:
            return self.evaluate(parameters, x, y)[1].get("loss", np.empty(0))
        losses = np.empty(len(x))
        for block, made in self._blocks(parameters, x):
            labels = self.labels(y[block])
            losses[block] = self.objective.losses(made, labels, training=False).cpu().numpy()
        return losses

    def _own_scores(self, outputs: Any, y: Tensor) -> dict[str, Tensor]:
        """One value for a batch stands for each of its rows."""
        if "loss" in self.batched_scores:
            return self.objective.batch_scores(outputs, y)
        return self.objective.own_scores(outputs, y)

    def _blocks(
        self, parameters: np.ndarray, x: np.ndarray, rows: int | None = None
    ) -> Iterator[tuple[slice, Any]]:
        """What the module gives for the rows, as it is evaluated."""
        self.load(self.shared(parameters))
        self.module.eval()
        step = rows or max(
            TRIAL_ROWS if self.batched_scores else 1, self.chunk // self.numbers_per_row
        )
        with seeded(0, self.device), torch.no_grad():
            for first in range(0, len(x), step):
                block = slice(first, first + step)
                yield block, self.module(self.rows(x[block]).clone())

    def batch_loss(self, x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Any]:
        """From each row's weight in the mean. With the outputs."""
        if not self._takes_labels:
            outputs = self.module(x)
            return self.objective.total(outputs, y, weights), outputs
        if self.schema.predicts_next:  # it moves them by one place itself
            y = torch.cat([torch.full_like(y[:, :1], NO_LABEL), y[:, :-1]], dim=1)
        loss, outputs = self.module(x, labels=y)
        return loss * (weights[0] * len(y)), outputs

    def released(self, parameters: np.ndarray) -> nn.Module:
        """The module with that vector, for the user to keep. This Network is used up."""
        self.load(self.tensor(parameters))
        calling.remove_hooks(self.module)
        return self.module.eval()

    def penalty(self, rows: Tensor) -> Tensor:
        """The module's `penalty`, for a row of trainable parameters for each client."""
        penalty: Any = self.module.penalty
        # One that forgot `dim=1` would mix the clients.
        return (
            penalty(rows) if self.vetted else torch.stack([penalty(r).sum() for r in rows.split(1)])
        )

    @property
    def has_penalty(self) -> bool:
        return callable(getattr(self.module, "penalty", None))


def _first_look(module: nn.Module) -> tuple[isolation.Parts, dict[str, int]]:
    """Of a module that was made with another seed: its parts, and its frozen weights' checksums."""
    frozen = {
        name: checksum(weights.detach().float().cpu().numpy())
        for name, weights in module.named_parameters(remove_duplicate=False)
        if not (weights.requires_grad or nn.parameter.is_lazy(weights))
    }
    return isolation.watched(module), frozen


def _summed_metrics(module: nn.Module, name: str) -> dict[str, Any]:
    metrics: Any = getattr(module, "summed_metrics", {})
    if not hasattr(metrics, "items"):
        raise InputError(f"{name}.summed_metrics must be a dict from names to torchmetrics.")
    return dict(metrics.items())


def _unfit(name: str, outputs: Any, schema: Schema) -> InputError:
    task = schema.task
    got = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
    per_class = [len(schema.classes)] if schema.classes and len(schema.classes) > 2 else []
    wanted = (2, *task.shape, *per_class) if task.shape else (2, task.outputs)
    labels = ""
    if schema.classes and task.shape and task.shape in (got[2:], got[1:-1]):
        labels = f" The labels reach {schema.classes[-1]}, and only {NO_LABEL} is skipped."
    elif not schema.classes and not task.shape:
        labels = " The target is taken as a quantity; for classes, add data.task=classification."
    return InputError(
        f"For 2 rows {name} gives {got}, not {wanted}.{labels} {probing.FIX} Other outputs need "
        "a method `loss(outputs, y)`, and must be a tensor or a tuple that begins with one."
    )
