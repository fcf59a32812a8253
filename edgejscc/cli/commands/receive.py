from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from edgejscc.cli import link_options, options


def command(
    bundles: Annotated[
        list[Path], typer.Argument(metavar="BUNDLE...", help="One for each model version in use.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory for the results.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT")] = "127.0.0.1:47800",
    suffix: link_options.SuffixOption = None,
    count: Annotated[int | None, typer.Option(min=1, help="Stop after this many frames.")] = None,
    timeout: Annotated[
        float, typer.Option(min=0.05, help="Idle seconds before a partial frame is decoded.")
    ] = 5,
    status_seconds: Annotated[float, typer.Option(min=0.05, help="Between status events.")] = 10,
    max_megapixels: Annotated[float, typer.Option(min=0, help="Reject larger frames.")] = 200,
    max_retained_megabytes: Annotated[
        float, typer.Option(min=0, help="Disk for partial frames that await late datagrams.")
    ] = 1000,
    score_threshold: options.ScoreThresholdOption = None,
    force: options.Force = False,
    backend: options.BackendOption = "auto",
    precision: options.PrecisionOption = "auto",
    device: options.DeviceOption = "auto",
    threads: options.ThreadsOption = None,
) -> None:
    """Receive frames over UDP and decode them, with JSON telemetry."""
    from edgejscc.cli.service import emit_telemetry, stop_on_signal

    with stop_on_signal() as stop:
        from edgejscc.runtime.decoder import Decoder
        from edgejscc.tasks.detection.task import set_score_threshold
        from edgejscc.workflows.receive import ReceiveSettings, UdpReceiver

        settings = ReceiveSettings(
            output,
            link_options.normalize_suffix(suffix),
            timeout,
            status_seconds,
            1e6 * max_megapixels,
            count,
            1e6 * max_retained_megabytes,
            force,
        )
        decoders = [Decoder(path, backend, precision, threads, device) for path in bundles]
        set_score_threshold([decoder.task for decoder in decoders], score_threshold)
        UdpReceiver(decoders, settings, emit_telemetry, stop).run(listen)
