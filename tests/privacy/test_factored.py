"""The door's norms and sums of rows in factors, against rows that plain autograd formed."""

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.privacy import adaptive, clipping
from fedsim.training.factored import Factored, Outer
from fedsim.training.row_formulas import joined, layer_blocks

LAYERS = [
    (lambda: nn.Linear(20, 30), (20,)),
    (lambda: nn.Linear(20, 30), (3, 20)),
    (lambda: nn.Conv1d(8, 30, 3, padding=1, stride=2), (8, 5)),
    (lambda: nn.Conv2d(8, 30, (2, 3), padding=(0, 1), dilation=(2, 1)), (8, 4, 2)),
    (lambda: nn.Embedding(50, 4, padding_idx=1), (6,)),
    (lambda: nn.LayerNorm(5), (3, 5)),
]


@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_factors_give_the_clipped_sum_of_formed_rows(make, shape):
    torch.manual_seed(0)
    layer = make()
    x = torch.randint(4, (5, *shape)) if type(layer) is nn.Embedding else torch.randn(5, *shape)
    slopes, weights = torch.randn_like(layer(x)), list(layer.parameters())
    slopes[2] = torch.nan
    each = (torch.autograd.grad(layer(x[[i]]), weights, slopes[[i]]) for i in range(5))
    rows = np.stack([nn.utils.parameters_to_vector(parts).numpy() for parts in each])
    with torch.no_grad():
        blocks = dict(layer_blocks(layer, x, slopes, 5))
    terms = Factored([joined([blocks[weight]]) for weight in weights])
    bound = float(np.nanmedian(np.linalg.norm(rows, axis=1))) * 1.01
    for door, more in ((clipping.bounded_sum, ()), (adaptive.bounded_sum, (1.0,))):
        np.testing.assert_allclose(door(terms, bound, *more), door(rows, bound, *more), atol=1e-4)


@pytest.mark.parametrize("size", [1e-20, 1.0, 1e6, 1e12, 1e30])
def test_products_that_cancel_get_no_row_past_the_bound(size):
    torch.manual_seed(0)
    left, right = size * torch.randn(1, 1, 9), torch.randn(1, 1, 7)
    values = torch.cat([left, torch.randn(1, 1, 9), -left], 1)
    terms = Factored([Outer(values, torch.cat([right, torch.randn(1, 1, 7), right], 1))])
    assert np.linalg.norm(clipping.bounded_sum(terms, 0.5)) <= 0.5


def test_a_weight_that_two_layers_share_is_clipped_as_one():
    torch.manual_seed(0)
    first, second = nn.Linear(30, 30, bias=False), nn.Linear(30, 30, bias=False)
    second.weight = first.weight
    x, slopes = torch.randn(2, 5, 30)
    hidden = first(x)
    scores = (second(hidden.tanh()) * slopes).sum(1)
    each = (torch.autograd.grad(score, first.weight, retain_graph=True)[0] for score in scores)
    rows = np.stack([gradient.flatten().numpy() for gradient in each])
    (inner,) = torch.autograd.grad(scores.sum(), hidden)
    uses = [(first, x, inner), (second, hidden.detach().tanh(), slopes)]
    terms = Factored([joined([block for use in uses for _, block in layer_blocks(*use, 5)])])
    assert isinstance(terms.blocks[0], Outer)
    np.testing.assert_allclose(clipping.norms(terms), np.linalg.norm(rows, axis=1), rtol=1e-5)
    found, expected = (clipping.bounded_sum(each, 1.0) for each in (terms, rows))
    np.testing.assert_allclose(found, expected, atol=1e-6)
