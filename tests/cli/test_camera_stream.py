"""Raw video frames on standard input."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.raw_video import ColorSpace, PixelFormat, RawVideoFormat

BUNDLE = "starjscc-edge"
ENGINE = ("--backend=onnxruntime", "--precision=fp32", "--threads=1")
RGB_OPTIONS = ("--width=96", "--height=64", "--pixel-format=rgb24")


@pytest.fixture(scope="module")
def convert_with_ffmpeg():
    unpacked = Path(__file__).parents[2] / "build/ffmpeg/ffmpeg"
    if not (program := shutil.which(unpacked) or shutil.which("ffmpeg")):
        pytest.skip("needs ffmpeg: run .ci/setup/ffmpeg.sh")

    def convert_frames(frames, pixel_format, *options):
        size = f"{frames[0].shape[1]}x{frames[0].shape[0]}"
        arguments = f"-v error -f rawvideo -pix_fmt rgb24 -s {size} -i - -f rawvideo -pix_fmt"
        command = [program, *arguments.split(), pixel_format, *options, "-"]
        content = np.stack(frames).tobytes()
        return subprocess.run(command, input=content, capture_output=True, check=True).stdout

    return convert_frames


@pytest.fixture
def frames(photo):
    return [photo[offset : offset + 64, 80:176].copy() for offset in (0, 60, 120)]


@pytest.fixture
def set_stdin(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (tmp_path / "stdin.raw").open("w+b", buffering=0) as file:
        monkeypatch.setattr(sys, "stdin", file)

        def write_content(content):
            file.write(content)
            file.seek(0)

        yield write_content


@pytest.mark.parametrize(
    ("pixel_format", "color_space"),
    [*((name, "bt601") for name in PixelFormat), ("yuv420p", "bt709"), ("yuv420p", "jpeg")],
)
def test_odd_sized_frame_matches_ffmpeg(convert_with_ffmpeg, pixel_format, color_space):
    rows, columns = np.mgrid[:61, :95]
    image = np.dstack([30 + 3 * rows, 30 + 2 * columns, 220 - 3 * rows]).astype(np.uint8)
    filters = {"bt709": "scale=out_color_matrix=bt709", "jpeg": "scale=out_range=full"}
    # With an odd width, the default RGB reader takes chroma from beyond the end of each row.
    scale = filters.get(color_space, "scale=out_range=auto") + ":flags=bilinear+full_chroma_inp"
    content = convert_with_ffmpeg([image], pixel_format, "-vf", scale)
    video_format = RawVideoFormat(95, 61, PixelFormat(pixel_format), None, ColorSpace(color_space))
    assert video_format.frame_bytes == len(content)
    pixels = video_format.convert_frame(np.frombuffer(content, np.uint8))
    expected = image @ [[0.299], [0.587], [0.114]] if "gray" in pixel_format else image
    assert pixels.shape == expected.shape
    assert np.abs(pixels / np.iinfo(pixels.dtype).max * 255 - expected).mean() < 1.5


@pytest.mark.parametrize(
    ("pixel_format", "plane_shapes"),
    [("rgb24", [(4, 18)]), ("nv12", [(4, 6), (2, 6)]), ("yuv420p", [(4, 6), (2, 3), (2, 3)])],
)
def test_stride_removes_row_padding(pixel_format, plane_shapes):
    generator = np.random.default_rng(0)
    planes = [generator.integers(0, 256, shape, np.uint8) for shape in plane_shapes]
    padded = [np.pad(plane, ((0, 0), (0, plane.shape[1]))) for plane in planes]
    images = []
    for stride, arrays in (None, planes), (padded[0].shape[1], padded):
        video_format = RawVideoFormat(6, 4, PixelFormat(pixel_format), stride)
        content = np.concatenate([array.ravel() for array in arrays])
        assert content.size == video_format.frame_bytes
        images.append(video_format.convert_frame(content))
    np.testing.assert_array_equal(*images)


def test_frames_from_ffmpeg_decode_in_order(cli, set_stdin, convert_with_ffmpeg, frames):
    set_stdin(convert_with_ffmpeg(frames, "yuv420p"))
    options = (*RGB_OPTIONS[:2], "--pixel-format=yuv420p", *ENGINE)
    assert cli("encode", BUNDLE, "-", *options, "-o", "clip.cf32").code == 0
    assert cli("decode", BUNDLE, "clip.cf32", *ENGINE, "-o", "received/").code == 0
    for path, frame in zip(sorted(Path("received").glob("*.png")), frames, strict=True):
        assert np.abs(read_image(path).astype(int) - frame).mean() < 8


def test_truncated_stream_keeps_complete_frames_equal_to_files(cli, set_stdin, frames):
    set_stdin(np.stack(frames).tobytes()[:-1])
    code, _, error = cli("encode", BUNDLE, "-", *RGB_OPTIONS, *ENGINE, "-o", "sent")
    assert code and "18431 of the 18432 bytes" in " ".join(error.split())
    assert len(list(Path("sent").glob("*.sigmf-meta"))) == 2
    write_image(Path("second.png"), frames[1])
    assert cli("encode", BUNDLE, "second.png", *ENGINE, "-o", "second").code == 0
    expected = Path("second.sigmf-data").read_bytes()
    assert Path("sent/frame-000002.sigmf-data").read_bytes() == expected


@pytest.mark.parametrize(("pixel_format", "dtype"), [("gray", "u1"), ("gray16le", "<u2")])
def test_send_transmits_each_gray_frame(cli, set_stdin, frames, pixel_format, dtype):
    set_stdin(np.stack(frames)[..., 0].astype(dtype).tobytes())
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(5)
        options = (*RGB_OPTIONS[:2], f"--pixel-format={pixel_format}", *ENGINE)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        code, output, _ = cli("send", BUNDLE, "-", *options, "--to", address)
        assert code == 0 and listener.recv(2**16)
    events = [event for event in map(json.loads, output.splitlines()) if event["event"] == "sent"]
    assert [event["input"] for event in events] == [f"frame-00000{n}" for n in (1, 2, 3)]
    assert events[0]["shape"] == [64, 96, 1]


def test_frame_is_encoded_on_arrival_and_kept_after_sigterm(command, frames, tmp_path):
    output = tmp_path / "clip.cf32"
    arguments = [*command, "encode", BUNDLE, "-", *RGB_OPTIONS, *ENGINE, "-o", output]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(frames[0].tobytes())
        process.stdin.flush()
        assert process.stdout.readline().startswith(b"frame-000001")
        process.terminate()
        assert process.wait(60) == -signal.SIGTERM
    assert output.stat().st_size > 8 * 96 * 64 * 3 // 6


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"", RGB_OPTIONS, "is empty"),
        (b"YUV4MPEG2 W96 H64", RGB_OPTIONS, "not raw frames"),
        (b"\0", RGB_OPTIONS, "1 of the 18432 bytes"),
        (b"", RGB_OPTIONS[:2], "need --width, --height and --pixel-format"),
        (b"", (*RGB_OPTIONS, "--stride=96"), "at least the 288 bytes"),
        (b"", (*RGB_OPTIONS, "--width=0"), "must be positive"),
        (b"", (*RGB_OPTIONS, "--width=9999999"), "the limit is"),
    ],
)
def test_invalid_stream_writes_nothing(cli, set_stdin, content, options, message):
    set_stdin(content)
    code, _, error = cli("encode", BUNDLE, "-", *options, *ENGINE, "-o", "clip.cf32")
    assert code and message in error and not Path("clip.cf32").exists()
