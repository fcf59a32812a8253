"""Options for channels, samples and scenes."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.errors import InputError

ChannelOption = Annotated[
    str,
    typer.Option(
        "--channel",
        metavar="SPEC",
        help="Settings joined by commas: awgn, rayleigh, rician=K_DB, block=SYMBOLS, loss=5%, "
        "offset=CYCLES_PER_SYMBOL, gain=DB, phase=DEG, cut=FRACTION_KEPT, leo=KM, peak=DEG, "
        "mask=DEG, at=SECONDS, amp=BACK_OFF_DB, delay=SYMBOLS, clock=PPM, doppler=HZ_PER_S, dc=DB, "
        "swap.",
    ),
]
LinkOption = Annotated[
    bool | None,
    typer.Option(
        "--link/--no-link",
        help="Send pilots and spread the symbols. Otherwise the receiver knows the channel. "
        "[default: on, except for plain AWGN]",
        show_default=False,
    ),
]
SymbolRateOption = Annotated[float | None, typer.Option(help="Symbols per second.")]
SampleRateOption = Annotated[
    float | None,
    typer.Option(help="Samples per second of a pulse-shaped waveform. Needs --symbol-rate."),
]
WhiteLevelOption = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=65535,
        help="The sample value of full brightness, such as 4095. "
        "[default: the model's, or else the file's depth]",
    ),
]
BandsOption = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="The file's bands to send, from 1, such as 4,3,2."),
]
RecordingPath = Annotated[
    Path,
    typer.Argument(
        metavar="RECORDING",
        help="NAME.sigmf-meta, or a directory of them. With --profile: raw samples, or - for a "
        "pipe.",
    ),
]
ProfilePath = Annotated[
    Path | None,
    typer.Option(help="Use raw samples, with the frame parameters in this .sigmf-meta file."),
]
SuffixOption = Annotated[
    str | None,
    typer.Option(help="The suffix of derived file names. [default: .png, .tif or .json]"),
]
SampleFormatOption = Annotated[
    str | None,
    typer.Option(
        "--format",
        help="cf32, ci16, ci8 or cu8 samples. [default: the suffix's, the profile's, or cf32]",
    ),
]
BackOffOption = Annotated[
    float | None,
    typer.Option(
        help="RMS below full scale, in dB. [default: 12 for ci16, 9 for ci8, 0 for cf32 symbols, "
        "12 for a cf32 waveform]"
    ),
]


def normalize_suffix(suffix: str | None) -> str | None:
    """Return `suffix` with a leading dot."""
    return suffix and "." + suffix.removeprefix(".")


def parse_bands(text: str | None) -> tuple[int, ...] | None:
    """Parse comma-separated band numbers, such as "4,3,2"."""
    if text is None:
        return None
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise InputError(f"'{text}' is not a list of bands. Write it as 4,3,2.") from None
