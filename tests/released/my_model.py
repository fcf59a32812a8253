"""Minimal user models for the adapter examples of docs/own-models.md.

Their attribute names and weights are hashed into the golden pair ids: do not change them.
"""

import torch
from torch import nn


def fill_parameters(module):
    """Set every parameter to exactly representable values that depend on no random generator."""
    for parameter in module.parameters():
        indices = torch.arange(parameter.numel())
        parameter.data = ((indices**2 * 31 + indices * 7) % 101 - 50).reshape(parameter.shape) / 512
    return module


class Encoder(nn.Module):
    """The code has a mean power of 1 per real value."""

    def __init__(self, channels):
        super().__init__()
        self.layer = fill_parameters(nn.Conv2d(3, channels, 4, 4))

    def forward(self, image, snr_db=None):
        code = self.layer(image)
        if snr_db is not None:
            code = code + snr_db[:, :, None, None] / 100
        return code * code.square().mean(dim=(1, 2, 3), keepdim=True).rsqrt()


class Decoder(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.layer = fill_parameters(nn.ConvTranspose2d(channels, 3, 4, 4))

    def forward(self, code, snr_db=None):
        if snr_db is not None:
            code = code + snr_db[:, :, None, None] / 100
        return self.layer(code).sigmoid()


class MyJSCC(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.encoder, self.decoder = Encoder(channels), Decoder(channels)


class SwinEncoder(nn.Module):
    """Has SwinJSCC's call signature: returns B x L x C masked tokens and the B x L x C mask."""

    def __init__(self):
        super().__init__()
        self.layer = fill_parameters(nn.Conv2d(3, 128, 16, 16))

    def update_resolution(self, height, width):
        self.resolution = height, width

    def forward(self, image, snr_db, rate, kind):
        tokens = self.layer(image).flatten(2).transpose(1, 2) + snr_db / 100
        scores = tokens.abs().mean(dim=1, keepdim=True)
        mask = torch.zeros_like(scores).scatter(2, scores.topk(rate, dim=2).indices, 1.0)
        return tokens * mask, mask.expand_as(tokens)


class SwinDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fill_parameters(nn.ConvTranspose2d(128, 3, 16, 16))

    def update_resolution(self, height, width):
        self.resolution = height, width

    def forward(self, tokens, snr_db, kind):
        features = tokens.transpose(1, 2).unflatten(2, self.resolution)
        return (self.layer(features) / 16 + snr_db / 100).sigmoid()


class SwinJSCC(nn.Module):
    def __init__(self, args, config):
        super().__init__()
        self.encoder, self.decoder = SwinEncoder(), SwinDecoder()
