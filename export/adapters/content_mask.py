"""A codec in the style of SwinJSCC: content-dependent channel selection and amplitude.

The two classes are a minimal example of such a model. `build` is the adapter.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from edgejscc.models.adapters import Adapter, strongest

TILE, PATCH, WIDTH = (256, 256), 8, 64


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, WIDTH, PATCH, PATCH)
        self.score = nn.Linear(WIDTH, WIDTH)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens (B x L x C) and each channel's importance score (B x C)."""
        tokens = self.embed(image).flatten(2).transpose(1, 2)
        return tokens, self.score(tokens.abs().mean(dim=1))


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.expand = nn.Conv2d(WIDTH, 3 * PATCH**2, 1)

    def forward(self, tokens: Tensor, height: int, width: int) -> Tensor:
        grid = tokens.transpose(1, 2).unflatten(2, (height // PATCH, width // PATCH))
        return F.pixel_shuffle(self.expand(grid), PATCH)


def encode(encoder: Encoder, image: Tensor, channels: Tensor) -> tuple[Tensor, Tensor]:
    tokens, scores = encoder(image)
    return tokens, strongest(scores, channels)


def build() -> Adapter:
    return Adapter(
        encoder=Encoder(),
        decoder=Decoder(),
        encode=encode,
        decode=lambda decoder, tokens, size: decoder(tokens, *size),
        tile=TILE,
        snr_db=(1, 13),
        channels=(16, 48),
        channel_axis=-1,
        side_information=("mask", "amplitude"),
    )
