import json
from pathlib import Path

import pytest

from edgejscc.bundle import Bundle
from edgejscc.bundle.writer import InMemoryBundle, write_bundle
from edgejscc.errors import InputError


def make_manifest_editor(**fields):
    def edit_manifest(bundle):
        path = bundle / "manifest.json"
        path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))

    return edit_manifest


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda bundle: (bundle / "decoder.onnx").unlink(), "decoder.onnx cannot be read"),
        (lambda bundle: (bundle / "encoder.onnx").write_bytes(b"x"), "does not match its hash"),
        (lambda bundle: (bundle / "manifest.json").write_text("{"), "not valid"),
        (lambda bundle: (bundle / "manifest.json").unlink(), "not a bundle"),
        (make_manifest_editor(format_version=99), "newer edgejscc"),
        (make_manifest_editor(stride="8"), "stride"),
        (make_manifest_editor(files={"../x": {"sha256": "", "bytes": 1}}), "plain file name"),
        (make_manifest_editor(files={}), "no hash for encoder.onnx"),
        (make_manifest_editor(costs={}), "costs"),
        (make_manifest_editor(interface={}), "interface"),
        (make_manifest_editor(interface={"encoder": 1, "decoder": 1}), "interface"),
        (make_manifest_editor(output="depth"), "output"),
        (make_manifest_editor(details={"classes": "sea"}), "class_names"),
        (make_manifest_editor(details={"declared": []}), "details.declared"),
    ],
)
@pytest.mark.parametrize("verb", ["inspect", "transmit"])
def test_corrupt_bundle_gives_one_line_error(cli, edge_copy, photo_file, corrupt, cause, verb):
    corrupt(edge_copy)
    images = [photo_file] if verb == "transmit" else []
    outcome = cli(verb, edge_copy, *images)
    assert outcome.code == 2
    assert cause in outcome.err
    assert outcome.err.count("\n") == 1


def test_manifest_with_bom_and_crlf_opens(edge_copy):
    expected, path = Bundle(edge_copy).manifest, edge_copy / "manifest.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert Bundle(edge_copy).manifest == expected


def test_failed_write_is_rolled_back(edge_copy, monkeypatch):
    before = {path.name: path.read_bytes() for path in edge_copy.iterdir()}
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_copy))
    staged_bundle.contents["encoder.onnx"] = b"new"
    replace = Path.replace

    def replace_or_fail(source, target):
        if target.name == "manifest.json":
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    with pytest.raises(InputError, match="No space"):
        write_bundle(staged_bundle)
    assert {path.name: path.read_bytes() for path in edge_copy.iterdir()} == before


def test_inspect_reports_costs_for_size(cli, edge_bundle, tmp_path):
    assert (
        cli("inspect", edge_bundle, "--size", "1024x1536", "--json", tmp_path / "i.json").code == 0
    )
    encoder = json.loads((tmp_path / "i.json").read_text())["cost_table"]["rows"][0]
    # Per position: six blocks, the block transform and the code layer.
    macs = 6 * (3 * 128 * 256 + 9 * 128 + 9 * 256) + 192 * 128 + 128 * 96
    assert encoder["gmac"] == pytest.approx(macs * 128 * 192 / 1e9, rel=0.001)
    assert encoder["gflop"] == 2 * encoder["gmac"]
