"""Choosing a device."""

import pytest
import torch

import fedsim


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(run):
    with pytest.raises(fedsim.InputError, match="finds no GPU"):
        run("strategy=fedavg device=cuda")
