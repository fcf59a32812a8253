"""Evaluates bundles and digital baselines on a data set, over a grid of SNRs and CBRs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from edgejscc.bundle.reader import Bundle, open_bundle
from edgejscc.enums import TaskType
from edgejscc.errors import InputError, emit_warnings
from edgejscc.evaluation import image_scores, rates, summary, systems
from edgejscc.evaluation.baselines.system import BASELINE_NOTES, DigitalSystem
from edgejscc.evaluation.config import EvaluationConfig
from edgejscc.evaluation.evaluator import subsample_evenly
from edgejscc.evaluation.outputs import Evaluation, Outputs
from edgejscc.evaluation.recorder import ImageRecorder
from edgejscc.imaging.rasters import SourceImage
from edgejscc.link.channels import Channel
from edgejscc.link.simulate import uses_link
from edgejscc.rate import Ratio, parse_cbr
from edgejscc.runtime.encoder import Encoder
from edgejscc.runtime.execution import ExecutionOptions
from edgejscc.runtime.sources import read_source
from edgejscc.tables import Column, Table
from edgejscc.tasks.base import DatasetItem, Task
from edgejscc.tasks.registry import create_task
from edgejscc.workflows.inspect import make_cost_table

MAX_SOURCE_NOTES = 4


@dataclass(frozen=True)
class Options:
    """The options of `evaluate`. Empty SNRs and CBRs select the model's defaults.

    Attributes:
        snrs_db: The channel's SNRs.
        cbrs: The rates in complex symbols per source value, such as "1/6". Each bundle runs at
            those that it supports. One that supports none adds its own rate.
        assumed_snrs_db: Each adds a sweep in which the transmitter assumes that SNR.
        blind_decoder: Whether the decoder assumes it too, instead of getting the channel's.
        draws: The number of noise realizations for each image and operating point.
        seed: The root of all noise seeds.
        channel: The impairments besides noise.
        link: Whether to use the link layer. By default, every channel but AWGN does.
        engines: Each bundle runs with each of these, as a separate system.
        baselines: The image codecs of digital systems to add: "hevc" or "jpeg".
        via: An image codec's bundle. The task model also runs on the images that it decodes.
        via_cbrs: That codec's rates. The default is `cbrs`, clamped to its range.
        limit: The maximum number of images, evenly spaced over the data set.
        white_level: The sample value that the model sees as 1.
        bands: The bands of each file to use.
        outputs: The files to write.
        lpips: Whether to compute LPIPS, which needs the `lpips` extra.
        free_side_information: Whether the symbol counts exclude side information.
    """

    snrs_db: Sequence[float] = ()
    cbrs: Sequence[Ratio] = ()
    assumed_snrs_db: Sequence[float] = ()
    blind_decoder: bool = False
    draws: int = 3
    seed: int = 0
    channel: Channel = field(default_factory=Channel)
    link: bool | None = None
    engines: Sequence[ExecutionOptions] = (ExecutionOptions(),)
    baselines: Sequence[str] = ()
    via: Path | None = None
    via_cbrs: Sequence[Ratio] = ()
    limit: int | None = None
    white_level: int | None = None
    bands: Sequence[int] | None = None
    outputs: Outputs = field(default_factory=Outputs)
    lpips: bool = False
    free_side_information: bool = False


def evaluate(
    bundles: Sequence[Bundle | str | Path], data: str | Path, options: Options | None = None
) -> Evaluation:
    """Measure each system at each operating point, and write the files in `options.outputs`.

    Lost frames, clamped SNRs and altered or skipped files are reported as `EdgeJsccWarning`s.

    Args:
        bundles: Models with the same task and bands. Differences are relative to the first.
        data: An image, a directory of images, or a labeled data set for a task model.
        options: The grid, the channel, the further systems and the outputs.

    Raises:
        InputError: For an invalid option, output path or image, before any image is encoded.
    """
    options, data = options or Options(), Path(data)
    models = _open_comparable_bundles(bundles)
    manifest = models[0].manifest
    task = create_task(manifest)
    metric_columns = _select_metric_columns(task, options)
    config = _make_config(task, options)
    dataset, dataset_notes = task.list_dataset(data)
    inputs = [
        data,
        options.via,
        *(model.path for model in models),
        *(item.path for item in dataset),
    ]
    if options.outputs.files:
        inputs += task.list_dataset_files(data)
    options.outputs.validate(inputs, metric_columns)
    image_directory = options.outputs.image_directory
    if image_directory and image_directory.resolve().is_relative_to(data.resolve()):
        raise InputError(f"Cannot save images to {image_directory}: it is inside the data set.")
    items = subsample_evenly(dataset, options.limit)

    if options.baselines and manifest.output != TaskType.RECONSTRUCTION:
        raise InputError("`baselines` is for image codecs. Compare a task model with `via`.")
    source_notes: dict[str, None] = {}

    def read_image(path: Path) -> SourceImage:
        source = read_source(path, manifest, options.white_level, options.bands)
        if len(source_notes) < MAX_SOURCE_NOTES:
            source_notes.update(dict.fromkeys(f"In some images: {note}" for note in source.notes))
        return source

    config, cbrs_by_bundle = _select_rates(models, task, items, read_image, config, options)
    if options.lpips:
        config = replace(config, image_scorer=image_scores.create_lpips_scorer())
    baselines = [DigitalSystem(codec, config) for codec in dict.fromkeys(options.baselines)]
    jscc_systems = _create_jscc_systems(models, config, cbrs_by_bundle, options)
    all_systems: list[systems.System] = [*jscc_systems, *baselines]
    recorder = _create_recorder(data, items, options.outputs)
    for system in all_systems:
        system.recorder = recorder
    render_thumbnail = task.render_thumbnail if options.outputs.html else None
    galleries = systems.evaluate_systems(all_systems, items, read_image, config, render_thumbnail)

    warning_notes = [note for system in jscc_systems for note in system.get_warnings()]
    warning_notes += [*source_notes, *dataset_notes]
    notes = [*_make_method_notes(config, jscc_systems, bool(baselines)), *warning_notes]
    measurements = [measurement for system in all_systems for measurement in system.measurements]
    rows = summary.summarize_measurements(measurements, metric_columns, config.channel)
    steps = [measurement for system in baselines for measurement in system.step_measurements]
    step_rows = summary.summarize_measurements(steps, metric_columns, config.channel)
    costs = systems.make_cost_summary(jscc_systems)
    manifests = [system.encoder.manifest for system in jscc_systems]
    labels = " and ".join(dict.fromkeys(manifest.label for manifest in manifests))
    title, columns = f"{labels} on {data.resolve().name}", summary.make_columns(metric_columns)
    evaluation = Evaluation(
        description=_describe_settings(data, len(items), config),
        settings=_make_settings_record(data, len(items), config, options),
        metric_columns=metric_columns,
        table=Table(title, columns, rows, list(dict.fromkeys(notes))),
        systems=systems.make_system_table(jscc_systems),
        costs=list({model.pair_id: make_cost_table(model) for model in manifests}.values()),
        extras=task.build_extras({(m.system_name, m.point): m.metrics for m in measurements}),
        galleries=galleries,
        comparison=summary.make_comparison_table(rows, metric_columns[0], costs),
        per_image=recorder.make_table(metric_columns),
        step_rows=[row | {summary.STEP_KEY: True} for row in step_rows],
    )
    options.outputs.write(evaluation)
    emit_warnings(dict.fromkeys(warning_notes))
    return evaluation


def _open_comparable_bundles(locations: Sequence[Bundle | str | Path]) -> list[Bundle]:
    """Open each distinct bundle, and require a common task and band count."""
    if not locations:
        raise InputError("`bundles` is empty. An evaluation needs at least one bundle.")
    bundles = {bundle.path.resolve(): bundle for bundle in map(open_bundle, locations)}
    first, *others = bundles.values()
    for other in others:
        if len({(bundle.manifest.output, bundle.manifest.bands) for bundle in (first, other)}) > 1:
            raise InputError(
                f"{first.path} and {other.path} differ in their bands or their task. Evaluate "
                "them separately, or put an image codec before a task model with `via`."
            )
    return [first, *others]


def _parse_distinct_cbrs(cbrs: Sequence[Ratio]) -> tuple[Fraction, ...]:
    return tuple(dict.fromkeys(map(parse_cbr, cbrs)))


def _select_metric_columns(task: Task[Any], options: Options) -> tuple[Column, ...]:
    """Return the scores to report. Raise `InputError` for an option that `task` lacks."""
    if image_scores.has_image_metric(task):
        return image_scores.IMAGE_METRICS + ((image_scores.LPIPS,) if options.lpips else ())
    if options.lpips or options.outputs.per_image or options.outputs.image_directory:
        raise InputError("`lpips`, `per_image` and `image_directory` are for image codecs.")
    return task.metric_columns


def _create_recorder(data: Path, items: Sequence[DatasetItem], outputs: Outputs) -> ImageRecorder:
    if not (outputs.per_image or outputs.image_directory):
        return ImageRecorder()
    root = data if data.is_dir() else data.parent
    names = [item.path.relative_to(root) for item in items]
    return ImageRecorder(names, bool(outputs.per_image), outputs.image_directory)


def _select_rates(
    bundles: Sequence[Bundle],
    task: Task[Any],
    items: Sequence[DatasetItem],
    read_image: Callable[[Path], SourceImage],
    config: EvaluationConfig,
    options: Options,
) -> tuple[EvaluationConfig, list[list[Fraction]]]:
    """Return `config` with the CBRs of the grid, and each bundle's CBRs."""
    own_cbrs: list[Fraction | None] = [None] * len(bundles)
    for index, bundle in enumerate(bundles):
        if bundle.manifest.model_info.selects_own_rate:
            encoder = Encoder(bundle, **asdict(next(iter(options.engines), ExecutionOptions())))
            sources = (read_image(item.path) for item in items)
            own_cbrs[index] = rates.measure_own_cbr(
                encoder,
                sources,
                config.snrs_db[len(config.snrs_db) // 2],
                config.free_side_information,
            )
    manifests, requested = [b.manifest for b in bundles], _parse_distinct_cbrs(options.cbrs)
    grid, cbrs_by_bundle = rates.select_cbrs(manifests, own_cbrs, requested, task.default_cbrs)
    return replace(config, cbrs=grid), cbrs_by_bundle


def _make_config(task: Task[Any], options: Options) -> EvaluationConfig:
    """Return the validated configuration. Its `cbrs` are provisional until `_select_rates`."""
    if options.via_cbrs and not options.via:
        raise InputError("`via_cbrs` is the rate of an image codec. Name that codec with `via`.")
    snrs_db = tuple(sorted(set(options.snrs_db))) or task.default_snrs_db
    assumed_snrs_db = tuple(dict.fromkeys(options.assumed_snrs_db))
    return EvaluationConfig(
        snrs_db=snrs_db,
        cbrs=_parse_distinct_cbrs(options.cbrs) or (Fraction(task.manifest.default_cbr),),
        assumed_snrs_db=assumed_snrs_db,
        blind_decoder=options.blind_decoder,
        trial_count=options.draws,
        seed=options.seed,
        channel=options.channel,
        link=options.link,
        free_side_information=options.free_side_information,
    )


def _create_jscc_systems(
    bundles: Sequence[Bundle],
    config: EvaluationConfig,
    cbrs_by_bundle: Sequence[Sequence[Fraction]],
    options: Options,
) -> list[systems.JsccSystem]:
    engines = options.engines or [ExecutionOptions()]
    jscc_systems = systems.create_jscc_systems(bundles, engines, config, cbrs_by_bundle)
    if options.via:
        codec, cbrs = open_bundle(options.via), _parse_distinct_cbrs(options.via_cbrs)
        cascade = systems.create_cascaded_system(codec, jscc_systems[0], engines[0], config, cbrs)
        jscc_systems.append(cascade)
    return jscc_systems


def _make_method_notes(
    config: EvaluationConfig, jscc_systems: Sequence[systems.JsccSystem], has_baselines: bool
) -> list[str]:
    notes = []
    if config.trial_count > 1:
        notes.append("± is a 95 % interval over the noise realizations, for these images.")
    if config.assumed_snrs_db:
        decoder_input = "it too" if config.blind_decoder else "the channel's"
        notes.append(
            "Where an SNR is assumed, the transmitter uses it, "
            f"and the decoder uses {decoder_input}."
        )
    if config.free_side_information:
        notes.append("Side information is free: the symbol counts and achieved CBRs exclude it.")
    for system in jscc_systems:
        if system.encoder.manifest.model_info.selects_own_rate:
            notes.append(f"{system.name} selects its own rate. Its CBR is the mean on this data.")
        notes += [*system.encoder.notes, *system.decoder.notes]
    return [*notes, *BASELINE_NOTES] if has_baselines else notes


def _describe_settings(
    data: Path, image_count: int, config: EvaluationConfig
) -> list[tuple[str, str]]:
    channel = str(config.channel)
    if uses_link(config.channel, config.link):
        channel += ", estimated from pilots, which the symbol counts include"
    elif not config.channel.is_awgn:
        channel += ", known exactly to the receiver"
    if config.channel.symbol_rate:
        channel += f", at {config.channel.symbol_rate:,.0f} symbols per second"
    images = "1 image" if image_count == 1 else f"{image_count} images"
    draws = "1 draw" if config.trial_count == 1 else f"{config.trial_count} draws"
    return [
        ("data", f"{images} from {data}"),
        ("channel", channel),
        ("noise", f"{draws} from seed {config.seed}, the same for every system"),
    ]


def _make_settings_record(
    data: Path, image_count: int, config: EvaluationConfig, options: Options
) -> dict[str, Any]:
    return {
        "data": str(data),
        "images": image_count,
        "channel": config.channel.spec,
        "link": uses_link(config.channel, config.link),
        "symbol_rate": config.channel.symbol_rate,
        "draws": config.trial_count,
        "seed": config.seed,
        "blind_decoder": config.blind_decoder,
        "free_side_information": config.free_side_information,
        "white_level": options.white_level,
        "bands": options.bands,
    }
