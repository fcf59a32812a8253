"""Prints the reports of `encode`, `channel`, `decode` and `transmit`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from typing import Any

from edgejscc.cli import console
from edgejscc.errors import InputError
from edgejscc.link.stream import STANDARD_STREAM
from edgejscc.workflows.batch import Batch
from edgejscc.workflows.outputs import Report

# (key, label, template). A field is printed if the report's value for its key is not None.
_FIELDS = (
    ("model", "model", "{model}"),
    ("encoder", "encoder", "{encoder}, {encode_ms:.0f} ms"),
    ("decoder", "decoder", "{decoder}, {decode_ms:.0f} ms"),
    ("channel", "channel", "{channel} at {snr_db:g} dB{assumption}"),
    (
        "estimated_snr_db",
        "link",
        "SNR {estimated_snr_db:.1f} dB, gain {gain_db:.1f} dB, "
        "{lost_share:.1%} lost, effective SNR {effective_snr_db:.1f} dB",
    ),
    ("symbols", "symbols", "{symbols}{overhead}"),
    ("cbr", "CBR", "{cbr} (achieved {achieved_cbr:.5f})"),
    (
        "papr_db",
        "samples",
        "{format}, back-off {back_off_db:g} dB, PAPR {papr_db:.1f} dB, {clipped_share:.3%} clipped",
    ),
    ("airtime_s", "airtime", "{airtime_s:.3g} s{capacity}"),
    ("psnr_db", "PSNR", "{psnr_db:.2f} dB"),
    ("estimated_psnr_db", "quality", "estimated PSNR {estimated_psnr_db:.1f} dB"),
    ("ssim", "SSIM", "{ssim:.4f}"),
    (
        "rmse",
        "error",
        "RMS {rmse:.4g}, at most {max_error:.4g}, in a range of {value_range[0]:g} to "
        "{value_range[1]:g}",
    ),
    ("summary", "result", "{summary}"),
    ("output", "wrote", "{output}"),
)
_PASS_TEMPLATE = "; {images_per_pass} images in a pass of {pass_s:.0f} s ({pass})"
_SUMMARY_LABELS = ("link", "samples", "airtime", "estimate", "result")


def _format_fields(report: Report) -> list[tuple[str, str]]:
    values = report | (report.get("link") or {}) | {"overhead": "", "assumption": ""}
    values["capacity"] = _PASS_TEMPLATE.format_map(report) if report.get("pass") else ""
    if report["sync_symbols"]:
        values["overhead"] += f", {report['sync_symbols']} of synchronization"
    if overhead_count := report["air_symbols"] - report["symbols"] - report["sync_symbols"]:
        values["overhead"] += f", and {overhead_count} of pilots and padding"
    if report["mask_symbols"]:
        values["overhead"] += f", and {report['mask_symbols']} for the mask"
    if report.get("assumed_snr_db") not in (None, report.get("snr_db")):
        values["assumption"] = f", encoded for {report['assumed_snr_db']:g} dB"
    return [
        (label, template.format_map(values))
        for key, label, template in _FIELDS
        if values.get(key) is not None
    ]


def print_report(report: Report) -> None:
    """Print one line for each field and note of `report`."""
    console.print_fields(_format_fields(report), report["notes"])


class ConsoleBatch(Batch):
    """Prints a single report in full, or one summary line for each of many.

    Create it before `console.show_progress`, which redirects standard output to the status line.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stream = sys.stderr if self.output == STANDARD_STREAM else sys.stdout

    def add_report(self, report: Report) -> None:
        """Print `report`, to standard error if standard output carries the samples."""
        super().add_report(report)
        with redirect_stdout(self._stream):
            if self.has_many_reports:
                fields = (
                    text for label, text in _format_fields(report) if label in _SUMMARY_LABELS
                )
                title = report.get("output") or report["input"]
                console.print_lines([f"{title}: " + "; ".join([*fields, *report["notes"]])])
            else:
                print_report(report)
        self._stream.flush()

    def skip_input(self, error: InputError) -> None:
        """Print `error` to standard error."""
        super().skip_input(error)
        with redirect_stdout(sys.stderr):
            console.print_lines([f"Skipped: {error}"])
