"""The `train` command."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from edgejscc.cli import console
from edgejscc.cli.link_options import WhiteLevelOption
from edgejscc.cli.options import parse_numbers
from edgejscc.errors import InputError


def _parse_config(pairs: list[str]) -> dict[str, Any]:
    config = {}
    for pair in pairs:
        key, _, text = pair.partition("=")
        try:
            config[key] = json.loads(text)
        except ValueError:
            if not (text.isidentifier() and text.islower()):
                raise InputError(f"--set {pair} is not NAME=JSON, such as bands=13.") from None
            config[key] = text
    return config


def _make_codec_option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Image codecs")


def _make_task_option(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Task models")


def command(
    data: Annotated[
        Path,
        typer.Argument(metavar="DATA", help="A directory of images, labeled for a task model."),
    ],
    model: Annotated[
        str,
        typer.Option(help="A shipped model, such as starjscc-adaptive, or cam (a new task model)."),
    ] = "starjscc-edge",
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="The run's directory, resumed if it exists. [default: runs/NAME]"
        ),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="The budget in training time.")] = None,
    steps: Annotated[int | None, typer.Option(help="The budget in steps.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(help="Weights to start from. [default: the shipped ones]")
    ] = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Start untrained.")] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="NAME=JSON",
            help="Change the architecture. A lowercase word needs no quotes.",
        ),
    ] = None,
    validation: Annotated[
        Path | None, typer.Option(help="Validation images. [default: a tenth of DATA]")
    ] = None,
    white_level: WhiteLevelOption = None,
    lr: Annotated[float | None, typer.Option(help="The peak learning rate.")] = None,
    weight_decay: Annotated[
        float | None, typer.Option(min=0, max=1, help="[default: 0.01, or 0.05 for a task model]")
    ] = None,
    crops: Annotated[
        str | None, _make_codec_option(help="Crop sizes, alternated by step. [default: 128,192]")
    ] = None,
    batch_pixels: Annotated[
        int | None, _make_codec_option(help="Pixels in a batch, per process. [default: 65536]")
    ] = None,
    qat: Annotated[bool, _make_codec_option("--qat", help="Simulate INT8 in training.")] = False,
    compile: Annotated[bool, _make_codec_option("--compile", help="Use torch.compile.")] = False,
    loss: Annotated[str | None, _make_codec_option(help="mse or ms-ssim. [default: mse]")] = None,
    channel: Annotated[
        str | None,
        _make_codec_option(help="awgn, or fading such as rayleigh,block=256. [default: awgn]"),
    ] = None,
    mismatch_fraction: Annotated[
        float | None,
        _make_codec_option(help="Crops whose SNR is not the assumed one. [default: 0.22]"),
    ] = None,
    synthetic_fraction: Annotated[
        float | None, _make_codec_option(help="Crops from generated images. [default: 0.05]")
    ] = None,
    task: Annotated[str | None, _make_task_option(help="cls, hbb or obb. [default: cls]")] = None,
    backbone: Annotated[
        str | None, _make_task_option(help="A timm model, or internimage_t, _s, _b, _l or _xl.")
    ] = None,
    backbone_weights: Annotated[
        Path | None, _make_task_option(help="The backbone's checkpoint. [default: from its hub]")
    ] = None,
    fine_tune: Annotated[
        bool, _make_task_option("--fine-tune", help="Train the backbone too.")
    ] = False,
    epochs: Annotated[
        float | None, _make_task_option(help="The budget in passes over DATA.")
    ] = None,
    batch: Annotated[int | None, _make_task_option(help="Images in a batch, per process.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    save_seconds: Annotated[float, typer.Option(min=0, help="Time between saves.")] = 60,
    force: Annotated[
        bool, typer.Option("--force", help="Replace the run in --output instead of resuming it.")
    ] = False,
) -> None:
    """Train or fine-tune a model. The same command resumes a run that was stopped."""
    from edgejscc.training.run_directory import WEIGHTS_FILE
    from edgejscc.training.trainer import TrainingProgress
    from edgejscc.workflows.train import make_settings, train

    settings = make_settings(
        model,
        data,
        output or Path("runs", model),
        steps=steps,
        minutes=minutes,
        checkpoint=checkpoint,
        from_scratch=from_scratch,
        config=_parse_config(assignments or []),
        validation=validation,
        white_level=white_level,
        learning_rate=lr,
        weight_decay=weight_decay,
        device=device,
        seed=seed,
        save_seconds=save_seconds,
        force=force,
        crops=None if crops is None else tuple(map(int, parse_numbers(crops))),
        batch_pixels=batch_pixels,
        qat=qat,
        compile=compile,
        loss=loss,
        channel=channel,
        mismatch_fraction=mismatch_fraction,
        synthetic_fraction=synthetic_fraction,
        task=task,
        backbone=backbone,
        backbone_weights=backbone_weights,
        fine_tune=fine_tune,
        epochs=epochs,
        batch=batch,
    )
    print_line = functools.partial(print, flush=True)

    def print_report(report: TrainingProgress) -> None:
        print_line(report.format_line())
        if report.progress >= 1 and report.step == report.initial_step:
            print_line(
                f"Trained no step: the run in {settings.output} had already used this budget. "
                "Raise the budget to continue it, or start another run with -o."
            )
        elif report.progress >= 1:
            print_line(f"Wrote {settings.output / WEIGHTS_FILE}")

    with console.show_progress(print_line):
        train(settings, print_report)
