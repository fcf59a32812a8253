"""MambaJSCC, as configured for DIV2K. PYTHONPATH: a checkout of Wireless3C-SJTU/MambaJSCC."""

from pathlib import Path
from types import SimpleNamespace

from configs import config as configs
from models.network import Mamba_decoder, Mamba_encoder

from edgejscc.models.adapters import Adapter, load_weights


def build(encoder_weights=None, decoder_weights=None, size=256, overrides=()) -> Adapter:
    root = Path(configs.__file__).parent
    vssm, train = (root / name / "vssm_tiny_DIV2K.yaml" for name in ("vssm", "train"))
    config = configs.get_config(SimpleNamespace(model_config_path=vssm, train_config_path=train))
    config.merge_from_list(["DATA.IMG_SIZE", size, *overrides])
    encoder, decoder = Mamba_encoder(config), Mamba_decoder(config)
    if trained := bool(encoder_weights or decoder_weights):
        load_weights(encoder, encoder_weights)
        load_weights(decoder, decoder_weights)
    return Adapter(
        encoder=encoder, decoder=decoder, trained=trained,
        encode=lambda encoder, image, snr_db: encoder(image, snr_db[0]),
        decode=lambda decoder, code, snr_db: decoder(code, snr_db[0]),
        tile=(size, size), snr_db=(1, 20), side_information="amplitude",
    )  # fmt: skip
