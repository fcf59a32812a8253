"""Ground example: decode an archive of recordings, each with the pack of the model that sent it.

python ground.py RECORDINGS IMAGES PACK... [--force]
"""

import argparse
import functools
import sys
from pathlib import Path

from edgejscc import Decoder, EdgeJsccError, InputError
from edgejscc.bundle import Bundle
from edgejscc.link.recording import find_recordings, read_profile
from edgejscc.output_guard import OutputGuard
from edgejscc.workflows.decode import decode_recording


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("packs", type=Path, nargs="+")
    parser.add_argument("--force", action="store_true", help="replace outputs that differ")
    arguments = parser.parse_args()
    packs = {pack.manifest.pair_id: pack for pack in map(Bundle, arguments.packs)}

    @functools.cache
    def get_decoder(pair_id: str) -> Decoder:
        if pair_id not in packs:
            raise InputError(f"No pack has pair id {pair_id!r}. Add the pack of that model.")
        return Decoder(packs[pair_id], warn=False)

    failure_count = 0
    recordings = find_recordings(arguments.recordings)
    guard = OutputGuard([*recordings, *arguments.packs], force=arguments.force)
    for recording in recordings:
        stem = arguments.images / recording.relative_to(arguments.recordings).with_suffix("")
        try:
            decoder = get_decoder(read_profile(recording).header.pair_id)
            with guard.activate():
                reports = decode_recording([decoder], recording, stem)
            for report in reports:
                print(f"{report['output']}: {report['model']}", *report["notes"])
        except EdgeJsccError as error:  # One corrupt recording must not stop the others.
            print(f"{recording}: {error}", file=sys.stderr)
            failure_count += 1
    return 1 if failure_count else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except EdgeJsccError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
