import sys

import pytest
import torch
from torch import nn

from edgejscc import models
from edgejscc.errors import InputError
from edgejscc.models.adapters import adapt, load_adapter

NETWORK = """
from torch import nn

def network():
    modules = {"tx": nn.Conv2d(3, 4, 2, 2), "rx": nn.ConvTranspose2d(4, 3, 2, 2)}
    return nn.ModuleDict(modules).cuda()
"""
ADAPTER = """
from edgejscc.models.adapters import Adapter
from external_network import network

def build():
    net = network()
    return Adapter(
        model=net, encoder=net.tx, decoder=net.rx, stride=2, snr_db=7, normalised_by="adapter"
    )

def build_network():
    return network()

def divide_by_zero():
    return 1 / 0
"""


@pytest.fixture
def adapter_path(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "external_network.py").write_text(NETWORK)
    (tmp_path / "my codec.py").write_text(ADAPTER, "utf-8-sig", newline="\r\n")
    yield tmp_path / "my codec.py"
    sys.modules.pop("external_network", None)


def test_adapter_imports_sibling_module_and_loads_checkpoint(adapter_path, tmp_path):
    saved = nn.ModuleDict({"tx": nn.Conv2d(3, 4, 2, 2), "rx": nn.ConvTranspose2d(4, 3, 2, 2)})
    torch.save(saved.state_dict(), tmp_path / "best.pth")
    codec = models.load(f"{adapter_path}:build", tmp_path / "best.pth")
    assert (codec.name, codec.provenance.source) == ("my-codec", "checkpoint")
    assert torch.equal(codec.encoder.foreign.module.weight, saved.tx.weight)
    assert torch.equal(codec.decoder.foreign.module.weight, saved.rx.weight)


def test_untrained_model_requires_random_weights_option(adapter_path, cli, tmp_path):
    code, _, err = cli("export", "--model", f"{adapter_path}:build", "-o", tmp_path / "out")
    assert code == 2 and "--random-weights" in err and not (tmp_path / "out").exists()
    first, second = (load_adapter(str(adapter_path), random_weights=True) for _ in range(2))
    assert first.provenance.source == "random"
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("absent", "has no function 'absent'"),
        ("build_network", "returned ModuleDict"),
        ("divide_by_zero", "failed at my codec.py:15: ZeroDivisionError"),
    ],
)
def test_invalid_function_error_names_cause(adapter_path, function, message):
    with pytest.raises(InputError, match=message):
        load_adapter(f"{adapter_path}:{function}", random_weights=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("def (", "SyntaxError"), ("import not_here", "No module"), ("exit(2)", "SystemExit")],
)
def test_import_failure_raises_input_error(adapter_path, text, message):
    adapter_path.write_text(text)
    with pytest.raises(InputError, match=f"Importing my codec.py failed.*{message}"):
        load_adapter(str(adapter_path))
    with pytest.raises(InputError, match="does not exist"):
        load_adapter(f"{adapter_path}.py:build")


def test_adapt_does_not_modify_input_modules(make_adapter):
    adapter = make_adapter(after_loading=lambda model: model.encoder.weight.mul_(2))
    adapter.encoder.double()
    before = adapter.encoder.weight.clone()
    codec = adapt(adapter)
    assert adapter.encoder.training and torch.equal(adapter.encoder.weight, before)
    assert torch.equal(codec.encoder.foreign.module.weight, 2 * before.float())


def test_component_outside_model_is_rejected(make_adapter, tmp_path):
    with pytest.raises(InputError, match="weights outside its model"):
        adapt(make_adapter(model=nn.Linear(1, 1)), tmp_path / "any.pt")


LEGACY_ADAPTER = """
import selective_scan_cuda
import torch
from edgejscc.models.adapters import Adapter

@torch.jit.script
def scale(x):
    return 2 * x

class Encoder(torch.jit.ScriptModule):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, channels, 2, 2)

    @torch.jit.script_method
    def forward(self, image):
        return scale(self.conv(image))

def build(channels=4, name="a"):
    decoder = torch.nn.ConvTranspose2d(channels, 3, 2, 2)
    return Adapter(
        encoder=Encoder(channels), decoder=decoder, stride=2, snr_db=7, normalised_by="adapter"
    )
"""


def test_torchscript_and_scan_extension_import_without_side_effects(adapter_path):
    adapter_path.write_text(LEGACY_ADAPTER)
    before = dict(vars(torch.jit))
    assert load_adapter(str(adapter_path), random_weights=True).config.cbr_range[0] == "1/6"
    assert vars(torch.jit) == before and "selective_scan_cuda" not in sys.modules


def test_adapter_function_takes_only_literal_keywords(adapter_path):
    adapter_path.write_text(LEGACY_ADAPTER)
    codec = load_adapter(f"{adapter_path}:build(channels=6, name='C:/x')", random_weights=True)
    assert codec.config.cbr_range[0] == "1/4"
    for arguments in "(6)", "(channels=len('ab'))", "(channels=6", "()(channels=6)":
        with pytest.raises(InputError, match="Invalid adapter arguments"):
            load_adapter(f"{adapter_path}:build{arguments}", random_weights=True)


def test_ignored_buffers_keep_model_values(make_adapter, tmp_path):
    adapter = make_adapter(ignored_buffers="attn_mask")
    adapter.encoder.register_buffer("attn_mask", torch.ones(2))
    adapter.decoder.register_buffer("total_ops", torch.ones(1))
    state = adapter.get_root_module().state_dict() | {"encoder.attn_mask": torch.zeros(5)}
    torch.save(state, tmp_path / "other_size.pt")
    codec = adapt(adapter, tmp_path / "other_size.pt")
    assert codec.encoder.foreign.module.attn_mask.tolist() == [1, 1]
