"""Detection data sets: a COCO file, a VOC list of image names, or a directory."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgejscc.errors import InputError
from edgejscc.imaging.io import list_files, list_images
from edgejscc.tasks.classification.dataset import (
    SPLIT_NAME,
    build_class_index,
    format_class_list,
    normalize_name,
)
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.geometry import Floats, Indices
from edgejscc.tasks.detection.labels import Label, read_coco, read_labels, read_text
from edgejscc.tasks.detection.pairing import check_image_size, check_label_names

logger = logging.getLogger(__name__)
LabelsByImage = dict[Path, list[Label]]
NoteHandler = Callable[[str], None]
MIN_AREA = 1e-3


class GroundTruthBoxes(NamedTuple):
    """The N labeled objects of one image.

    Attributes:
        corners: N x 4 x (x, y), in pixels.
        labels: The class indices.
        ignored: True where neither detecting nor missing the object changes a score.
        crowds: True for COCO's crowd regions, which are also ignored.
    """

    corners: Floats
    labels: Indices
    ignored: NDArray[np.bool_]
    crowds: NDArray[np.bool_]

    def select(self, mask: NDArray[np.bool_]) -> GroundTruthBoxes:
        """Return the objects where `mask` is True."""
        return GroundTruthBoxes(*(field[mask] for field in self))  # type: ignore[arg-type]

    def clip_to_image(self, height: int, width: int, oriented: bool) -> GroundTruthBoxes:
        """Return the objects that have an area within a `height` x `width` image.

        They become minimum-area rectangles if `oriented`, or else extents clipped to the image.
        """
        extents = geometry.corners_to_xyxy(self.corners).clip(0, (width, height, width, height))
        corners = clipped = geometry.xyxy_to_corners(extents)
        if oriented:
            corners = geometry.rectangles_to_corners(geometry.corners_to_rectangles(self.corners))
        area = np.minimum(geometry.compute_areas(corners), geometry.compute_areas(clipped))
        return self._replace(corners=corners).select(area >= MIN_AREA)

    def crop(self, left: int, top: int, height: int, width: int) -> GroundTruthBoxes:
        """Return the objects that overlap the window. Those centered outside it are ignored."""
        corners, size = self.corners - (left, top), np.array([width, height])
        is_visible = ((corners.max(axis=1) > 0) & (corners.min(axis=1) < size)).all(axis=1)
        is_center_outside = (np.abs(corners.mean(axis=1) - size / 2) > size / 2).any(axis=1)
        return self._replace(corners=corners, ignored=self.ignored | is_center_outside).select(
            is_visible
        )


def collect_class_names(images: LabelsByImage) -> tuple[str, ...]:
    """Return the class names in alphabetical order, each in its first spelling."""
    names = dict.fromkeys(label.name for labels in images.values() for label in labels)
    spellings = {normalize_name(name): name for name in reversed(names)}
    return tuple(spellings[key] for key in sorted(spellings))


def make_ground_truth(labels: Sequence[Label], classes: Sequence[str]) -> GroundTruthBoxes:
    """Convert `labels` to arrays. Their names must match `classes`, in any letter case."""
    index = build_class_index(classes)
    for label in labels:
        if normalize_name(label.name) not in index:
            raise InputError(
                f"{label.location}: '{label.name[:60]}' is none of the model's classes "
                f"({format_class_list(classes)}). Correct it, or train a model on these labels."
            )
    return GroundTruthBoxes(
        np.array([label.corners for label in labels], np.float64).reshape(-1, 4, 2),
        np.array([index[normalize_name(label.name)] for label in labels], np.intp),
        np.array([label.is_difficult for label in labels], bool),
        np.array([label.is_crowd for label in labels], bool),
    )


def _group_by_stem(files: Iterable[Path]) -> dict[str, list[Path]]:
    groups = defaultdict(list)
    for path in files:
        groups[normalize_name(path.stem)].append(path)
    return groups


def _find_label_files(root: Path) -> dict[str, list[Path]]:
    return _group_by_stem(list_files(root, (".xml", ".txt")))


def _select_nearest(files: Sequence[Path], path: Path) -> list[Path]:
    """Return the `files` with the most directory names in common with `path`, such as a split."""
    common_counts = [len(set(file.parent.parts) & set(path.parent.parts)) for file in files]
    max_count = max(common_counts, default=0)
    return [file for file, count in zip(files, common_counts, strict=True) if count == max_count]


def _are_in_different_splits(first: Path, second: Path) -> bool:
    first_splits = set(filter(SPLIT_NAME.fullmatch, first.parent.parts))
    second_splits = set(filter(SPLIT_NAME.fullmatch, second.parent.parts))
    return bool(first_splits - second_splits and second_splits - first_splits)


def read_matching_labels(images: Sequence[Path], root: Path, oriented: bool) -> LabelsByImage:
    """Return the labels of those `images` that have a file of the same stem under `root`."""
    files, labels_by_image = _find_label_files(root), {}
    for image in images:
        matches = files[normalize_name(image.stem)]
        matches = [path for path in matches if not _are_in_different_splits(path, image)]
        # DIOR has a horizontal and an oriented file for each image.
        if candidates := [read_labels(path) for path in _select_nearest(matches, image)]:
            labels_by_image[image] = max(
                candidates, key=lambda labels: sum(box.is_oriented == oriented for box in labels)
            )
            check_image_size(image, labels_by_image[image])
    return labels_by_image


def _find_listed_images(names: Iterable[str], root: Path, listing: Path) -> list[Path]:
    images, paths = _group_by_stem(list_images(root)), []
    for name in names:
        listed_path = PureWindowsPath(name)
        matches = (
            images[normalize_name(listed_path.name)] or images[normalize_name(listed_path.stem)]
        )
        matches = [path for path in matches if path.name == listed_path.name] or matches
        matches = _select_nearest(matches, Path(listing.stem, *listed_path.parts))
        # SSDD repeats its images in directories beside VOC's own.
        matches = _select_nearest(matches, Path("JPEGImages", listed_path.name))
        if len(matches) != 1:
            raise InputError(
                f"{listing} names the image '{name[:80]}', and {root} has {len(matches)} of that "
                "name. Keep one there."
            )
        paths += matches
    return paths


def _read_coco_dataset(path: Path) -> LabelsByImage:
    labels = read_coco(path)
    images = dict(
        zip(_find_listed_images(labels, _get_root(path), path), labels.values(), strict=True)
    )
    for image, image_labels in images.items():
        check_image_size(image, image_labels)
    return images


def _get_root(data: Path) -> Path:
    """Return the directory that is searched for the images and labels of the data set `data`."""
    if data.is_dir():
        return _get_label_root(data)
    parents = data.absolute().parents
    if data.suffix.lower() == ".json":
        return parents[0].parent if parents[0].name.lower() == "annotations" else parents[0]
    return next((path.parent for path in parents if path.name == "ImageSets"), parents[0])


def list_dataset_files(data: Path) -> list[Path]:
    """Return the images and label files that `read_detection_dataset(data, ...)` searches."""
    root = _get_root(data)
    suffixes = (".xml", ".txt", ".json") if data.is_dir() else (".xml", ".txt")
    return [*list_images(root), *list_files(root, suffixes)]


def _reject_multiple_splits(images: Sequence[Path], directory: Path) -> None:
    parents = {parent for image in images for parent in image.relative_to(directory).parents}
    splits = sorted(path for path in parents if SPLIT_NAME.fullmatch(path.name))
    if len({normalize_name(path.name) for path in splits}) > 1:
        raise InputError(
            f"{directory} holds several splits. Pass one, such as {directory / splits[0]}."
        )


def _read_directory(directory: Path, oriented: bool, on_note: NoteHandler) -> LabelsByImage:
    images, text_files = list_images(directory), list_files(directory, (".txt",))
    listings = [path for path in text_files if "ImageSets" in path.relative_to(directory).parts]
    if not listings and not _group_by_stem(images).keys() & _find_label_files(directory).keys():
        for pattern in "[!.]*", "[Aa]nnotations/[!.]*":
            coco_files = (p for p in directory.glob(pattern) if p.suffix.lower() == ".json")
            listings = listings or sorted(coco_files)
    if len(listings) > 1:
        raise InputError(f"{directory} holds several splits. Pass one, such as {listings[-1]}.")
    if listings:
        return read_detection_dataset(listings[0], oriented, on_note)
    _reject_multiple_splits(images, directory)
    return _attach_labels(images, _get_label_root(directory), oriented, on_note)


def _get_label_root(directory: Path) -> Path:
    """Return `directory`, or ROOT for a layout such as ROOT/images/train, ROOT/labels/train."""
    parent = directory.absolute().parent
    is_split_of_images = SPLIT_NAME.fullmatch(directory.name) and parent.name.lower() == "images"
    return parent.parent if is_split_of_images else directory


def _attach_labels(
    images: Sequence[Path], root: Path, oriented: bool, on_note: NoteHandler
) -> LabelsByImage:
    if not (labels := read_matching_labels(images, root, oriented)):
        raise InputError(
            f"{root} has no image with an .xml or .txt label file of the same name. Pass the "
            "directory that contains both, a list in ImageSets, or a COCO .json file."
        )
    if unlabeled := [image for image in images if image not in labels]:
        files, image_stems = _find_label_files(root), _group_by_stem(list_images(root))
        unmatched = [path for stem in files if stem not in image_stems for path in files[stem]]
        check_label_names(unlabeled, unmatched, len(images))
        on_note(
            f"{len(unlabeled)} of {len(images)} images have no label file, such as "
            f"{unlabeled[0].name}, and count as having no objects."
        )
    return {image: labels.get(image, []) for image in images}


def read_detection_dataset(
    data: Path, oriented: bool, on_note: NoteHandler = logger.info
) -> LabelsByImage:
    """Return each image of a data set with its labels. An image without a label file has none.

    Args:
        data: A directory, a .txt list of image names, or a COCO .json file.
        oriented: Which boxes to prefer if an image has horizontal and oriented label files.
        on_note: Receives the count of the images without a label file, as a sentence.

    Raises:
        InputError: If a label file is malformed, misnamed or for an image of another size, or if
            `data` has several splits, no images or no labels.
    """
    if data.is_dir():
        images = _read_directory(data, oriented, on_note)
    elif data.suffix.lower() == ".json":
        images = _read_coco_dataset(data)
    elif data.suffix.lower() == ".txt":
        root = _get_root(data)
        names = filter(None, map(str.strip, read_text(data).splitlines()))
        images = _attach_labels(_find_listed_images(names, root, data), root, oriented, on_note)
    else:
        raise InputError(f"{data} is not a directory, a .txt list of images or a COCO .json file.")
    if not images:
        raise InputError(f"{data} lists no images.")
    return images


def read_adjacent_labels(images: Sequence[Path], oriented: bool) -> LabelsByImage:
    """Read the label files under each image's directory, or in a sibling label directory."""
    labels: LabelsByImage = {}
    for directory in {path.parent for path in images}:
        siblings = [directory.absolute().parent / name for name in ("Annotations", "labelTxt")]
        directory_images = [path for path in images if path.parent == directory]
        for root in (directory, *siblings):
            labels |= read_matching_labels(directory_images, root, oriented)
    return labels
