"""The ablation settings of `starjscc`."""

import pytest
import torch

from edgejscc import Encoder, models
from edgejscc.export.manifest import compute_pair_id
from edgejscc.models.checkpoint import save_checkpoint
from edgejscc.models.starjscc import ATTENTION_MODULES, BLOCKS
from edgejscc.workflows.export import export

TINY_CONFIG = {"widths": (12, 16, 16), "depths": (0, 0, 1), "expansion": 2}


def build_perturbed_model(**settings):
    torch.manual_seed(0)
    model = models.build("starjscc", **TINY_CONFIG, **settings).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("attention", ATTENTION_MODULES)
@pytest.mark.parametrize("snr_input", [True, False])
def test_snr_affects_components_only_with_snr_input(attention, snr_input):
    model = build_perturbed_model(attention=attention, snr_input=snr_input)
    tensor, cbr = torch.rand(1, 3, 16, 16), torch.tensor([1 / 6])
    for component in model.encoder, model.decoder:
        low, high = (component(tensor, torch.tensor([snr_db]), cbr) for snr_db in (0.0, 25.0))
        assert torch.equal(low, high) != snr_input
        tensor = low


def test_mobilenet_block_has_parameter_count_of_star_block():
    star, mobilenet = (
        sum(parameter.numel() for parameter in BLOCKS[name](128, 3).parameters())
        for name in ("star", "mobilenet")
    )
    assert mobilenet == pytest.approx(star, rel=0.05)


def test_ablation_checkpoint_exports(photo, tmp_path):
    original = build_perturbed_model(block="efficientnet", attention="cbam", snr_input=False)
    save_checkpoint(original, tmp_path / "weights.safetensors")
    export(models.load("starjscc", tmp_path / "weights.safetensors"), tmp_path / "bundle")
    frame = Encoder(tmp_path / "bundle").encode(photo[:32, :32], 10, "1/6")
    assert frame.header.pair_id == compute_pair_id(original)
    assert frame.symbols.size == 512
