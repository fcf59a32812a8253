"""Classification data sets: a directory with one subdirectory of images for each class."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from edgejscc.errors import InputError
from edgejscc.imaging.io import list_images

# Files and directories that archivers, notebooks and file servers create.
IGNORED_PREFIXES = (".", "__MACOSX", "__pycache__", "@eaDir")
SPLIT_NAME = re.compile(r"(train|training|trainval|val|valid|validation|test|testing)\d*", re.I)


class LabeledImage(NamedTuple):
    """An image file and its class index."""

    path: Path
    label: int


def normalize_name(name: str) -> str:
    """Return a key that is independent of letter case and Unicode normalization form."""
    return unicodedata.normalize("NFC", name).casefold()


def format_class_list(names: Sequence[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` for a message."""
    return ", ".join([*names[:max_count], "..."] if len(names) > max_count else names)


def build_class_index(classes: Sequence[str]) -> dict[str, int]:
    """Map each normalized class name to its index."""
    return {normalize_name(name): index for index, name in enumerate(classes)}


def find_label(path: Path, index: dict[str, int]) -> int | None:
    """Return the class index of the nearest parent directory of `path` that is in `index`."""
    names = (normalize_name(directory.name) for directory in path.parents)
    return next((index[name] for name in names if name in index), None)


def _list_class_directories(data: Path) -> list[Path]:
    if not data.is_dir():
        raise InputError(
            f"{data} is not a directory. Pass one with a directory of images for each class."
        )
    paths = [p for p in data.iterdir() if p.is_dir() and not p.name.startswith(IGNORED_PREFIXES)]
    if not paths:
        raise InputError(
            f"{data} has no class directories. Sort its images into one for each class."
        )
    return sorted(paths, key=lambda directory: normalize_name(directory.name))


def read_classes(data: Path) -> tuple[str, ...]:
    """Return the names of the class directories in `data`, in alphabetical order."""
    names = tuple(
        unicodedata.normalize("NFC", directory.name) for directory in _list_class_directories(data)
    )
    index = build_class_index(names)
    if len(index) < max(2, len(names)):
        raise InputError(
            f"{data} needs two or more class directories whose names differ by more than their "
            f"case, and has {format_class_list(names, 5)}."
        )
    if all(map(SPLIT_NAME.fullmatch, names)):
        raise InputError(f"{data} holds splits, not classes. Pass one, such as {data / names[0]}.")
    return names


def list_labeled_images(data: Path, classes: Sequence[str]) -> list[LabeledImage]:
    """Return each image under `data` with its index in `classes`, which match in any case."""
    index, images = build_class_index(classes), []
    for directory in _list_class_directories(data):
        if normalize_name(directory.name) not in index:
            raise InputError(
                f"The directory {directory} is named after none of the model's classes: "
                f"{format_class_list(classes)}. Rename it, or move it away."
            )
        if not (files := list_images(directory)):
            raise InputError(
                f"The class directory {directory} holds no images. Add some, or remove it."
            )
        images += [LabeledImage(path, index[normalize_name(directory.name)]) for path in files]
    return images


def find_skipped_files(data: Path, images: Iterable[Path]) -> list[str]:
    """Return a note on the files under `data` that are not among `images`, if there are any."""
    directories = _list_class_directories(data)
    paths = {*data.iterdir(), *(path for directory in directories for path in directory.rglob("*"))}
    skipped = sorted(
        path
        for path in paths.difference(images)
        if path.is_file()
        and not any(p.startswith(IGNORED_PREFIXES) for p in path.relative_to(data).parts)
    )
    if not skipped:
        return []
    names = format_class_list([str(path.relative_to(data)) for path in skipped], 3)
    noun = "file" if len(skipped) == 1 else "files"
    return [f"Skipped {len(skipped)} {noun} in {data} (not an image in a class directory): {names}"]
