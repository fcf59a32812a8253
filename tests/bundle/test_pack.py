import dataclasses
import json
import os
import tracemalloc
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgejscc import Decoder, Encoder, InputError
from edgejscc.bundle import Bundle, Variant
from edgejscc.bundle.archive import write_archive
from edgejscc.bundle.pack import pack_component
from edgejscc.bundle.writer import InMemoryBundle, write_bundle
from edgejscc.runtime.selftest import run_self_test


@pytest.fixture(scope="module")
def onboard(edge_bundle, tmp_path_factory):
    return pack_component(
        edge_bundle, "onboard", tmp_path_factory.mktemp("packs") / "onboard.pack"
    ).path


def read_entries(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def edit_manifest(contents, change):
    manifest = json.loads(contents["manifest.json"])
    change(manifest)
    return {**contents, "manifest.json": json.dumps(manifest).encode()}


def test_pack_pair_matches_bundle_output(edge_bundle, onboard, photo, tmp_path):
    ground = pack_component(edge_bundle, "ground", tmp_path / "GROUND.PACK").path
    assert set(read_entries(onboard)) == {"manifest.json", "encoder.onnx", "known-answer.npz"}
    assert set(read_entries(ground)) == {"manifest.json", "decoder.onnx", "known-answer.npz"}
    assert onboard.stat().st_size < (edge_bundle / "encoder.onnx").stat().st_size

    def run_round_trip(encoder_path, decoder_path):
        components = Encoder(encoder_path, "onnxruntime"), Decoder(decoder_path, "onnxruntime")
        assert max(map(run_self_test, components)) < 0.005
        return components[1].decode(components[0].encode(photo[:48, :64]))

    assert np.array_equal(run_round_trip(onboard, ground), run_round_trip(edge_bundle, edge_bundle))
    with pytest.raises(InputError, match="holds no decoder"):
        Decoder(onboard)


def test_pack_contains_only_selected_variant(edge_copy, cli, tmp_path, monkeypatch):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_copy))
    graphs = {"encoder": "e.tflite", "decoder": "d.tflite"}
    staged_bundle.put_variant(
        Variant("tflite", "int8", graphs), {"e.tflite": b"e", "d.tflite": b"d"}
    )
    staged_bundle.manifest = dataclasses.replace(staged_bundle.manifest, model="../up")
    write_bundle(staged_bundle)
    monkeypatch.chdir(tmp_path)
    choice = ("--side", "ground", "--format", "tflite", "--precision", "int8")
    assert cli("pack", edge_copy, *choice).code == 0
    packed = tmp_path / f"___up-{staged_bundle.manifest.pair_id[:8]}.ground.pack"
    assert set(read_entries(packed)) == {"manifest.json", "d.tflite", "known-answer.npz"}
    assert "tflite-int8" in cli("inspect", packed).out


def test_pack_is_reproducible(edge_bundle, onboard, tmp_path):
    for source in (edge_bundle, onboard):
        assert (
            pack_component(source, "onboard", tmp_path / "a").path.read_bytes()
            == onboard.read_bytes()
        )


def test_rejected_arguments_modify_no_file(edge_copy, onboard, cli, tmp_path):
    notes, manifest = tmp_path / "notes.txt", edge_copy / "manifest.json"
    notes.write_text("mine")
    before = {path: path.read_bytes() for path in (notes, manifest, onboard)}
    for arguments, message in [
        ([edge_copy, "--side", "moon"], "onboard or ground"),
        ([edge_copy, "--side", "ground", "--precision", "int8"], "only onnx-fp32"),
        ([onboard, "--side", "ground"], "holds no decoder"),
        ([notes, "--side", "ground"], "a file, but not a pack"),
        ([edge_copy, "--side", "ground", "-o", notes], "--force"),
        ([edge_copy, "--side", "ground", "-o", onboard], "--force"),
        ([edge_copy, "--side", "ground", "-o", manifest, "--force"], "a bundle's file"),
        ([onboard, "--side", "onboard", "-o", onboard, "--force"], "is an input"),
    ]:
        code, _, err = cli("pack", *arguments)
        assert code == 2 and message in err
    assert before == {path: path.read_bytes() for path in before}
    assert cli("pack", edge_copy, "--side", "ground", "-o", notes, "--force").code == 0


def test_full_disk_leaves_no_file(edge_bundle, cli, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    code, _, err = cli("pack", edge_bundle, "--side", "onboard", "-o", tmp_path / "a.pack")
    assert code == 2 and "No space left" in err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["../evil", "/tmp/evil", "a/b", "..\\evil", "C:evil", ".."])
def test_path_traversal_is_rejected(name, onboard, tmp_path, cli):
    def add_file_record(manifest):
        manifest["files"][name] = manifest["files"]["encoder.onnx"]

    manifest_only = {"manifest.json": read_entries(onboard)["manifest.json"]}
    for contents in ({**manifest_only, name: b"x"}, edit_manifest(manifest_only, add_file_record)):
        write_archive(tmp_path / "bad.pack", contents)
        code, _, err = cli("inspect", tmp_path / "bad.pack")
        assert code == 2 and "not a plain file name" in err


def test_decompression_bomb_is_rejected(onboard, tmp_path):
    def overstate_size(manifest):
        manifest["files"]["encoder.onnx"]["bytes"] = 10**12

    manifest_only = edit_manifest(
        {"manifest.json": read_entries(onboard)["manifest.json"]}, overstate_size
    )
    write_archive(tmp_path / "bomb", {**manifest_only, "encoder.onnx": bytes(50_000_000)})
    write_archive(tmp_path / "wrong-size", {**manifest_only, "encoder.onnx": b"x"})
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="uncompressed size is 50 MB"):
            Bundle(tmp_path / "bomb")
        with pytest.raises(InputError, match="does not match its hash"):
            Bundle(tmp_path / "wrong-size").read("encoder.onnx")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def tiny_pack(edge_bundle, tmp_path_factory):
    """A pack that consists mostly of ZIP headers, where corruption is hardest to detect."""
    manifest = dataclasses.replace(Bundle(edge_bundle).manifest, layers={}, known_answers={})
    staged_bundle = InMemoryBundle(
        edge_bundle, manifest, {"encoder.onnx": b"e" * 99, "decoder.onnx": b"d"}
    )
    path = tmp_path_factory.mktemp("packs") / "tiny_pack.pack"
    write_archive(path, staged_bundle.build_files())
    return path


@given(st.integers(-300, 150), st.integers(1, 255), st.booleans())
def test_corruption_is_rejected_or_has_no_effect(tiny_pack, position, flip, is_truncated):
    content = bytearray(tiny_pack.read_bytes())
    content[position] ^= flip
    corrupt_path = tiny_pack.with_name("corrupt_path.pack")
    corrupt_path.write_bytes(content[:position] if is_truncated else content)
    try:
        bundle = Bundle(corrupt_path)
        bundle.verify()
    except InputError:
        return
    assert not is_truncated and bundle.manifest == Bundle(tiny_pack).manifest
