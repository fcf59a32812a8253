from __future__ import annotations

from typing import Annotated

import typer

from edgejscc.cli import link_options, options


def command(
    recording: link_options.RecordingPath,
    destination: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            metavar="PATH",
            help="The new recording's name, or a directory. With --profile: raw, or -.",
        ),
    ],
    snr: Annotated[float, typer.Option(help="The channel's SNR in dB.")] = 10,
    channel: link_options.ChannelOption = "awgn",
    seed: options.SeedOption = None,
    sample_format: link_options.SampleFormatOption = None,
    back_off: link_options.BackOffOption = None,
    profile: link_options.ProfilePath = None,
    symbol_rate: link_options.SymbolRateOption = None,
    json: options.JsonPath = None,
    force: options.Force = False,
) -> None:
    """Pass recordings through a simulated channel."""
    from edgejscc.cli.link_reports import ConsoleBatch
    from edgejscc.workflows.channel import ChannelSettings, apply_channel

    settings = ChannelSettings(channel, snr, seed, symbol_rate, sample_format, back_off)
    apply_channel(ConsoleBatch(recording, destination, profile, force, json), settings)
