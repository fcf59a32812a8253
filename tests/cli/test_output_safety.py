"""Which files the commands replace, and which files of a directory they process."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgejscc.errors import InputError
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr
from edgejscc.tasks.detection.dataset import list_dataset_files

EXECUTION_OPTIONS = ("--backend", "onnxruntime", "--precision", "fp32", "--threads", "1")
PROFILE = ("--profile", "rec/a.sigmf-meta")
HEIC_HEADER = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"


def read_tree(directory="."):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.fixture
def run_command(cli, edge_bundle, photo, tmp_path, monkeypatch):
    """Return a function that runs a command in a directory with photos/ and their rec/."""

    def run_and_check(name, *arguments, code=0):
        model = () if name == "channel" else (edge_bundle, *EXECUTION_OPTIONS)
        outcome = cli(name, *model, *arguments)
        assert outcome.code == code, outcome.err
        return outcome.err

    monkeypatch.chdir(tmp_path)
    write_image("photos/a.png", photo[:32, :32])
    write_image("photos/b.png", photo[64:96, :32])
    run_and_check("encode", "photos", "-o", "rec")
    return run_and_check


@pytest.mark.parametrize(
    "arguments",
    [
        "decode rec -o photos",
        "decode rec/a.sigmf-meta -o photos/",
        "decode rec/a.sigmf-meta -o photos/a",
        "encode photos --snr 3 -o rec",
        "encode photos/a.png --snr 3 -o rec/",
        "channel noisy -o rec",
        "channel noisy/a.sigmf-meta -o rec/",
    ],
)
def test_derived_name_replaces_different_content_only_with_force(run_command, arguments):
    shutil.copytree("rec", "noisy")
    before = read_tree()
    assert "--force" in run_command(*arguments.split(), code=2)
    assert read_tree() == before
    run_command(*arguments.split(), "--force")
    assert read_tree() != before and read_tree().keys() == before.keys()


def test_identical_rerun_and_named_outputs_need_no_force(run_command):
    for _ in range(2):
        run_command("encode", "photos", "-o", "rec")
        run_command("channel", "rec", "--seed", 0, "-o", "noisy")
        run_command("decode", "noisy", "-o", "out")
    for name in "ab":
        run_command("encode", f"photos/{name}.png", "-o", "single")
        run_command("channel", "single", "--snr", 20, "-o", "received")
        run_command("decode", "received", "-o", "single.png", "--json", "report.json")
    assert compute_psnr(read_image("photos/b.png"), read_image("single.png")) > 25


def test_second_directory_adds_new_names_and_keeps_existing_recordings(run_command, photo):
    before = read_tree("rec")
    for name in "ac":
        write_image(f"second/{name}.png", photo[128:160, :32])
    assert "1 of 2" in run_command("encode", "second", "-o", "rec", code=2)
    assert before.items() < read_tree("rec").items()
    assert Path("rec/c.sigmf-meta").exists()


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize(
    "arguments",
    [
        "transmit photos/a.png -o links/a.png",
        "transmit links/a.png -o photos/a.png",
        "eval photos --plot links/a.png",
        "encode photos -o new --json links/a.png --force",
        "decode rec/a.sigmf-meta --source photos/a.png -o links/ --force",
        "decode rec/a.sigmf-meta --source links/a.png -o photos/a --force",
    ],
)
def test_input_is_never_replaced(run_command, create_link, arguments):
    Path("links").mkdir()
    create_link(Path("photos/a.png").absolute(), "links/a.png")
    before = read_tree()
    assert "is an input" in run_command(*arguments.split(), code=2)
    assert read_tree() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "encode photos/a.png -o sdr/a",
        "encode photos/a.png -o sdr/",
        "channel rec/a.sigmf-meta -o sdr/a",
        "encode photos --profile rec/a.sigmf-meta -o sdr/a.sigmf-data",
        "decode rec -o out --json sdr/a.sigmf-meta",
    ],
)
def test_external_recording_is_never_replaced(run_command, arguments):
    Path("sdr").mkdir()
    Path("sdr/a.sigmf-meta").write_text(json.dumps({"global": {"core:datatype": "cu8"}}))
    Path("sdr/a.sigmf-data").write_bytes(bytes(range(64)))
    before = read_tree()
    assert "another program's" in run_command(*arguments.split(), "--force", code=2)
    assert read_tree() == before


def test_report_cannot_take_a_derived_name(run_command):
    arguments = "decode", "rec", "-o", "out", "--json", "out/a.png"
    assert "another output" in run_command(*arguments, code=2)


def test_failed_stream_keeps_the_existing_file(run_command, photo):
    frame = Path("rec/a.sigmf-data").read_bytes()
    run_command("encode", "photos", *PROFILE, "-o", "stream.iq")
    write_image("mismatched/a.png", photo[:40, :40])
    Path("photos/b.png").write_text("corrupt")
    Path("empty.iq").touch()
    before = read_tree()
    for output in "stream.iq", "new.iq":
        run_command("encode", "mismatched", *PROFILE, "-o", output, "--force", code=2)
        run_command("channel", "empty.iq", *PROFILE, "-o", output, code=2)
    run_command("encode", "photos", *PROFILE, "-o", "stream.iq", code=2)
    assert read_tree() == before
    run_command("encode", "photos", *PROFILE, "-o", "stream.iq", "--force", code=2)
    run_command("encode", "photos", *PROFILE, "-o", "new.iq", code=2)
    assert Path("stream.iq").read_bytes() == Path("new.iq").read_bytes() == frame


def test_partly_written_frame_is_removed_from_a_stream(run_command, monkeypatch):
    from edgejscc.workflows import encode

    encode_to_stream = encode.encode_to_stream

    def fail_first_image(encoder, path, stream, *arguments):
        if path.stem == "a":
            stream.write(bytes(100_000))
            raise InputError("corrupt tile")
        return encode_to_stream(encoder, path, stream, *arguments)

    monkeypatch.setattr(encode, "encode_to_stream", fail_first_image)
    run_command("encode", "photos", *PROFILE, "-o", "stream.iq", code=2)
    assert Path("stream.iq").read_bytes() == Path("rec/b.sigmf-data").read_bytes()


def test_default_pack_name_keeps_another_variant(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = "pack", Path(__file__).parents[1] / "released/0.3.0/int8", "--side", "onboard"
    assert cli(*arguments).code == cli(*arguments).code == 0
    before = read_tree()
    assert cli(*arguments, "--precision", "int8").code == 2 and read_tree() == before
    assert cli(*arguments, "--precision", "int8", "--force").code == 0 and read_tree() != before


def test_directory_encodes_every_readable_image_and_reports_the_others(run_command, photo):
    formats = {"c.jfif": "JPEG", "d.pnm": "PPM", "e.avif": "AVIF", "f": "PNG", "g.dat": "BMP"}
    for name, image_format in formats.items():
        Image.fromarray(photo[:32, :32]).save(Path("photos", name), image_format)
    # A camera raw file is a TIFF whose first image is a thumbnail.
    Image.fromarray(photo[:32, :32]).save("photos/raw.NEF", "TIFF")
    for name in "phone.HEIC", "phone.bin":
        Path("photos", name).write_bytes(HEIC_HEADER)
    Path("photos/dangling.png").symlink_to("missing.png")
    for name in "upload.png.part", "a.png.ovr", ".hidden.png":
        shutil.copy("photos/a.png", Path("photos", name))
    Path("photos/notes.txt").write_text("BM is not a bitmap")
    Path("photos/log.bin").write_bytes(np.random.default_rng(0).bytes(4096))
    os.mkfifo("photos/pipe")
    error = run_command("encode", "photos", "-o", "all", code=2)
    assert sorted(path.stem for path in Path("all").glob("*.sigmf-meta")) == list("abcdefg")
    assert all(name in error for name in ("raw.NEF", "phone.HEIC", "phone.bin", "dangling.png"))
    assert "4 of 11" in error


@pytest.mark.parametrize(
    ("command_name", "source", "expected"),
    [
        ("encode", "photos", "b.sigmf-data"),
        ("channel", "rec", "b.sigmf-data"),
        ("decode", "rec", "b.png"),
        ("eval", "photos", None),
    ],
)
def test_unreadable_subdirectory_is_reported(
    run_command, monkeypatch, command_name, source, expected
):
    Path(source, "private").mkdir()
    scandir = os.scandir

    # File modes do not stop root, which CI may be.
    def scan_public_directory(path):
        if str(path).endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_public_directory)
    error = run_command(command_name, source, *(("-o", "out") if expected else ()), code=2)
    assert "private: Permission denied" in error
    assert expected is None or Path("out", expected).exists()


def test_samples_without_metadata_are_reported(run_command):
    Path("rec/a.sigmf-meta").unlink()
    assert "a.sigmf-meta does not exist" in run_command("decode", "rec", "-o", "out", code=2)
    assert list(read_tree("out")) == [Path("out/b.png")]


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_signal_leaves_no_temporary_file(run_command, command, signal_number):
    output = Path("streams/out.iq")
    output.parent.mkdir()
    output.write_bytes(b"previous")
    arguments = [*command, "channel", "-", *PROFILE, "-o", output]
    with subprocess.Popen(
        arguments,
        stdin=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        while len(read_tree("streams")) < 2:
            assert process.poll() is None
            time.sleep(0.02)
        # Another writer must leave the temporary file of a live process alone.
        run_command("encode", "photos/a.png", *PROFILE, "-o", "streams/other.iq")
        assert len(read_tree("streams")) == 3
        process.send_signal(signal_number)
        assert process.wait(timeout=60) == -signal_number
    assert output.read_bytes() == b"previous"
    if signal_number == signal.SIGKILL:
        subprocess.run(arguments, input=Path("rec/a.sigmf-data").read_bytes(), check=True)
    assert sorted(path.name for path in output.parent.iterdir()) == ["other.iq", "out.iq"]


@pytest.mark.parametrize("data", ["set", "set/ImageSets/val.txt", "set/images/val"])
def test_detection_data_set_lists_its_images_and_labels(tmp_path, data):
    expected = {tmp_path / "set/images/val/a.png", tmp_path / "set/labels/val/a.txt"}
    for path in (*expected, tmp_path / "set/ImageSets/val.txt"):
        path.parent.mkdir(parents=True)
        path.touch()
    assert expected <= set(list_dataset_files(tmp_path / data))
