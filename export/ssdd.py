"""Train the two shipped detectors. `export/ship.py` converts the results.

    python export/ssdd.py SSDD/ImageSets/Main/train.txt RUNS_DIRECTORY [MAX_STEPS]

The horizontal detector is initialized from the oriented one, without the orientation outputs.
"""

import dataclasses
import logging
import sys
from pathlib import Path

from edgejscc import models
from edgejscc.models.checkpoint import save_checkpoint
from edgejscc.training.run_directory import WEIGHTS_FILE
from edgejscc.training.settings import SupervisedSettings
from edgejscc.workflows.train import train

ORIENTED, HORIZONTAL = "cam-ssdd-obb", "cam-ssdd-hbb"
# Steps of 8 crops, and the peak learning learning_rate.
RECIPES = {ORIENTED: (2000, 3e-3), HORIZONTAL: (700, 2e-3)}


def write_horizontal_checkpoint(oriented: Path, target: Path) -> None:
    source = models.load(ORIENTED, oriented)
    model = models.build(HORIZONTAL, **dataclasses.asdict(source.config) | {"task": "hbb"})
    state = source.state_dict()
    for stage, offset_count in ("proposer", 6), ("refiner", 5):
        for key in (f"decoder.head.{stage}.offsets.{name}" for name in ("weight", "bias")):
            state[key] = state[key].unflatten(0, (-1, offset_count))[:, :4].flatten(0, 1)
    model.load_state_dict(state)
    save_checkpoint(model, target)


def main(data: str, runs: str, max_steps: str | None = None, **config: object) -> None:
    def train_model(name: str, **start: object) -> None:
        steps, learning_rate = RECIPES[name]
        steps = min(steps, int(max_steps or steps))
        settings = SupervisedSettings(
            name, Path(data), Path(runs, name), steps, learning_rate=learning_rate, **start
        )
        train(settings, lambda report: print(report.format_line(), flush=True))

    train_model(ORIENTED, from_scratch=True, config=config)
    start = Path(runs, "horizontal-start.safetensors")
    write_horizontal_checkpoint(Path(runs, ORIENTED, WEIGHTS_FILE), start)
    train_model(HORIZONTAL, checkpoint=start)


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("edgejscc").setLevel(logging.INFO)
    main(*sys.argv[1:])
