"""The saved state of a run, and the checks that a resumed run has the same inputs."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from edgejscc.errors import InputError
from edgejscc.files import compute_file_digest
from edgejscc.models.base import PAIR_ID_VERSION, Codec
from edgejscc.models.checkpoint import read_tensors, save_checkpoint, write_tensors
from edgejscc.output_guard import OutputGuard
from edgejscc.training.settings import IMPLICIT_IDENTITY, RunSettings

STATE_FILE, WEIGHTS_FILE = "state.safetensors", "weights.safetensors"
OPTIMIZER_PREFIX = "optimiser."


def _hash_file(path: Path) -> str:
    """Return the file's digest. Raise `InputError` if it is unreadable."""
    try:
        return compute_file_digest(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _hash_samples(samples: Iterable[tuple[Path, Any]]) -> str:
    """Return the SHA-256 of (image file, JSON label) pairs. Paths and order do not affect it."""
    paths, labels = zip(*samples, strict=True)
    with ThreadPoolExecutor() as executor:
        entries = sorted(map(json.dumps, zip(executor.map(_hash_file, paths), labels, strict=True)))
    return hashlib.sha256("\n".join(entries).encode()).hexdigest()


class RunDirectory:
    """The directory `settings.output`. Inputs are compared by content, so they may be moved.

    Attributes:
        saved_identity: The saved run's settings by stored key. It is empty for a new run.
        initial_step: The number of steps of the saved run, or 0 for a new run.
        initial_seconds: The duration of those steps.
        pair_id_version: That of the saved run, or the current version for a new run.

    Raises:
        InputError: If the saved run has other settings or initial weights, or if saving would
            overwrite an input.
    """

    def __init__(self, settings: RunSettings) -> None:
        self.path = settings.output
        is_resuming = (self.path / STATE_FILE).exists() and not settings.force
        weight_files = settings.get_weight_files()
        guard = OutputGuard(weight_files.values(), force=settings.force or is_resuming)
        for name in (STATE_FILE, WEIGHTS_FILE):
            guard.check_target(self.path / name)
        self._saved_state: dict[str, Tensor] = {}
        metadata: dict[str, Any] = {"step": 0, "seconds": 0.0, "pair_id_version": PAIR_ID_VERSION}
        self.saved_identity: dict[str, Any] = {}
        if is_resuming:
            self._saved_state, metadata = read_tensors(self.path / STATE_FILE)
            self.saved_identity = IMPLICIT_IDENTITY | metadata.get("settings", {})
        self.settings = settings.resolve_defaults(self.saved_identity)
        if is_resuming:
            self._check_values(self.saved_identity, self.settings.get_identity())
        self.initial_step: int = metadata["step"]
        self.initial_seconds: float = metadata["seconds"]
        self.pair_id_version: int = metadata.get("pair_id_version", 1)
        # The SHA-256 of each input, by name. Runs saved by 0.4.0 and earlier have none.
        self._saved_digests: dict[str, str] = metadata.get("digests", {})
        self._digests: dict[str, str] = {}
        for name, path in weight_files.items():
            # An image codec resumes without its initial weights, so they may have been deleted.
            if path.is_file():
                self._check_digest(name, _hash_file(path), f"other weights than those in {path}")

    def check_data(self, samples: Iterable[tuple[Path, Any]], config: dict[str, Any]) -> None:
        """Raise `InputError` if the saved run was trained on other data.

        Args:
            samples: Each training file, with its label as a JSON value.
            config: The configuration fields that are derived from the data. They are compared
                with those of the saved weights, which also works for a run without digests.
        """
        if config and self._saved_state and (self.path / WEIGHTS_FILE).exists():
            saved_config = read_tensors(self.path / WEIGHTS_FILE)[1].get("config", {})
            self._check_values(saved_config, config)
        difference = f"other images or labels than those in {self.settings.data}"
        self._check_digest("data", _hash_samples(samples), difference)

    def restore_state(self, state: dict[str, Tensor]) -> None:
        """Overwrite the tensors of `state` in place with the saved ones, if there are any."""
        saved_state, self._saved_state = self._saved_state, {}
        if not saved_state:
            return
        _migrate_optimizer_state(saved_state, state)
        for key, tensor in state.items():
            if key not in saved_state or saved_state[key].shape != tensor.shape:
                raise self._make_mismatch_error(f"no tensor {key} of shape {list(tensor.shape)}")
            tensor.copy_(saved_state[key])

    def save_state(self, model: Codec, state: dict[str, Tensor], step: int, seconds: float) -> None:
        """Write `state` for resuming and the weights of `model` for export, each atomically."""
        # Record the current digests only if a step has used those inputs.
        has_used_inputs = step > self.initial_step
        metadata = {
            "settings": self.settings.get_identity(),
            "digests": self._saved_digests | (self._digests if has_used_inputs else {}),
            "step": step,
            "seconds": seconds,
            "pair_id_version": self.pair_id_version,
        }
        write_tensors(self.path / STATE_FILE, state, metadata)
        save_checkpoint(model, self.path / WEIGHTS_FILE)

    def _check_values(self, saved: dict[str, Any], current: dict[str, Any]) -> None:
        # The JSON round trip converts tuples to lists, as saving does.
        for name, value in json.loads(json.dumps(current)).items():
            if saved.get(name) != value:
                raise self._make_mismatch_error(
                    f"{name} {saved.get(name)!s:.200}, not {value!s:.200}"
                )

    def _check_digest(self, name: str, digest: str, difference: str) -> None:
        if self._saved_digests.get(name, digest) != digest:
            raise self._make_mismatch_error(difference)
        self._digests[name] = digest

    def _make_mismatch_error(self, difference: str) -> InputError:
        return InputError(
            f"{self.path} holds a run with {difference}. Use its settings and inputs to resume it, "
            "choose another directory with `output`, or pass `force` to replace it."
        )


def _migrate_optimizer_state(saved_state: dict[str, Tensor], state: dict[str, Tensor]) -> None:
    """Reset the moments whose shapes changed because runs up to 0.2.0 learned more INT8 scales."""
    if any(key.endswith(".log_scale") for key in saved_state.keys() - state.keys()):
        for key, tensor in state.items():
            if key.startswith(OPTIMIZER_PREFIX) and saved_state[key].shape != tensor.shape:
                saved_state[key] = torch.zeros_like(tensor)
