import io
import json

import numpy as np
import pytest
import sigmf
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from edgejscc.errors import InputError
from edgejscc.link.channels import awgn
from edgejscc.link.iq import Quantizer, SampleFormat, SampleReader
from edgejscc.link.layer import Receiver, build_link_frame
from edgejscc.link.recording import StreamDescriptor, read_profile, write_recording
from edgejscc.link.stream import FrameStream

CF32 = SampleFormat.from_name("cf32")
GAUSSIAN = awgn(np.zeros(100_000, np.complex64), 0, np.random.default_rng(0))


@pytest.mark.parametrize(("name", "min_snr_db"), [("cf32", 200), ("ci16", 80), ("ci8", 39)])
def test_sample_format_round_trip_preserves_symbols(name, min_snr_db):
    samples = SampleFormat.from_name(name)
    restored = samples.read(io.BytesIO(Quantizer(samples)(GAUSSIAN).tobytes() + b"\1"), 10**6)
    assert np.mean(np.abs(restored - GAUSSIAN) ** 2) < 10 ** (-min_snr_db / 10)


def test_quantizer_saturates_and_reports_clipping_and_papr():
    quantizer = Quantizer(SampleFormat("ci8", 3))
    values = quantizer(GAUSSIAN)
    assert (values.min(), values.max()) == (-127, 127)
    assert (values * GAUSSIAN.view(np.float32) >= 0).all()
    component_probability = 2 * stats.norm.sf(127.5 / 127 * 2**0.5 * 10 ** (3 / 20))
    assert quantizer.make_report()["clipped_share"] == pytest.approx(
        1 - (1 - component_probability) ** 2, rel=0.04
    )
    power = np.abs(GAUSSIAN) ** 2
    assert quantizer.make_report()["papr_db"] == pytest.approx(
        10 * np.log10(power.max() / power.mean()), 1e-4
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["cf32", "ci16", "ci8"])
def test_sigmf_library_validates_and_reads_recording(tmp_path, make_frame, name):
    frame = make_frame(1000)
    profile = StreamDescriptor(frame.header, SampleFormat.from_name(name), symbol_rate=2e6)
    (stream_samples,) = build_link_frame([frame.symbols])
    write_recording(tmp_path / "pass.1", profile, [Quantizer(profile.samples)(stream_samples)])
    recording = sigmf.fromfile(str(tmp_path / "pass.1.sigmf-meta"))
    recording.validate()
    assert np.allclose(
        recording.read_samples() * 10 ** (profile.samples.back_off_db / 20),
        stream_samples,
        atol=0.04,
    )
    assert read_profile(tmp_path / "pass.1.sigmf-data") == profile


@pytest.fixture(scope="module")
def meta(tmp_path_factory, make_frame):
    path = tmp_path_factory.mktemp("meta") / "a.sigmf-meta"
    write_recording(path, StreamDescriptor(make_frame(64).header, CF32), [])
    return path


def test_read_profile_accepts_bom_and_crlf(meta):
    windows_meta = meta.with_name("B.SIGMF-META")
    windows_meta.write_bytes(meta.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_profile(windows_meta) == read_profile(meta)


@given(st.data())
def test_corrupt_field_gives_consistent_profile_or_input_error(meta, data):
    root = node = json.loads(meta.read_text())
    for key in ("global", "edgejscc:profile", "header", "tiling")[: data.draw(st.integers(0, 4))]:
        node = node[key]
    edge_values = st.sampled_from(
        [None, -1, 0, 10**400, 1e308, "1/0", "x", [], [10**9] * 3, {}, True]
    )
    key, value = data.draw(st.sampled_from(sorted(node))), data.draw(edge_values)
    node[key] = value
    meta.with_stem("bad").write_text(json.dumps(root))
    try:
        profile = read_profile(meta.with_stem("bad"))
    except InputError as error:
        assert "bad.sigmf-meta" in str(error)
        return
    # None of these values is a valid shape or rate, so an accepted profile has the original ones.
    assert profile.header.shape == (8, 8, 1) and profile.header.cbr == 1
    assert profile.transmitted_symbol_count == (128 if profile.link else 64)
    write_recording(meta.with_stem("copy"), profile, [])
    assert read_profile(meta.with_stem("copy")) == profile


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid SigMF"),
        (lambda text: text.replace('"link": 1', '"link": 3'), "newer"),
        (lambda text: text.replace("cf32_le", "ru8"), "expected I/Q samples, in one of cf32_le"),
        (lambda text: text.replace("edgejscc:profile", "other:field"), "`profile`"),
    ],
)
def test_invalid_metadata_error_names_cause(meta, change, message):
    meta.with_stem("bad").write_text(change(meta.read_text()))
    with pytest.raises(InputError, match=message):
        read_profile(meta.with_stem("bad"))


@pytest.mark.parametrize(
    ("count", "gaps"),
    [(40_000, (0, 0, 0)), (40_000, (123_457, 9, -50)), (8000, (16, 0, 700)), (90, (0, 0, 0))],
)
def test_frame_stream_synchronizes_across_gaps_and_dropped_samples(make_frame, count, gaps):
    frames, stream_samples = (
        [make_frame(count, tiles=2, seed=seed) for seed in range(3)],
        GAUSSIAN[:0],
    )
    for frame, gap in zip(frames, gaps, strict=True):
        before = np.pad(stream_samples, (0, gap)) if gap >= 0 else stream_samples[:gap]
        stream_samples = np.concatenate([before, *build_link_frame(frame.symbols.reshape(2, -1))])
    stream_samples *= np.exp(2j * np.pi * (count > 90) * 1e-3 * np.arange(stream_samples.size))
    noisy = awgn(np.pad(stream_samples, (0, 40)), 5, np.random.default_rng(0)) * np.complex64(30j)
    stream = FrameStream(
        SampleReader(io.BytesIO(noisy.tobytes()), CF32), StreamDescriptor(frames[0].header, CF32)
    )
    received_frames = [
        [tile.symbols for tile in Receiver(frames[0].header).receive_tiles(tiles)]
        for tiles in stream
    ]
    for frame, tiles in zip(frames, received_frames, strict=True):
        assert np.mean(np.abs(np.concatenate(tiles) - frame.symbols) ** 2) < 0.7
    assert stream.skipped_count == sum(max(0, gap) for gap in gaps)
