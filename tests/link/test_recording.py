"""Reading the SigMF recordings of other programs."""

import hashlib
import io
import json
import os
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import sigmf
from hypothesis import given
from hypothesis import strategies as st

from edgejscc.errors import InputError
from edgejscc.link.dataset import MIN_GAP_BUDGET
from edgejscc.link.iq import Quantizer, SampleFormat, get_suffix_format
from edgejscc.link.recording import (
    StreamDescriptor,
    find_recordings,
    is_recording,
    list_input_files,
    read_profile,
    read_recording,
    write_recording,
)
from edgejscc.output_guard import OutputGuard

DATATYPES = ["ci8", "cu8"] + [
    f"c{name}_{byte_order}"
    for name in ("f32", "f64", "i16", "i32", "u16", "u32")
    for byte_order in ("le", "be")
]
SAMPLES = (np.arange(1, 101) * (1 - 2j)).astype(np.complex64)


def write_external(path, data=None, captures=({"sample_start": 0},), **fields):
    """Write a recording without the edgejscc extension. Keys are given without `core:`."""

    def add_namespace(mapping):
        return {f"core:{key}": value for key, value in mapping.items()}

    document = {
        "global": add_namespace({"datatype": "cf32_le", "version": "1.2.0"} | fields),
        "captures": [add_namespace(capture) for capture in captures],
        "annotations": [],
    }
    meta_path = path.with_name(path.name + ".sigmf-meta")
    meta_path.write_text(json.dumps(document))
    meta_path.with_suffix(".sigmf-data").write_bytes(SAMPLES.tobytes() if data is None else data)
    return meta_path


def read_samples(path, chunk_length=17):
    recording = read_recording(path)
    with recording.open() as reader:
        chunks = list(reader.read_chunks(chunk_length))
    assert all(chunk.size == chunk_length for chunk in chunks[:-1])
    samples = np.concatenate([SAMPLES[:0], *chunks])
    assert samples.dtype == np.complex64 and samples.size == recording.sample_count
    return samples


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, source in members.items():
            archive.add(source, name)
    return path


@pytest.mark.parametrize("datatype", DATATYPES)
def test_datatype_matches_sigmf_library_in_both_directions(tmp_path, make_frame, datatype):
    sample_format = SampleFormat.from_name(datatype, 12)
    symbols = np.random.default_rng(0).uniform(-3, 3, 200).astype(np.float32).view(np.complex64)
    profile = StreamDescriptor(make_frame(64).header, sample_format)
    write_recording(tmp_path / "a", profile, [Quantizer(sample_format)(symbols)])
    reference = sigmf.fromfile(str(tmp_path / "a.sigmf-meta"))
    reference.validate()
    assert reference.get_global_field("core:datatype") == datatype
    expected = reference.read_samples() * 10 ** (12 / 20)
    is_8_bit = datatype.endswith("8")
    np.testing.assert_allclose(symbols, expected, atol=0.06 if is_8_bit else 3e-4)
    # The library's full scale is 2^(bits - 1), and ours is 1 less.
    np.testing.assert_allclose(
        read_samples(tmp_path / "a"), expected, rtol=0.01 if is_8_bit else 1e-4, atol=1e-6
    )


@pytest.mark.parametrize("datatype", [name for name in DATATYPES if "f" not in name])
def test_integer_format_saturates_and_preserves_erasures(datatype):
    sample_format = SampleFormat.from_name(datatype, 0)
    values = Quantizer(sample_format)(np.array([5 - 5j, 0], np.complex64))
    restored = sample_format.read(io.BytesIO(values.tobytes()), 2)
    assert restored[0] == pytest.approx(1 - 1j) and restored[1] == 0


@pytest.mark.parametrize(
    ("file_name", "expected"),
    [
        *[("a.cu8", "cu8"), ("a.cs8", "ci8"), ("A.CS16", "ci16"), ("a.sc16", "ci16")],
        *[("a.cf32", "cf32"), ("a.cfile", "cf32"), ("a.iq", None), ("cu8", None), ("-", None)],
    ],
)
def test_suffix_selects_sample_format(file_name, expected):
    assert get_suffix_format(Path(file_name)) == expected


