"""Replacement operators against direct implementations, and errors for unsupported ones."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from edgejscc.errors import EdgeJsccError
from edgejscc.export.exporter import Exporter
from edgejscc.models.adapters import adapt, compute_linear_scan
from edgejscc.models.adapters.external import ForceCpuMode
from edgejscc.models.adapters.scan import make_scan_extensions
from edgejscc.workflows.export import ExportOptions, export


def run_sequential_scan(u, delta, A, B, C, D, delta_bias, snr_db):
    delta = F.softplus(delta + delta_bias[:, None])
    B, C = (x.repeat_interleave(u.shape[1] // x.shape[1], dim=1) for x in (B, C))
    state, outputs = torch.zeros(*u.shape[:2], A.shape[1], dtype=u.dtype), []
    for t in range(u.shape[2]):
        if snr_db is not None and t and t % 2048 == 0:
            state[:, :, 0] = snr_db
        step = delta[:, :, t, None]
        state = (step * A).exp() * state + step * B[..., t] * u[:, :, t, None]
        outputs.append((state * C[..., t]).sum(dim=2) + D * u[:, :, t])
    return torch.stack(outputs, dim=2)


@pytest.mark.parametrize(
    ("name", "length", "snr_db"),
    [
        *(("selective_scan_cuda_core", length, None) for length in (1, 2, 7, 100)),
        ("selective_scan_cuda", 33, None),
        ("adaptive_selective_scan_cuda_core", 4100, torch.tensor(13.0)),
    ],
)
def test_selective_scan_matches_sequential_scan(name, length, snr_db):
    torch.manual_seed(0)
    (u, delta), (B, C) = torch.randn(2, 2, 6, length), torch.randn(2, 2, 2, 3, length)
    operands = u, delta, -torch.rand(6, 3) * torch.tensor([0.01, 1, 50]), B, C, torch.randn(6)
    bias = torch.randn(6)
    settings = (None, bias, True) if name == "selective_scan_cuda" else (bias, True, 1, snr_db)
    actual = make_scan_extensions()[name].fwd(*operands, *settings)[0]
    expected = run_sequential_scan(*(x.double() for x in (*operands, bias)), snr_db)
    torch.testing.assert_close(actual, expected.float(), rtol=1e-4, atol=1e-3)


def test_linear_scan_graph_is_not_unrolled():
    inputs = torch.ones(1, 16384)
    graph = make_fx(lambda decay, x: compute_linear_scan(decay, x))(inputs.clone(), inputs)
    assert len(graph.graph.nodes) < 400
    assert torch.equal(graph(inputs, inputs), inputs.cumsum(dim=1))


@pytest.mark.parametrize("right", [False, True])
def test_searchsorted_replacement_matches_pytorch(right):
    boundaries, values = torch.tensor([1, 3, 3, 8]), torch.arange(20.0).reshape(2, 10) / 2
    expected = torch.searchsorted(boundaries, values, right=right)
    with ForceCpuMode():
        assert torch.equal(torch.searchsorted(boundaries, values, right=right), expected)
        assert torch.equal(torch.bucketize(values, boundaries, right=right), expected)


@pytest.mark.parametrize(
    ("graph_format", "encode", "message"),
    [
        ("tflite", lambda e, x: e(x).atan(), r"Atan is used at test_operators.py:\d+"),
        ("onnx", lambda e, x: e(x).i0(), r"bessel_i0 at test_operators.py:\d+"),
    ],
)
def test_operator_error_names_source_line_before_conversion(
    make_adapter, monkeypatch, tmp_path, graph_format, encode, message
):
    monkeypatch.delattr(Exporter, "run")
    codec = adapt(make_adapter(encode=encode, tile=(8, 8), trained=False), random_weights=True)
    with pytest.raises(EdgeJsccError, match=message):
        export(codec, tmp_path / "bundle", ExportOptions(graph_format))
    assert not (tmp_path / "bundle").exists()
