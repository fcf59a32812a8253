import dataclasses
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from edgejscc import InputError, models
from edgejscc.models.checkpoint import read_tensors, write_tensors
from edgejscc.training.settings import ReconstructionSettings
from edgejscc.workflows.train import train

TINY_CONFIG = {"encoder": [96, 32, 1], "decoder": [96, 32, 1]}


class Interrupted(Exception):
    pass


@pytest.fixture
def settings(photo_directory, tmp_path):
    small = {"crops": (32, 48), "batch_pixels": 4608, "device": "cpu"}
    return ReconstructionSettings(
        "starjscc-edge",
        photo_directory,
        tmp_path / "run",
        12,
        from_scratch=True,
        config=TINY_CONFIG,
        **small,
    )


def read_weights(directory):
    return load_file(directory / "weights.safetensors")


def test_training_improves_validation_psnr(settings):
    reports = []
    train(dataclasses.replace(settings, steps=1, output=settings.output / "start"), reports.append)
    train(dataclasses.replace(settings, steps=250, learning_rate=4e-3), reports.append)
    assert reports[-1].scores["dB (1/6, 1 dB)"] > reports[0].scores["dB (1/6, 1 dB)"] + 1


@pytest.mark.parametrize("qat", [False, True])
def test_interrupted_run_resumes_bit_exactly(settings, tmp_path, qat):
    settings = dataclasses.replace(settings, qat=qat)
    train(settings)

    def interrupt(report):
        if report.step == 5:
            raise Interrupted

    interrupted = dataclasses.replace(settings, output=tmp_path / "interrupted", save_seconds=0)
    with pytest.raises(Interrupted):
        train(interrupted, interrupt)
    train(interrupted)
    torch.testing.assert_close(
        read_weights(interrupted.output), read_weights(settings.output), rtol=0, atol=0
    )
    model = models.load("starjscc-edge", interrupted.output / "weights.safetensors")
    assert bool(model.provenance.int8_scales) == qat


def test_qat_equalizes_channels_only_once(settings, tmp_path):
    def measure_max_change(start, name):
        changed = {"checkpoint": start / "weights.safetensors", "from_scratch": False, "config": {}}
        train(dataclasses.replace(settings, **changed, steps=1, qat=True, output=tmp_path / name))
        after = read_weights(tmp_path / name)
        return max((after[key] - value).abs().max() for key, value in read_weights(start).items())

    train(dataclasses.replace(settings, steps=1))
    assert measure_max_change(settings.output, "first") > 0.5
    assert measure_max_change(tmp_path / "first", "second") < 0.05


def test_train_rejects_run_with_other_seed(settings):
    train(dataclasses.replace(settings, steps=1))
    with pytest.raises(InputError, match="seed 0, not 1"):
        train(dataclasses.replace(settings, seed=1))


def test_run_without_stored_fractions_resumes_without_mismatch_or_synthetic_images(
    settings, tmp_path
):
    plain = dataclasses.replace(settings, steps=4, mismatch_fraction=0, synthetic_fraction=0)
    train(plain)

    def interrupt(report):
        raise Interrupted

    output_directory = tmp_path / "released"
    with pytest.raises(Interrupted):
        train(dataclasses.replace(plain, output=output_directory, save_seconds=0), interrupt)
    state, metadata = read_tensors(output_directory / "state.safetensors")
    for key in ("loss", "channel", "mismatch fraction", "synthetic fraction"):
        del metadata["settings"][key]
    write_tensors(output_directory / "state.safetensors", state, metadata)
    defaults = dataclasses.replace(settings, steps=4, output=output_directory)
    with pytest.raises(InputError, match="channel awgn, not rayleigh"):
        train(dataclasses.replace(defaults, channel="rayleigh"))
    for _ in range(2):
        train(defaults)
    torch.testing.assert_close(
        read_weights(output_directory), read_weights(plain.output), rtol=0, atol=0
    )


def test_command_fine_tunes_shipped_weights_within_time_budget(cli, photo_directory, tmp_path):
    small = ("--crops", 32, "--batch-pixels", 2048)
    outcome = cli("train", photo_directory, "--minutes", 0.005, *small, "-o", tmp_path)
    assert outcome.code == 0
    assert "100%" in outcome.out
    shipped, tuned = models.load("starjscc-edge").state_dict(), read_weights(tmp_path)
    change = max(float((tuned[key] - shipped[key]).abs().max()) for key in shipped)
    assert 0 < change < 0.01


def test_distributed_training_averages_gradients(settings, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1", "-m", "edgejscc"]
    options = [
        "--steps=12",
        "--crops=32,48",
        "--batch-pixels=4608",
        "--from-scratch",
        "--device=cpu",
    ]
    options += [f"--set={key}={value}" for key, value in TINY_CONFIG.items()]
    outcome = subprocess.run(
        [*launcher, "train", settings.data, *options, "-o", tmp_path / "two"],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert outcome.returncode == 0, outcome.stderr
    assert outcome.stdout.count("Wrote") == 1
    train(settings)
    # Rank 0 samples the same batches in both runs, so any difference is from rank 1's gradients.
    single_process, two_processes = read_weights(settings.output), read_weights(tmp_path / "two")
    assert (
        1e-5
        < max(
            float((single_process[key] - two_processes[key]).abs().max()) for key in single_process
        )
        < 0.01
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "budget"),
        (["--steps", 1, "--crops", 30], "multiples of 8"),
        (["--steps", 1, "--model", "starjscc-adaptive", "--crops", 40], "multiples of 32"),
        (["--steps", 1, "--loss", "lpips"], "mse, ms-ssim"),
        (["--steps", 1, "--channel", "rayleigh,loss=5%"], "setting 'loss'"),
        (["--steps", 1, "--mismatch-fraction", 2], "--mismatch-fraction must be 0 to 1"),
        (["--steps", 1, "--synthetic-fraction", "nan"], "--synthetic-fraction must be 0 to 1"),
        (["--steps", 1, "--model=starjscc", "--from-scratch", "--set=block=x"], "star, mobilenet"),
        (["--steps", 1, "--model", "nope"], "no model 'nope'"),
        (["--steps", 1, "--from-scratch", "--set", "depth=3"], "no setting 'depth'"),
    ],
)
def test_command_rejects_invalid_settings(cli, photo_directory, tmp_path, options, message):
    outcome = cli("train", photo_directory, *options, "-o", tmp_path / "run")
    assert outcome.code == 2
    assert message in outcome.err
    assert not (tmp_path / "run").exists()
