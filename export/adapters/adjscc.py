"""ADJSCC in PyTorch. PYTHONPATH: a checkout of DeepJSCC-V (docs/baseline-models.md)."""

import copy

from models import ADJSCC

from edgejscc.models.adapters import Adapter

OFFSET_DB = 3.01  # the model's channel adds twice the noise power that its SNR states


def decode(decoder, code, snr_db):
    decoder = copy.copy(decoder)
    decoder.enc_shape = code.shape[1:]
    return decoder(code, snr_db + OFFSET_DB)


def build(channels=32, width=256, kernel_size=5) -> Adapter:
    net = ADJSCC([channels, 16, 16], kernel_size, width)  # the code of the 64x64 test image
    return Adapter(
        model=net, encoder=net.encoder, decoder=net.decoder, decode=decode,
        encode=lambda encoder, image, snr_db: encoder(image, snr_db + OFFSET_DB).reshape(
            len(image), channels, image.shape[2] // 4, image.shape[3] // 4
        ),
        forward=lambda net, image, snr_db: net(image, snr_db + OFFSET_DB),
        stride=4, snr_db=(-3, 24), power=2, normalised_by="adapter",
    )  # fmt: skip
