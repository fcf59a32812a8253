"""Decodes a spooled frame to its output file, which a more complete decode may later replace."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from edgejscc.errors import InputError
from edgejscc.files import compute_file_digest
from edgejscc.link.frame import FrameLostError
from edgejscc.link.spool import DecodeRecord, SpooledFrame
from edgejscc.output_guard import OutputGuard
from edgejscc.runtime.decoder import Decoder
from edgejscc.workflows.decode import MAX_CLAIMED_PER_SAMPLE
from edgejscc.workflows.moves import move_to_unused_name
from edgejscc.workflows.reception import decode_frame

SPOOL_DIRECTORY = ".spool"


def has_output(output_directory: Path, frame_id: str, suffix: str | None) -> bool:
    """Return whether a result of `frame_id` exists, with `suffix` or any default suffix."""
    suffixes = {".png", ".tif", ".json", ".geojson", suffix or ".png"}
    return any(os.path.lexists(output_directory / (frame_id + candidate)) for candidate in suffixes)


def publish_frame(
    frame: SpooledFrame, decoder: Decoder, output_directory: Path, suffix: str | None, force: bool
) -> dict[str, Any]:
    """Decode `frame` to `FRAME_ID.suffix` in `output_directory`, and return the `frame` event.

    An earlier result of the same frame is replaced if it is byte for byte what the receiver wrote.
    Any other file is replaced only with `force`, by a complete frame. Otherwise the result takes
    a numbered name.

    Raises:
        FrameLostError: If too few samples have arrived.
    """
    if frame.received_packet_count * MAX_CLAIMED_PER_SAMPLE < frame.packet_count:
        raise FrameLostError(
            f"Only {frame.received_packet_count} of {frame.packet_count} packets arrived."
        )
    name, profile = frame.read_metadata()
    suffix = suffix or decoder.task.get_default_suffix(profile.header)
    staged = output_directory / SPOOL_DIRECTORY / f"{frame.frame_id}.partial{suffix}"
    try:
        report = decode_frame(decoder, profile, frame.tiles(), staged)
        output = _commit_output(frame, staged, output_directory / (frame.frame_id + suffix), force)
    finally:
        staged.unlink(missing_ok=True)
    if name is None:
        report["notes"].append("The frame's name and any georeferencing were lost.")
    event = {"frame": frame.frame_id, "name": name, "complete": not frame.missing_chunk_count}
    packets = {"packets": frame.packet_count, "received": frame.received_packet_count}
    return event | packets | report | {"output": str(output)}


def _commit_output(frame: SpooledFrame, staged: Path, target: Path, force: bool) -> Path:
    record = frame.read_record()
    previous_outputs = {
        target.with_name(name): digest
        for name, digest in record.outputs
        if _has_digest(target.with_name(name), digest)
    }
    output: Path | None = target
    if target not in previous_outputs:
        try:
            OutputGuard(force=force and not frame.missing_chunk_count).check_target(target, staged)
        except InputError:
            output = next((path for path in previous_outputs if path.suffix == target.suffix), None)
    digest = compute_file_digest(staged)
    if output:
        # Recorded first, so that whichever version a kill leaves is recognized afterwards.
        versions = (*previous_outputs.items(), (output, digest))
        frame.write_record(record._replace(outputs=tuple((p.name, d) for p, d in versions)))
        staged.replace(output)
    else:
        output = move_to_unused_name(staged, target)
    # Late metadata can turn a .png into a .tif.
    for path in previous_outputs.keys() - {output}:
        path.unlink(missing_ok=True)
    frame.write_record(DecodeRecord(frame.chunk_count, ((output.name, digest),)))
    return output


def _has_digest(path: Path, expected: str) -> bool:
    try:
        return not path.is_symlink() and compute_file_digest(path) == expected
    except OSError:
        return False
