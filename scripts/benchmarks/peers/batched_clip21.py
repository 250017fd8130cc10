"""Clip21-SGD2M for the MLP, batched by hand: all clients, full gradients, no autograd."""

import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.peers import networks
from benchmarks.results import Result, Start
from benchmarks.workloads import BETA, CLASSES, CLIP, LR

BLOCK = 10  # clients whose state stays in the cache between the passes over it


def run(path: Path, start: Start) -> Result:
    x, y, sizes = networks.rows(path, "mlp")
    x, y = x.unflatten(0, (len(sizes), -1)), torch.eye(CLASSES)[y].unflatten(0, (len(sizes), -1))
    shapes = [torch.Size(array.shape) for array in start.tensors.values()]
    point = torch.cat([torch.tensor(array).flatten() for array in start.tensors.values()])
    layers = _views(point, shapes)
    v, g = torch.zeros(2, len(sizes), len(point))
    scratch, direction, seconds = torch.empty(BLOCK, len(point)), torch.zeros_like(point), []
    for _ in start.cohorts:
        began = time.perf_counter()
        for own_x, own_y, own_v, own_g in zip(*(t.split(BLOCK) for t in (x, y, v, g)), strict=True):
            _blend_gradients(layers, own_x, own_y, _views(own_v, shapes))
            u = torch.sub(own_v, own_g, out=scratch[: len(own_v)])
            factors = CLIP / u.norm(dim=1).clamp_(min=CLIP)
            own_g.addcmul_(u, factors[:, None])
            direction.addmv_(u.T, factors, alpha=1 / len(sizes))
        point.sub_(direction, alpha=LR)
        seconds.append(time.perf_counter() - began)
    return Result(seconds, {n: t.numpy() for n, t in zip(start.tensors, layers, strict=True)})


def _blend_gradients(layers: list[Tensor], x: Tensor, y: Tensor, v: list[Tensor]) -> None:
    """v ← (1 − β) v + β ∇f, with no gradient ever stored. y is one-hot."""
    w1, b1, w2, b2 = layers
    hidden = torch.nn.functional.linear(x, w1, b1).relu_()
    outer = torch.nn.functional.linear(hidden, w2, b2).softmax(2).sub_(y).div_(x.shape[1])
    inner = (outer @ w2).mul_(hidden > 0)
    for weight, bias, error, inputs in ((*v[:2], inner, x), (*v[2:], outer, hidden)):
        weight.baddbmm_(error.mT, inputs, beta=1 - BETA, alpha=BETA)
        bias.lerp_(error.sum(1), BETA)


def _views(flat: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    pieces = flat.split([shape.numel() for shape in shapes], dim=-1)
    return [piece.unflatten(-1, shape) for piece, shape in zip(pieces, shapes, strict=True)]
