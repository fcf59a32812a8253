"""NTSCC without decoder refinement. PYTHONPATH: a checkout of wsxtyrdd/NTSCC_JSAC22."""

from config import config
from net.NTSCC_Hyperior import NTSCC_Hyperprior
from torch import nn

from edgejscc.models.adapters import Adapter


def build(eta=0.2, tile=(512, 768), min_snr_db=7) -> Adapter:
    def encode(encoder, image):
        latent, medians = encoder.ga(image), encoder.entropy_bottleneck._get_medians()
        scales, means = encoder.hs((encoder.ha(latent) - medians).round() + medians).chunk(2, 1)
        likelihoods = NTSCC_Hyperprior.feature_probs_based_Gaussian(None, latent, means, scales)
        code, _, levels = encoder.fe(latent, likelihoods, eta)
        return code, levels.reshape(len(code), *code.shape[2:])

    config.device, config.eta = "cpu", eta
    net = NTSCC_Hyperprior(config)
    net.update_resolution(*tile)
    names = "ga", "ha", "hs", "entropy_bottleneck", "fe"
    return Adapter(
        model=net, encoder=nn.ModuleDict({name: getattr(net, name) for name in names}),
        decoder=nn.ModuleDict({"fd": net.fd, "gs": net.gs}), encode=encode,
        decode=lambda decoder, code, rate_map: decoder.gs(decoder.fd(code, rate_map.flatten())),
        forward=lambda net, image, snr_db: net(image)[-1], tile=tile, snr_db=(min_snr_db, 10),
        rate_levels=config.multiple_rate, ignored_buffers=("attn_mask", "rate_adaption.mask"),
    )  # fmt: skip
