"""DeepJSCC-V. PYTHONPATH: a checkout of its repository (docs/baseline-models.md)."""

import copy

from models import ADJSCC_V

from edgejscc.models.adapters import Adapter

OFFSET_DB = 3.01  # the model's channel adds twice the noise power that its SNR states


def decode(decoder, code, snr_db):
    decoder = copy.copy(decoder)
    decoder.enc_shape = code.shape[1:]
    return decoder(code, snr_db + OFFSET_DB)


def build(width=256, kernel_size=5) -> Adapter:
    net = ADJSCC_V([48, 16, 16], kernel_size, width)  # the code of the 64x64 test image
    return Adapter(
        model=net, encoder=net.encoder, decoder=net.decoder, decode=decode,
        encode=lambda encoder, image, snr_db: encoder(image, snr_db + OFFSET_DB).reshape(
            len(image), 48, image.shape[2] // 4, image.shape[3] // 4
        ),
        forward=lambda net, image, snr_db: net(image, snr_db + OFFSET_DB, snr_db.new_ones(1)),
        stride=4, snr_db=(-3, 24), power=2, normalised_by="adapter", channels=(6, 48),
    )  # fmt: skip
