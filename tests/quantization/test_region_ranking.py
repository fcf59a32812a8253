"""The order in which regions enter an INT8 configuration."""

from edgejscc.quantization.search import rank_regions


def test_encoder_regions_lead_until_they_use_their_share_of_the_drop():
    drops = {"decoder.a": 0.001, "decoder.b": 0.2, "encoder.a": 0.03, "encoder.b": 0.04}
    fractions = {"decoder.a": 0.5, "decoder.b": 0.5, "encoder.a": 0.1, "encoder.b": 0.9}
    ranked = rank_regions(drops, fractions, {"encoder.a", "encoder.b"}, max_encoder_drop=0.05)
    assert ranked == ["encoder.b", "decoder.a", "encoder.a", "decoder.b"]
