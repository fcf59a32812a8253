"""In-memory simulation of a frame's transmission over a channel."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import NamedTuple

import numpy as np

from edgejscc.link.channels import Channel, ChannelSimulator, parse_channel
from edgejscc.link.frame import (
    Frame,
    FrameLostError,
    Header,
    LinkStatistics,
    ReceivedFrame,
    ReceivedTile,
    Symbols,
)
from edgejscc.link.iq import DEFAULT_CHUNK_SAMPLES
from edgejscc.link.modem import modulator
from edgejscc.link.modem.demodulator import Demodulator
from edgejscc.link.modem.filters import split_stream
from edgejscc.link.modem.framing import build_frame
from edgejscc.link.transceiver import (
    clamp_min_snr,
    is_header_practical,
    plan_layout,
    to_received_frame,
)
from edgejscc.rate import compute_noise_power

# Synchronization is sized for this SNR, or for the channel's if that is lower.
_MIN_SNR_DB = -5.0
# No sample of a simulated waveform reaches the full scale at this back-off.
_WAVEFORM_BACK_OFF_DB = 40.0


class Reception(NamedTuple):
    """The result of `through_channel`. Decode it with `decoder.decode(frame, snr_db)`.

    Attributes:
        frame: The received symbols, with `reliability` if any tile's SNR differs from `snr_db`.
        snr_db: The effective SNR with the link layer, and the channel's SNR without it.
        transmitted_symbol_count: Includes pilots and padding.
        link: The receiver's measurements, or None without the link layer.
    """

    frame: Frame
    snr_db: float
    transmitted_symbol_count: int
    link: LinkStatistics | None


def uses_link(channel: Channel, link: bool | None) -> bool:
    """Return `link`, or if it is None, whether `channel` is anything but plain AWGN."""
    return not channel.is_awgn if link is None else link


def simulate_reception(
    frame: Frame,
    channel: Channel,
    snr_db: float,
    seed: int | None = None,
    link: bool | None = None,
) -> tuple[ReceivedFrame, int]:
    """Pass `frame` through `channel` and the receiver.

    Args:
        frame: The encoder's output.
        channel: The impairments other than noise.
        snr_db: The channel's SNR.
        seed: Seeds the noise, fading and packet loss. None draws a new realization.
        link: True uses the link layer, which estimates the channel from pilots. False transmits
            bare symbols to a receiver with perfect channel state information, as in most papers.
            None is True for every channel but plain AWGN.

    Returns:
        The input of `Decoder.decode_received`, with its tiles in a list, and the number of
        transmitted symbols, including synchronization, pilots and padding.
    """
    header, tiles, link = frame.header, frame.split_tiles(), uses_link(channel, link)
    if link:
        return _simulate_link(header, tiles, channel, snr_db, seed)
    symbol_count = header.symbol_count
    simulator = ChannelSimulator(channel, snr_db, symbol_count, seed)
    if channel.is_awgn:
        noisy = dataclasses.replace(frame, symbols=simulator.apply(frame.symbols))
        received = ReceivedFrame.from_frame(noisy, snr_db)
    else:
        equalized = (_receive_with_known_gains(simulator, tile) for tile in tiles)
        received = ReceivedFrame(header, equalized, snr_db=snr_db)
    return dataclasses.replace(received, tiles=list(received.tiles)), symbol_count


def through_channel(
    frame: Frame,
    channel: Channel | str,
    snr_db: float,
    seed: int | None = None,
    link: bool | None = None,
) -> Reception:
    """Run `simulate_reception`, and return its tiles as a `Frame` for `Decoder.decode`.

    `channel` may also be a spec for `parse_channel`, such as "rayleigh,block=8192".
    """
    channel = parse_channel(channel) if isinstance(channel, str) else channel
    received, symbol_count = simulate_reception(frame, channel, snr_db, seed, link)
    header, statistics = frame.header, received.get_statistics()
    if statistics and statistics.effective_snr_db is not None:
        snr_db = statistics.effective_snr_db
    symbols = np.zeros(header.symbol_count, np.complex64)
    reliability = np.zeros(symbols.shape, np.float32)
    views = received.tiles, frame.split_tiles(symbols), frame.split_tiles(reliability)
    for tile, tile_symbols, tile_reliability in zip(*views, strict=False):
        if not tile.is_lost:
            tile_symbols[:] = tile.symbols
            tile_reliability[:] = compute_noise_power(snr_db) / compute_noise_power(tile.snr_db)
    is_uniform = (reliability == 1).all()
    joined = Frame(header, symbols, None if is_uniform else reliability)
    return Reception(joined, snr_db, symbol_count, statistics)


def _simulate_link(
    header: Header, tiles: list[Symbols], channel: Channel, snr_db: float, seed: int | None
) -> tuple[ReceivedFrame, int]:
    """Do in memory what `encode`, `channel` and `decode` do with a recording."""
    min_snr_db = clamp_min_snr(min(snr_db, _MIN_SNR_DB))
    layout = plan_layout(header, min_snr_db, 1 if is_header_practical(header, min_snr_db) else None)
    samples, samples_per_symbol = build_frame(layout, tiles), None
    if channel.requires_waveform:
        samples_per_symbol, gain = modulator.OVERSAMPLING, 10 ** (_WAVEFORM_BACK_OFF_DB / 20)
        waveform = modulator.modulate(samples, samples_per_symbol, _WAVEFORM_BACK_OFF_DB)
        samples = (chunk * np.float32(gain) for chunk in waveform)
    simulator = ChannelSimulator(channel, snr_db, layout.symbol_count, seed, samples_per_symbol)
    chunks = simulator.apply_to_stream(split_stream(samples, DEFAULT_CHUNK_SAMPLES))
    chunks = (chunk for chunk in chunks if chunk.size)
    for frame in Demodulator(chunks, samples_per_symbol, [layout.description], layout):
        received = to_received_frame(frame, header)
        with contextlib.suppress(FrameLostError):
            return dataclasses.replace(received, tiles=list(received.tiles)), layout.symbol_count
    statistics = LinkStatistics(None, None, None, None, 1.0, header.tile_count)
    lost_tiles = [ReceivedTile.make_lost()] * header.tile_count
    return ReceivedFrame(header, lost_tiles, lambda: statistics, layout=layout), layout.symbol_count


def _receive_with_known_gains(simulator: ChannelSimulator, symbols: Symbols) -> ReceivedTile:
    received, gains = simulator.apply_with_gains(symbols)
    padding = (0, symbols.size - received.size)
    received, gains = np.pad(received, padding), np.pad(gains, padding)
    np.divide(received, gains, out=received, where=gains != 0)
    return ReceivedTile.apply_mmse_weights(received, np.abs(gains) ** 2, simulator.snr_db)
