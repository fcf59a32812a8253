"""Checks that label files belong to their images: by name, and by the image size they declare."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from edgejscc.errors import InputError
from edgejscc.imaging.rasters import read_image_size
from edgejscc.tasks.detection.labels import Label, read_labels

NameTokens = tuple[str, ...]


def check_image_size(image: Path, labels: Sequence[Label]) -> None:
    """Raise `InputError` if `labels` declare another size than the upright `image` has.

    The coordinates are not converted: tools that resize or rotate an image differ in whether they
    update the size, the coordinates, both or neither.
    """
    if not labels or (declared_size := labels[0].image_size) is None:
        return
    try:
        size = read_image_size(image)
    except InputError:
        return  # reading the pixels reports the cause
    if size != declared_size:
        hint = "Use the image that was labeled, or correct the size and the coordinates."
        if size == declared_size[::-1]:
            hint += " If the labeling tool ignored an EXIF orientation, remove that tag."
        raise InputError(
            f"{labels[0].location} is for an image of {declared_size[0]} x {declared_size[1]} "
            f"pixels, but {image} is {size[0]} x {size[1]}. {hint}"
        )


def _tokenize_stem(path: Path) -> NameTokens:
    """Return the words and numbers of the stem, without case, separators and leading zeros."""
    return tuple(t.lstrip("0") for t in re.findall(r"\d+|[^\W\d_]+", path.stem.casefold()))


def _list_token_runs(tokens: NameTokens) -> list[NameTokens]:
    return [tokens[start:stop] for stop in range(len(tokens) + 1) for start in range(stop)]


def _has_objects(path: Path) -> bool:
    try:
        return bool(read_labels(path))
    except InputError:
        return False


def check_label_names(
    unlabeled_images: Sequence[Path], unmatched_files: Sequence[Path], image_count: int
) -> None:
    """Raise `InputError` if `unmatched_files` are evidently the labels of `unlabeled_images`.

    That is so if one name contains the other, as in `9.jpg` and `009_gt.xml`, or if at least half
    of the `image_count` images are unlabeled and as many label files have no image.
    """
    files = [path for path in unmatched_files if _has_objects(path)]
    by_name = {_tokenize_stem(path): path for path in files}
    by_run = {run: path for name, path in by_name.items() for run in _list_token_runs(name)}
    pairs = []
    for image in unlabeled_images:
        name = _tokenize_stem(image)
        matches = [by_run.get(name), *map(by_name.get, _list_token_runs(name))]
        pairs += [(image, path) for path in matches if path]
    if not pairs and image_count <= 2 * len(unlabeled_images) <= 2 * len(files):
        pairs = [(unlabeled_images[0], files[0])]
    if pairs:
        raise InputError(
            f"{len(unlabeled_images)} of {image_count} images have no label file, such as "
            f"{pairs[0][0]}, and {len(files)} label files have no image, such as {pairs[0][1]}. "
            "Give each label file its image's stem, or remove those without an image."
        )
