"""Find the SNR at which each 5G LDPC and QAM scheme becomes error-free, by simulation in Sionna.

    pip install sionna-no-rt
    python bench/ldpc_thresholds.py -o edgejscc/evaluation/baselines/ldpc.json

All schemes take about four minutes on one core. `edgejscc eval` reads the table.
"""

from __future__ import annotations

import argparse
import math
from fractions import Fraction

import sionna.phy
import torch
from sionna.phy.fec.ldpc import LDPC5GDecoder, LDPC5GEncoder
from sionna.phy.mapping import Demapper, Mapper

from edgejscc.rate import compute_noise_power
from edgejscc.tables import write_json

# Bits per symbol, and code rates. Sionna has no rate under 1/5.
SCHEMES = {
    2: "1/5 1/4 1/3 2/5 1/2 3/5 2/3",
    4: "3/8 7/16 1/2 9/16 5/8 2/3 3/4",
    6: "13/24 7/12 2/3 3/4 5/6",
    8: "2/3 3/4 5/6 11/12",
}
CODED_BITS = 6000
ITERATIONS, ITERATIONS_BETWEEN_CHECKS = 50, 5
BATCH_SIZE = 5


class LdpcLink:
    def __init__(self, bits_per_symbol: int, rate: Fraction) -> None:
        self.encoder = LDPC5GEncoder(int(rate * CODED_BITS), CODED_BITS, bits_per_symbol)
        self.mapper = Mapper("qam", bits_per_symbol)
        self.demapper = Demapper("app", "qam", bits_per_symbol)
        self.decoder = LDPC5GDecoder(
            self.encoder, "boxplus", num_iter=ITERATIONS_BETWEEN_CHECKS, return_state=True
        )

    def count_block_errors(self, snr_db: float) -> int:
        """Return the errors in one batch of random blocks. Each stops iterating once correct."""
        bits = torch.randint(2, (BATCH_SIZE, self.encoder.k)).float()
        sent = self.mapper(self.encoder(bits))
        noise = compute_noise_power(snr_db)
        llrs = self.demapper(sent + math.sqrt(noise) * torch.randn_like(sent), torch.tensor(noise))
        messages = None
        for _ in range(ITERATIONS // ITERATIONS_BETWEEN_CHECKS):
            decided, messages = self.decoder(llrs, msg_v2c=messages)
            is_incorrect = (decided != bits).any(dim=1)
            if not is_incorrect.any():
                return 0
            bits, llrs, messages = bits[is_incorrect], llrs[is_incorrect], messages[is_incorrect]
        return len(bits)


def find_threshold_db(bits_per_symbol: int, rate: Fraction, block_count: int) -> float:
    """Raise the SNR from 0.7 dB over the Shannon limit until `block_count` blocks all decode."""
    torch.manual_seed(0)
    link = LdpcLink(bits_per_symbol, rate)
    snr_tenths_db = math.ceil(100 * math.log10(2 ** (bits_per_symbol * rate) - 1)) + 7
    error_free_count = 0
    while error_free_count < block_count:
        error_count = link.count_block_errors(snr_tenths_db / 10)
        error_free_count = 0 if error_count else error_free_count + BATCH_SIZE
        # Where every block fails, the threshold is at least 0.3 dB higher.
        snr_tenths_db += 3 if error_count == BATCH_SIZE else min(error_count, 1)
    return snr_tenths_db / 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--blocks", type=int, default=100)
    parser.add_argument("--only", nargs=2, metavar=("BITS", "RATE"), help="such as: 4 1/2")
    arguments = parser.parse_args()
    schemes = {int(arguments.only[0]): arguments.only[1]} if arguments.only else SCHEMES
    torch.set_grad_enabled(False)
    rows = []
    for bits, rates in schemes.items():
        for rate in rates.split():
            snr_db = find_threshold_db(bits, Fraction(rate), arguments.blocks)
            rows.append({"bits_per_symbol": bits, "code_rate": rate, "threshold_db": snr_db})
            print(f"{2**bits}-QAM {rate}: {snr_db} dB", flush=True)
    method = (
        f"Sionna {sionna.__version__}: 5G NR LDPC, {CODED_BITS} coded bits a block, Gray QAM, "
        f"AWGN, exact demapping, up to {ITERATIONS} iterations of belief propagation. The "
        f"threshold is the first SNR, rising in steps of 0.1 dB, at which {arguments.blocks} "
        "blocks in a row had no error."
    )
    write_json(arguments.output, {"method": method, "schemes": rows})


if __name__ == "__main__":
    main()
