"""Loading checkpoints in the layouts that common training code writes."""

import argparse
import re
import zipfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from edgejscc.errors import InputError
from edgejscc.models.checkpoint import load_weights, read_checkpoint


class AttributeDict(dict):
    """The type of Lightning's hyperparameters."""


class ConfigNode(dict):
    """The type of the yacs configuration that InternImage's trainer saves."""

    def __init__(self, **entries):
        super().__init__(entries)
        self.is_frozen = True


class FileCreatingPayload:
    """Creates a file if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def build_network():
    encoder = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    return nn.ModuleDict({"encoder": encoder, "decoder": nn.Conv2d(4, 3, 1)})


def add_prefix(prefix, state):
    return {prefix + key: value for key, value in state.items()}


def make_optimizer_state(model):
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() * 0 for parameter in model.parameters()).backward()
    optimizer.step()
    return optimizer.state_dict()


CONTENTS = {
    "plain": lambda model: model.state_dict(),
    "parallel and compiled": lambda model: add_prefix("_orig_mod.module.", model.state_dict()),
    "encoder compiled": lambda model: {
        key.replace("encoder.", "encoder._orig_mod."): v for key, v in model.state_dict().items()
    },
    "nested": lambda model: {"model": {"state_dict": model.state_dict()}, "epoch": 3},
    "pickled module": lambda model: model,
    "nested pickled module": lambda model: {"model": nn.DataParallel(model), "epoch": 3},
    "FLOP counter": lambda model: (
        model.state_dict() | {"total_ops": torch.ones(1), "encoder.0.total_params": torch.ones(1)}
    ),
    "configuration node": lambda model: {
        "model": model.state_dict(),
        "config": ConfigNode(MODEL=ConfigNode(DEPTHS=[4, 4], TAGS={"a"}, RAW=b"\xff")),
        "lr_scheduler": defaultdict(list, milestones=Counter([3])),
        "avg_loss": {"last": torch.ones(())},
    },
    "under any name": lambda model: {
        "jscc": model.state_dict(),
        "opt": make_optimizer_state(model),
        "loss": torch.ones(()),
        "best": np.float64(31.2),
        "curve": np.arange(3.0),
        "args": argparse.Namespace(data=Path("data")),
    },
    "per component": lambda model: {
        "encoder_state_dict": model.encoder.state_dict(),
        "decoder": model.decoder.state_dict(),
        "optimizer": make_optimizer_state(model),
    },
    "lightning": lambda model: {
        "pytorch-lightning_version": "2.5.0",
        "state_dict": add_prefix("net.", model.state_dict()) | {"lpips.scale": torch.ones(3)},
        "optimizer_states": [make_optimizer_state(model)],
        "hyper_parameters": AttributeDict(lr=0.1),
    },
}


def assert_loads(path, saved, model=None):
    model = model or build_network()
    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("layout", CONTENTS)
def test_checkpoint_layout_loads(tmp_path, layout, protocol):
    saved = build_network()
    torch.save(CONTENTS[layout](saved), tmp_path / "last.ckpt", pickle_protocol=protocol)
    assert_loads(tmp_path / "last.ckpt", saved)


def test_views_and_dtypes_are_rebuilt(tmp_path):
    base = torch.arange(24.0).reshape(2, 3, 4)
    state = {"view": base[1].T[::2], "base": nn.Parameter(base), "empty": torch.zeros(0, 3)}
    dtypes = torch.bfloat16, torch.float16, torch.bool, torch.uint16, torch.complex64
    state |= {str(dtype): base.to(dtype) for dtype in dtypes}
    state["view"].note = "an attribute"
    torch.save(state, tmp_path / "views.pt")
    torch.testing.assert_close(read_checkpoint(tmp_path / "views.pt").state, state, rtol=0, atol=0)


AMBIGUOUS_CONTENTS = {
    "siblings": lambda raw, ema: {"model": raw.state_dict(), "model_ema": ema.state_dict()},
    "unconventional name": lambda raw, ema: {"net": raw.state_dict(), "best": ema.state_dict()},
    "no conventional key": lambda raw, ema: {"g": raw.state_dict(), "g_ema": ema.state_dict()},
    "callback": lambda raw, ema: {
        "state_dict": raw.state_dict(),
        "callbacks": {"EMACallback": {"state_dict": ema.state_dict()}},
    },
    "averaging wrapper": lambda raw, ema: {
        "model": raw.state_dict(),
        "swa": torch.optim.swa_utils.AveragedModel(ema).state_dict(),
    },
    "prefixes": lambda raw, ema: {
        "state_dict": add_prefix("net.", raw.state_dict()) | add_prefix("ema.", ema.state_dict())
    },
    "per component": lambda raw, ema: {
        **{name: module.state_dict() for name, module in raw.items()},
        **{f"{name}_ema": module.state_dict() for name, module in ema.items()},
    },
}


@pytest.mark.parametrize("layout", AMBIGUOUS_CONTENTS)
def test_averaged_weights_require_key_from_error(tmp_path, layout):
    networks = build_network(), build_network()
    torch.save(AMBIGUOUS_CONTENTS[layout](*networks), tmp_path / "run.pt")
    with pytest.raises(InputError, match="more than one set of weights") as error_info:
        load_weights(build_network(), tmp_path / "run.pt")
    keys = re.findall(r"run\.pt:(\S+)", str(error_info.value))
    for key, saved in zip(keys, networks, strict=True):
        assert_loads(tmp_path / f"run.pt:{key}", saved)
    with pytest.raises(InputError, match="no weights under 'absent'"):
        load_weights(build_network(), tmp_path / "run.pt:absent")


def test_layer_named_ema_is_not_ambiguous(tmp_path):
    saved, model = (nn.ModuleDict({"net": build_network(), "ema": nn.Linear(2, 2)}) for _ in "ab")
    torch.save(saved.state_dict(), tmp_path / "attention.pt")
    assert_loads(tmp_path / "attention.pt", saved, model)


def test_cuda_tensors_load_on_cpu(tmp_path, monkeypatch):
    saved = build_network()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
        torch.save(saved.state_dict(), tmp_path / "gpu.pt")
    assert b"cuda:3" in zipfile.ZipFile(tmp_path / "gpu.pt").read("gpu/data.pkl")
    assert_loads(tmp_path / "gpu.pt", saved)


def test_legacy_format_error_gives_working_conversion(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = build_network()
    torch.save(saved.state_dict(), "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"before 1\.6") as error_info:
        load_weights(build_network(), "old.pt")
    exec(str(error_info.value).split("convert it: ")[1], {"torch": torch, "FILE": "old.pt"})
    assert_loads("weights.pt", saved)


@pytest.mark.parametrize("name", ["weights.SAFETENSORS", "weights.bin"])
def test_safetensors_loads_with_any_suffix(tmp_path, name):
    saved = build_network()
    save_file(add_prefix("module.", saved.state_dict()), tmp_path / name)
    assert_loads(tmp_path / name, saved)


def test_tied_weights_load(tmp_path):
    saved, model = (nn.Sequential(*[nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, tmp_path / "shared.safetensors")
    assert_loads(tmp_path / "shared.safetensors", saved, model)


def test_pickled_objects_are_not_instantiated(tmp_path):
    saved = build_network()
    content = {"model": saved.state_dict(), "logger": FileCreatingPayload(tmp_path / "ran")}
    torch.save(content, tmp_path / "run.pt")
    assert_loads(tmp_path / "run.pt", saved)
    assert not (tmp_path / "ran").exists()


INVALID_CONTENTS = {
    "more than one set of weights": lambda model: {
        "model": model.state_dict(),
        "ema": {"shadow_params": list(model.parameters())},
    },
    "no state dict": lambda model: [1, 2],
    r"2 missing \(decoder.weight": lambda model: add_prefix("encoder.", model.encoder.state_dict()),
    r"1 unexpected \(gain": lambda model: model.state_dict() | {"gain": torch.ones(1)},
    r"1 unexpected \(decoder.gain": lambda model: add_prefix(
        "net.", model.state_dict() | {"decoder.gain": torch.ones(1)}
    ),
    r"decoder.bias is \[2\], not \[3\]": lambda model: (
        model.state_dict() | {"decoder.bias": torch.ones(2)}
    ),
    "1 not finite": lambda model: model.state_dict() | {"decoder.bias": torch.ones(3) / 0},
    "several models.*'student.' and 'teacher.'": lambda model: {
        "teacher": model.state_dict(),
        "student": model.state_dict(),
    },
}


@pytest.mark.parametrize("message", INVALID_CONTENTS)
def test_mismatched_checkpoint_is_rejected(tmp_path, message):
    torch.save(INVALID_CONTENTS[message](build_network()), tmp_path / "bad.pt")
    with pytest.raises(InputError, match=message):
        load_weights(build_network(), tmp_path / "bad.pt")


def test_non_checkpoint_files_are_rejected(tmp_path):
    path = tmp_path / "weights.pt"
    torch.save({}, path)
    with zipfile.ZipFile(path, "a") as archive:  # PyTorch identifies TorchScript by this entry
        archive.writestr("weights/constants.pkl", b"")
    cases = {
        "TorchScript": path.read_bytes(),
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "corrupt": path.read_bytes()[:200],
        "checkpoint": b"",
    }
    for message, content in cases.items():
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            load_weights(build_network(), path)
