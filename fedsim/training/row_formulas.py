"""A layer's gradients for each row, from its inputs and its outputs' gradient, the cheaper way."""

from collections.abc import Iterator
from typing import Any

import torch
from opacus import GradSampleModule
from torch import Tensor, nn

from fedsim.training.factored import Block, Formed, Lookup, Outer

PASS = 60  # what it costs to store, measure and sum a number, in float32 multiplications
MOST_POSITIONS = 512  # in a factored block


def layer_blocks(
    layer: Any, inputs: Tensor, gradient: Tensor, rows: int
) -> Iterator[tuple[Tensor, Block]]:
    """For one call of the layer, each parameter with its block."""
    if type(layer) is nn.Embedding:
        ids = inputs.reshape(rows, -1).long()
        values = gradient.reshape(rows, -1, gradient.shape[-1])
        if layer.padding_idx is not None:
            values = values.masked_fill((ids == layer.padding_idx)[:, :, None], 0)
        yield layer.weight, Lookup(values, ids, layer.num_embeddings)
        return
    if type(layer) is nn.Linear:
        values, seen = (each.reshape(rows, -1, each.shape[-1]) for each in (gradient, inputs))
    elif _is_plain_convolution(layer):
        values, seen = gradient.flatten(2).mT, _patches(layer, inputs)
    else:
        formula = GradSampleModule.GRAD_SAMPLERS[type(layer)]
        for parameter, each in formula(layer, [inputs.contiguous()], gradient.contiguous()).items():
            yield parameter, Formed(each.reshape(rows, parameter.numel()))
        return
    yield layer.weight, Outer(values, seen)
    if layer.bias is not None:
        yield layer.bias, Formed(values.sum(1))


def joined(blocks: list[Block]) -> Block:
    """The sum of a parameter's uses. They aren't orthogonal, so they must be measured as one."""
    first = blocks[0]
    if len(blocks) > 1 and {type(block) for block in blocks} == {Outer}:
        first = Outer(*(torch.cat([vars(b)[name] for b in blocks], 1) for name in first.tensors()))
    elif len(blocks) > 1:
        return Formed(sum((block.formed() for block in blocks[1:]), first.formed()))
    return first if _is_cheaper_factored(first) else Formed(first.formed())


def _is_cheaper_factored(block: Block) -> bool:
    """Factors need their positions' Gram matrices, and a product in float64, which costs double."""
    if isinstance(block, Formed):
        return False
    positions, numbers = block.values.shape[1], block.values.shape[2]
    product = 0
    if isinstance(block, Outer):
        numbers, product = numbers + block.inputs.shape[2], positions * block.width
    cost = product + positions * numbers * (2 * positions + PASS)
    return 0 < positions <= MOST_POSITIONS and cost < PASS * block.width


def _is_plain_convolution(layer: Any) -> bool:
    return (
        type(layer) in (nn.Conv1d, nn.Conv2d)
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and not isinstance(layer.padding, str)
    )


def _patches(layer: Any, inputs: Tensor) -> Tensor:
    """What the kernel sees at each position: rows × positions × (channels · kernel)."""
    if any(layer.padding):
        inputs = nn.functional.pad(inputs, [side for p in layer.padding[::-1] for side in (p, p)])
    windows, axes = inputs.contiguous(), range(2, inputs.dim())
    for axis, size, step, gap in zip(
        axes, layer.kernel_size, layer.stride, layer.dilation, strict=True
    ):
        windows = windows.unfold(axis, gap * (size - 1) + 1, step)[..., ::gap]
    # With the positions last, the copy moves runs of neighbouring numbers.
    ordered = windows.permute(0, 1, *(axis + len(axes) for axis in axes), *axes)
    return ordered.reshape(len(inputs), layer.weight[0].numel(), -1).mT