@given(
    captures=st.lists(
        st.tuples(st.integers(1, 20), st.integers(0, 11), st.integers(0, 40)),
        min_size=1,
        max_size=4,
    ),
    skipped_length=st.integers(0, 5),
    trailing_bytes=st.integers(0, 20),
    offset=st.sampled_from([0, 10**12]),
    first_global_index=st.sampled_from([0, 2**60]),
    channel_count=st.integers(1, 3),
    chunk_length=st.integers(1, 50),
)
def test_captures_are_joined_with_zeros_in_gaps(
    tmp_path_factory,
    captures,
    skipped_length,
    trailing_bytes,
    offset,
    first_global_index,
    channel_count,
    chunk_length,
):
    data, expected, records = b"\x55" * 8 * skipped_length * channel_count, [], []
    stored_count = 0
    for length, header_bytes, gap_length in captures:
        expected += [0] * (gap_length if records else 0)
        records.append(
            {
                "sample_start": offset + skipped_length + stored_count,
                "header_bytes": header_bytes,
                "global_index": first_global_index + len(expected),
            }
        )
        samples = SAMPLES[stored_count : stored_count + length]
        channels = np.stack([samples] + [-samples] * (channel_count - 1), axis=1)
        data += b"\x55" * header_bytes + channels.tobytes()
        expected += list(samples)
        stored_count += length
    path = write_external(
        tmp_path_factory.getbasetemp() / "captures",
        data + b"\x55" * trailing_bytes,
        records,
        trailing_bytes=trailing_bytes,
        offset=offset,
        num_channels=channel_count,
    )
    assert list(read_samples(path, chunk_length)) == expected


def test_segment_offsets_match_sigmf_library(tmp_path):
    captures = [{"sample_start": 3, "header_bytes": 24}, {"sample_start": 40, "header_bytes": 8}]
    path = write_external(tmp_path / "a", captures=captures, trailing_bytes=16)
    reference = sigmf.fromfile(str(path))
    assert [
        (segment.byte_offset, segment.byte_offset + 8 * segment.length)
        for segment in read_recording(path).dataset.segments
    ] == [reference.get_capture_byte_boundaries(index) for index in range(2)]


@pytest.mark.parametrize(
    ("captures", "fields", "expected_count"),
    [
        ([], {}, 100),
        ([{"sample_start": 0}], {"offset": 5000, "sample_rate": 0, "extensions": {"a": "1"}}, 100),
        ([{"sample_start": 0.0, "header_bytes": 8.0}], {}, 99),
        ([{"sample_start": 0}, {"sample_start": 500, "global_index": 900}], {}, 100),
        (
            [{"sample_start": 0, "global_index": 900}, {"sample_start": 9, "global_index": 0}],
            {},
            100,
        ),
        (
            [
                {"sample_start": 0},
                {"sample_start": 10, "global_index": 17},
                {"sample_start": 20},
                {"sample_start": 30, "global_index": 37},
            ],
            {},
            107,
        ),
        ([{"sample_start": 0}], {"trailing_bytes": 10**6}, 0),
        ([], {"extensions": [{"name": "antenna", "version": "1.0.0", "optional": False}]}, 100),
    ],
)
def test_irregular_metadata_gives_expected_count(tmp_path, captures, fields, expected_count):
    assert read_samples(write_external(tmp_path / "a", None, captures, **fields)).size == (
        expected_count
    )


def test_long_gap_is_shortened_and_streamed_in_bounded_memory(tmp_path):
    captures = [
        {"sample_start": 0},
        {"sample_start": 10, "global_index": 10**15},
        {"sample_start": 20, "global_index": 10**15 + 15},
    ]
    recording = read_recording(write_external(tmp_path / "a", bytes(2**24), captures))
    assert [segment.gap_length for segment in recording.dataset.segments] == [
        *(0, MIN_GAP_BUDGET - 5, 5)
    ]
    assert "2 gap(s)" in recording.notes[0] and "shortened" in recording.notes[1]
    tracemalloc.start()
    try:
        with recording.open() as reader:
            assert sum(chunk.size for chunk in reader.read_chunks()) == MIN_GAP_BUDGET + 2**21
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["pass", "pass.bin"])
def test_dataset_field_selects_data_file(tmp_path, name):
    meta_path = write_external(tmp_path / name, dataset="pass.bin")
    data_path = meta_path.with_suffix(".sigmf-data").rename(tmp_path / "pass.bin")
    for path in meta_path, data_path:
        assert is_recording(path) and list_input_files(path) == [meta_path, data_path]
        assert np.array_equal(read_samples(path), SAMPLES)
    with pytest.raises(InputError, match="never replaced"):
        OutputGuard(named_outputs=[data_path], force=True)


def test_raw_files_and_pipes_are_not_recordings(tmp_path):
    write_external(tmp_path / "a")
    assert all(is_recording(tmp_path / name) for name in ("a", "a.sigmf-data", "a.sigmf-meta"))
    for name in "a", "a.cu8", "b.sigmf-data":
        (tmp_path / name).write_bytes(bytes(8))
        assert not is_recording(tmp_path / name)
    os.mkfifo(tmp_path / "pipe")
    assert not is_recording(tmp_path / "pipe") and not is_recording(Path("-"))


