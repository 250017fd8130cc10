"""Choosing a device."""

import os

import pytest
import torch

import fedsim
from fedsim.base import devices
from fedsim.cli import main
from fedsim.models import network


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(run):
    with pytest.raises(fedsim.InputError, match="finds no GPU"):
        run("strategy=fedavg device=cuda")


def test_a_card_that_torch_cannot_run_is_passed_over_or_refused(monkeypatch, capsys):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore advice")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert devices.pick_device("auto").type == "cpu"
    assert "no kernel image is available). Using the CPU" in capsys.readouterr().err
    with pytest.raises(fedsim.InputError, match="supports the card"):
        devices.pick_device("cuda")


def test_a_card_is_set_to_full_precision_and_to_repeat_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(devices, "_fault", lambda: None)
    cudnn = torch.backends.cudnn
    for flag, value in {"allow_tf32": True, "deterministic": False, "benchmark": True}.items():
        monkeypatch.setattr(cudnn, flag, value)
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    try:
        assert devices.pick_device("auto").type == "cuda"
        assert torch.are_deterministic_algorithms_enabled()  # for `index_add` and `scatter_add`
        assert os.environ.pop("CUBLAS_WORKSPACE_CONFIG") == ":4096:8"
    finally:
        torch.use_deterministic_algorithms(False)
    assert (cudnn.allow_tf32, cudnn.deterministic, cudnn.benchmark) == (False, True, False)


def test_on_a_card_the_cpus_generator_is_seeded_too(monkeypatch):
    """torchvision's transforms draw from it, wherever the image is."""
    own = torch.Generator()
    monkeypatch.setattr(torch.cuda, "default_generators", (own,))
    before = torch.get_rng_state()
    with devices.seeded(7, torch.device("cuda", 0)):
        drawn = torch.rand(3), torch.rand(3, generator=own)
    expected = torch.rand(3, generator=torch.Generator().manual_seed(7))
    assert all(torch.equal(each, expected) for each in drawn)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.slow
def test_ray_does_not_hide_a_gpu_that_was_asked_for(run):
    pytest.importorskip("ray")
    with pytest.raises(fedsim.InputError, match=r"runtime\.gpus=0\.5"):
        run("strategy=fedavg runtime=ray device=cuda")


def test_predictions_are_made_on_the_chosen_device(run, monkeypatch, tmp_path, capsys):
    result, asked = run("strategy=fedavg model=mlp rounds=1 device=cpu"), []
    monkeypatch.setattr(network, "pick_device", lambda name: asked.append(name) or devices.CPU)
    (tmp_path / "new.csv").write_text("country,year\nChad,2010\n")
    words = ["predict", str(result.folder), str(tmp_path / "new.csv")]
    assert main([*words, "device=cuda"]) == 0 and asked == ["cuda"]
    assert main([*words, "device=tpu"]) == main([*words, "rounds=2"]) == 2
