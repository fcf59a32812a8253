"""The SNR input of the decoder, given the channel's SNR and the one that the encoder assumed.

Training conditions both components on the same SNR. The reconstruction degrades if the decoder's
SNR is far above the encoder's, so it is limited to that plus a margin measured per model.
"""

from __future__ import annotations

import numpy as np

from edgejscc.bundle import Manifest
from edgejscc.enums import Component

# (assumed SNR, margin) pairs in dB, by ascending assumed SNR.
SnrMargins = tuple[tuple[float, float], ...]

# The training condition, for a model that has not been measured.
ZERO_MARGINS: SnrMargins = ((0, 0),)
# By model name and pair id, from `bench/snr_margins.py`.
SHIPPED_MARGINS: dict[str, dict[str, SnrMargins]] = {
    "starjscc-edge": {
        "498fe0e3f61217df": ((-5, 8), (0, 6), (5, 4), (10, 3), (15, 2), (20, 2)),  # 0.1.0
        "65326ff3d776b2f8": ((-5, 8), (0, 6), (5, 4), (10, 3), (15, 2), (20, 1)),  # 0.2.0
        "cc37e17c1328d1ea": ((-5, 6), (0, 4), (5, 3), (10, 2), (15, 1), (20, 1)),  # 0.3.0
        "0cf4180a76458dbb": ((-5, 6), (0, 4), (5, 3), (10, 2), (15, 1), (20, 1)),  # 0.4.0
    },
    "starjscc": {
        # 0.1.0, and 0.2.0 to 0.4.0
        "4a44ece5a008e814": ((0, 11), (4.17, 8), (8.33, 4), (12.5, 4), (16.67, 6), (20.83, 3)),
        "cd9e8b0f9721474e": ((0, 10.17), (4.17, 6), (8.33, 6), (12.5, 6), (16.67, 6), (20.83, 2)),
    },
}


def can_mismatch_snr(manifest: Manifest) -> bool:
    """Return whether the decoder would take its SNR input for the encoder's, and needs a limit."""
    has_inputs = all("snr_db" in manifest.get_input_names(component) for component in Component)
    return has_inputs and not _takes_both_snrs(manifest)


def _takes_both_snrs(manifest: Manifest) -> bool:
    return "assumed_snr_db" in manifest.get_input_names(Component.DECODER)


def get_measured_margins(manifest: Manifest) -> SnrMargins:
    """Return the margins measured for exactly these weights, or an empty tuple."""
    shipped = SHIPPED_MARGINS.get(manifest.model, {})
    return manifest.snr_margins_db or shipped.get(manifest.pair_id, ())


def _get_candidate_margins(manifest: Manifest) -> list[SnrMargins]:
    """Unmeasured weights of a shipped architecture use the margins of all its shipped weights."""
    if measured := get_measured_margins(manifest):
        return [measured]
    # An imported model is named after its directory, which does not identify its architecture.
    if manifest.model in SHIPPED_MARGINS and manifest.weights != "imported":
        return list(SHIPPED_MARGINS[manifest.model].values())
    return [ZERO_MARGINS]


def limit_decoder_snr(manifest: Manifest, assumed_snr_db: float, channel_snr_db: float) -> float:
    """Return `channel_snr_db`, or `assumed_snr_db` plus the model's margin if that is lower.

    `assumed_snr_db` is the encoder's input, from the frame header. The margin is interpolated
    linearly between measured points. The result, in dB, is not clamped to the trained range.
    """
    if not can_mismatch_snr(manifest):
        return channel_snr_db
    margin_db = min(
        float(np.interp(assumed_snr_db, *np.transpose(sorted(margins))))
        for margins in _get_candidate_margins(manifest)
    )
    return min(channel_snr_db, assumed_snr_db + margin_db)


def get_clamp_notes(manifest: Manifest, component: Component, snr_db: float) -> list[str]:
    """Return a note if `snr_db`, the input of `component`, is outside the trained range."""
    clamped_db = manifest.clamp_snr(snr_db)
    if clamped_db == snr_db or (component == Component.DECODER and _takes_both_snrs(manifest)):
        return []
    return [
        f"The {component}'s SNR input was clamped to {clamped_db:g} dB, the nearest trained SNR."
    ]
