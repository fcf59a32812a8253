"""SwinJSCC with SNR and rate adaptation. PYTHONPATH: a checkout of semcomm/SwinJSCC."""

from types import SimpleNamespace as Settings

from net.network import SwinJSCC

from edgejscc.models.adapters import Adapter

MODEL = "SwinJSCC_w/_SAandRA"


def build(channels=96, tile=(512, 768), depths=(2, 2, 6, 2), dims=(128, 192, 256, 320)) -> Adapter:
    shared = {"model": MODEL, "img_size": tile, "C": None, "window_size": 8}
    stages = {"embed_dims": dims, "depths": depths, "num_heads": [dim // 32 for dim in dims]}
    config = Settings(logger=None, device="cpu", pass_channel=True, downsample=4, norm=False)
    config.encoder_kwargs = shared | stages | {"patch_size": 2, "in_chans": 3}
    config.decoder_kwargs = shared | {name: values[::-1] for name, values in stages.items()}
    args = Settings(C="0", multiple_snr="0", channel_type="awgn", distortion_metric="MSE")
    net = SwinJSCC(Settings(model=MODEL, **vars(args)), config)
    return Adapter(
        model=net, encoder=net.encoder, decoder=net.decoder, ignored_buffers="attn_mask",
        encode=lambda encoder, image, snr_db: (
            (outputs := encoder(image, snr_db[0], channels, MODEL))[0], outputs[1][:, 0]
        ),
        decode=lambda decoder, tokens, snr_db: decoder(tokens, snr_db[0], MODEL),
        forward=lambda net, image, snr_db: net(image, snr_db.item(), channels)[0],
        tile=tile, snr_db=(1, 13), channels=channels, channel_axis=-1,
        side_information=("mask", "amplitude"),
    )  # fmt: skip
