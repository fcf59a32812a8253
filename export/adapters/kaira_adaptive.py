"""Kaira's SNR-adaptive DeepJSCC-Q2 (Tung et al., 2022), without a constellation."""

from kaira.models.image import tung2022_deepjscc_q as deepjscc

from edgejscc.models.adapters import Adapter


def build(width: int = 64, channels: int = 16) -> Adapter:
    return Adapter(
        encoder=deepjscc.Tung2022DeepJSCCQ2Encoder(width, channels),
        decoder=deepjscc.Tung2022DeepJSCCQ2Decoder(width, channels),
        # A parameter named snr_db becomes an input of both graphs.
        encode=lambda encoder, image, snr_db: encoder(image, csi=snr_db[:, None]),
        decode=lambda decoder, code, snr_db: decoder(code, csi=snr_db[:, None]),
        stride=4,
        snr_db=(0, 20),
        power=2,
        normalised_by="adapter",
    )
