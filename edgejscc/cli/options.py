"""Options that several commands share."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Annotated

import typer

from edgejscc.errors import InputError

BundlePath = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A bundle directory, a pack, or starjscc-edge.")
]
BackendOption = Annotated[
    str, typer.Option(help="auto, onnxruntime, openvino, litert or tensorrt.")
]
PrecisionOption = Annotated[str, typer.Option(help="auto, fp32, fp16, bf16 or int8.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
ThreadsOption = Annotated[int | None, typer.Option(help="CPU threads. [default: all]")]
CbrOption = Annotated[str | None, typer.Option(help="Rate, such as 1/12. [default: the bundle's]")]
SeedOption = Annotated[int | None, typer.Option(min=0, help="Makes the noise repeatable.")]
Force = Annotated[
    bool, typer.Option("--force", help="Let derived output names replace different content.")
]
JsonPath = Annotated[Path | None, typer.Option("--json", help="Also write the results as JSON.")]
CsvPath = Annotated[Path | None, typer.Option("--csv", help="Also write the table as CSV.")]
LatexPath = Annotated[Path | None, typer.Option("--latex", help="Also write the table as LaTeX.")]
RoiOption = Annotated[
    Path | None,
    typer.Option(
        metavar="MASK",
        help="An image of the same size. Its nonzero pixels get more of the symbols.",
    ),
]
ScoreThresholdOption = Annotated[
    float | None,
    typer.Option(help="A detector's lowest score to report. [default: 0.5, and 0.05 in .json]"),
]
TargetPsnrOption = Annotated[
    float | None,
    typer.Option(metavar="DB", help="Instead of --cbr, select each image's rate for this PSNR."),
]


def parse_size(text: str) -> tuple[int, int]:
    """Parse "HxW" as a positive (height, width) in pixels."""
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*[xX]\s*([0-9]{1,6})\s*", text)
    if not match or not all(map(int, match.groups())):
        raise InputError(f"'{text}' is not a size. Write height x width, such as 512x768.")
    return int(match[1]), int(match[2])


def parse_numbers(text: str) -> list[float]:
    """Parse a comma-separated list of finite numbers."""
    try:
        numbers = [float(part) for part in text.split(",")]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise InputError(f"'{text}' is not a list of numbers. Write it as 1,4,7.")
    return numbers
