"""Bundle updates under kills and concurrent writers."""

import dataclasses
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from edgejscc.bundle import Bundle, writer
from edgejscc.bundle.manifest import Variant
from edgejscc.bundle.writer import InMemoryBundle, lock_bundle, open_existing_bundle, write_bundle

RELEASED_BUNDLE = Path(__file__).parents[1] / "released/0.3.0/int8"


def read_contents(path):
    bundle = open_existing_bundle(path)
    return bundle and {name: bundle.read(name) for name in bundle.manifest.files}


def create_replacement(target):
    """Return a bundle with other graphs and no INT8 variant, as `export --force` writes."""
    staged_bundle = InMemoryBundle.from_bundle(Bundle(RELEASED_BUNDLE))
    staged_bundle.path, variants = target, (staged_bundle.manifest.get_variant("onnx-fp32"),)
    staged_bundle.manifest = dataclasses.replace(
        staged_bundle.manifest, variants=variants, pair_id="0" * 16
    )
    staged_bundle.contents |= {"encoder.onnx": b"new encoder", "decoder.onnx": b"new decoder"}
    return staged_bundle


@pytest.mark.parametrize("has_previous", [True, False])
def test_intermediate_states_are_complete_bundles(tmp_path, monkeypatch, has_previous):
    target, snapshots = tmp_path / "bundle", []
    if has_previous:
        shutil.copytree(RELEASED_BUNDLE, target)
        (target / "notes.txt").write_text("mine")
    old_contents = read_contents(target)

    # A copy taken before a system snapshot_and_call is the state that a kill at that point leaves.
    def add_snapshot(function):
        def snapshot_and_call(*args, **kwargs):
            snapshots.append(shutil.copytree(target, tmp_path / str(len(snapshots))))
            return function(*args, **kwargs)

        return snapshot_and_call

    with monkeypatch.context() as patch:
        for owner, name in (os, "fsync"), (Path, "replace"), (Path, "unlink"):
            patch.setattr(owner, name, add_snapshot(getattr(owner, name)))
        write_bundle(create_replacement(target))
    new_contents = read_contents(target)
    assert new_contents["encoder.onnx"] == b"new encoder"
    expected_names = {"manifest.json", *new_contents}
    if has_previous:
        expected_names.add("notes.txt")
    states = [read_contents(snapshot) for snapshot in snapshots]
    assert (states[0], states[-1]) == (old_contents, new_contents)
    assert all(state in (old_contents, new_contents) for state in states)
    for snapshot in (target, *snapshots):
        write_bundle(create_replacement(snapshot))
        assert {path.name for path in snapshot.iterdir()} == expected_names
        assert (snapshot / "decoder.onnx").read_bytes() == b"new decoder"


def test_second_writer_waits_and_keeps_the_first_variant(tmp_path, monkeypatch):
    target, is_waiting = tmp_path / "bundle", threading.Event()
    monkeypatch.setattr(writer.logger, "info", lambda *_: is_waiting.set())

    def add_variant(precision):
        with lock_bundle(target):
            existing = open_existing_bundle(target)
            staged_bundle = (
                InMemoryBundle.from_bundle(existing) if existing else create_replacement(target)
            )
            name = f"encoder.{precision}.onnx"
            staged_bundle.put_variant(
                Variant("onnx", precision, {"encoder": name}), {name: b"graph"}
            )
            write_bundle(staged_bundle)

    with ThreadPoolExecutor(1) as pool:
        with lock_bundle(target):
            second_writer = pool.submit(add_variant, "int8")
            assert is_waiting.wait(timeout=60)
            add_variant("fp16")
        second_writer.result()
    assert [v.precision for v in Bundle(target).manifest.variants] == ["fp32", "fp16", "int8"]


def test_failed_first_export_leaves_no_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt), lock_bundle(tmp_path / "bundle"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