def test_checksum_covers_whole_data_file(tmp_path):
    data = b"header" + SAMPLES.tobytes()
    sha512 = hashlib.sha512(data).hexdigest().upper()
    path = write_external(tmp_path / "a", data, [{"header_bytes": 6}], sha512=sha512)
    assert np.array_equal(read_samples(path), SAMPLES)
    path.with_suffix(".sigmf-data").write_bytes(b"Header" + SAMPLES.tobytes())
    with pytest.raises(InputError, match=r"a\.sigmf-data do not match the checksum"):
        read_samples(path)


@pytest.mark.parametrize("suffix", [".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip"])
def test_archive_of_sigmf_library_is_read_and_truncation_is_reported(tmp_path, suffix):
    path = tmp_path / "archives" / f"pass.1{suffix}"
    path.parent.mkdir()
    sigmf.fromfile(str(write_external(tmp_path / "a"))).tofile(str(path))
    recording = read_recording(path)
    assert (recording.name, recording.files) == ("pass.1", [path]) and recording.dataset.sha512
    assert np.array_equal(read_samples(path), SAMPLES)
    assert find_recordings(path.parent) == [path]
    with pytest.raises(InputError, match="never replaced"):
        OutputGuard(named_outputs=[path], force=True)
    content = path.read_bytes()
    for length in 0, 100, min(len(content) // 2, 2500):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"pass\.1\.sigmf"):
            read_samples(path)


def test_archive_of_several_recordings_needs_member_path(tmp_path):
    write_external(tmp_path / "a")
    write_external(tmp_path / "b", SAMPLES[:7].tobytes())
    members = {f"./pass/{file.name}": file for file in tmp_path.iterdir()}
    members |= dict.fromkeys(["pass/._a.sigmf-meta", "../c.sigmf-meta"], tmp_path / "a.sigmf-meta")
    (tmp_path / "archives").mkdir()
    path = write_tar(tmp_path / "archives/all.sigmf", members)
    with pytest.raises(InputError, match=r"2 recording.*all\.sigmf/pass/a\.sigmf-meta"):
        read_recording(path)
    assert [read_samples(member).size for member in find_recordings(path.parent)] == [100, 7]


def test_archive_link_is_not_followed(tmp_path):
    meta_path = write_external(tmp_path / "a")
    (tmp_path / "link").symlink_to(meta_path.with_suffix(".sigmf-data"))
    members = {"a.sigmf-meta": meta_path, "a.sigmf-data": tmp_path / "link"}
    with pytest.raises(InputError, match=r"no member 'a\.sigmf-data'"):
        read_recording(write_tar(tmp_path / "a.sigmf", members))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"datatype": "ri16_le"}, "expected I/Q samples"),
        ({"datatype": "cf32"}, "cf32_le"),
        ({"dataset": "../a.bin"}, "beside the metadata"),
        ({"num_channels": 0}, "core:num_channels"),
        ({"captures": [{"header_bytes": -1}]}, r"captures\[0\]\.core:header_bytes"),
        ({"captures": [{"sample_start": 9}, {"sample_start": 0}]}, "not sorted"),
        ({"extensions": [{"name": "packed", "optional": False}]}, "extension 'packed'"),
    ],
)
def test_invalid_core_field_error_names_cause(tmp_path, fields, message):
    with pytest.raises(InputError, match=message):
        read_recording(write_external(tmp_path / "a", **fields))


def test_core_sample_rate_overrides_that_of_waveform_profile(tmp_path, make_frame):
    header, sample_format = make_frame(64).header, SampleFormat.from_name("cu8")
    profile = StreamDescriptor(header, sample_format, symbol_rate=1e5, sample_rate=4e5)
    write_recording(tmp_path / "a", profile, [])
    meta_path = tmp_path / "a.sigmf-meta"
    assert read_profile(meta_path) == profile
    document = json.loads(meta_path.read_text())
    assert document["global"]["core:sample_rate"] == 4e5
    document["global"]["core:sample_rate"] = 250_000
    meta_path.write_text(json.dumps(document))
    meta_path.with_suffix(".sigmf-data").unlink()
    assert read_profile(meta_path).samples_per_symbol == 2.5


def test_extension_description_names_every_profile_key(tmp_path, make_frame):
    header, sample_format = make_frame(64).header, SampleFormat.from_name("cf32")
    profile = StreamDescriptor(
        header, sample_format, symbol_rate=1, sample_rate=4, min_snr_db=0, frame_number=0
    )
    write_recording(tmp_path / "a", profile, [])
    fields = json.loads((tmp_path / "a.sigmf-meta").read_text())["global"]
    description = (Path(__file__).parents[2] / "docs/edgejscc.sigmf-ext.md").read_text()
    assert f"v{fields['core:extensions'][0]['version']}" in description
    content = fields["edgejscc:profile"]
    keys = [*content, *content["header"], *content["samples"]]
    assert [key for key in keys if f"`{key}`" not in description] == []
