"""Train the two shipped classifiers from their backbones. `export/ship.py` converts the results.

python export/eurosat.py EUROSAT_TRAIN_DIRECTORY RUNS_DIRECTORY [MAX_STEPS]
"""

import logging
import sys
from pathlib import Path

from edgejscc.training.settings import SupervisedSettings
from edgejscc.workflows.train import train

# Steps of 64 images, and the peak learning rate. The registry has each model's architecture.
RECIPES = {"cam-eurosat": (1926, 3e-3), "cam-eurosat-edge": (1615, 6e-3)}


def main(data: str, runs: str, max_steps: str | None = None) -> None:
    for name, (steps, learning_rate) in RECIPES.items():
        steps = min(steps, int(max_steps or steps))
        settings = SupervisedSettings(
            name,
            Path(data),
            Path(runs, name),
            steps,
            from_scratch=True,
            learning_rate=learning_rate,
        )
        train(settings, lambda report: print(report.format_line(), flush=True))


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edgejscc").setLevel(logging.INFO)
    main(*sys.argv[1:])
