"""Label files: the XML of VOC, DIOR, DIOR-R, SSDD and roLabelImg, DOTA text, and COCO JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edgejscc.errors import InputError, summarize_error
from edgejscc.tasks.detection.geometry import Floats, rectangles_to_corners, xyxy_to_corners

if TYPE_CHECKING:
    from xml.etree.ElementTree import Element

MAX_COORDINATE = 1e7
_DIOR_R_CORNERS = ("left_top", "right_top", "right_bottom", "left_bottom")
# Each element that holds a box, with its fields. Oriented ones come first, for files with both.
_XML_BOXES = (
    ("robndbox", ["cx", "cy", "w", "h", "angle"]),
    ("robndbox", [f"{axis}_{corner}" for corner in _DIOR_R_CORNERS for axis in "xy"]),
    ("rotated_bndbox", [f"{axis}{corner}" for corner in "1234" for axis in "xy"]),
    ("bndbox", ["xmin", "ymin", "xmax", "ymax"]),
)
_CVAT_ROTATION = "attributes/attribute[name='rotation']/value"


class Label(NamedTuple):
    """One object of a label file: 4 x (x, y) `corners`, and its `location` for error messages.

    `image_size` is the (width, height) that the file declares for the image, if it declares one.
    """

    name: str
    corners: Floats
    location: str
    is_oriented: bool = False
    is_difficult: bool = False
    is_crowd: bool = False
    image_size: tuple[int, int] | None = None


def _read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file, without its byte order mark."""
    try:
        return _read_bytes(path).decode("utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _parse_coordinates(values: Iterable[Any], location: str) -> Floats:
    numbers = []
    for value in values:
        try:
            numbers.append(float(value))
        except (TypeError, ValueError, OverflowError):
            numbers.append(np.nan)
        if not abs(numbers[-1]) <= MAX_COORDINATE:
            raise InputError(f"{location}: '{str(value)[:30]}' is not a coordinate. Correct it.")
    return np.array(numbers)


def _parse_image_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Return (width, height), or None for a placeholder such as 0 or an empty element."""
    try:
        size = round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


def _apply_cvat_rotation(label: Label, rotation: Any) -> Label:
    """Rotate a horizontal box by `rotation` degrees, clockwise about its center."""
    (degrees,) = _parse_coordinates([rotation or 0], label.location)
    if label.is_oriented or degrees % 360 == 0:
        return label
    center, size = label.corners.mean(axis=0), np.ptp(label.corners, axis=0)
    corners = rectangles_to_corners([*center, *size, np.radians(degrees)])[0]
    return label._replace(corners=corners, is_oriented=True, is_crowd=False)


def _parse_xml_object(element: Element, location: str) -> Label:
    name = (element.findtext("name") or "").strip()
    if not name:
        raise InputError(f"{location} has no <name>. Add its class name.")
    is_difficult = (element.findtext("difficult") or "").strip().lower() in ("1", "true")
    for tag, fields in _XML_BOXES:
        # roLabelImg and DIOR-R use one tag for different fields.
        if (box := element.find(tag)) is None or ("cx" in fields and box.find("cx") is None):
            continue
        if missing := [field for field in fields if box.find(field) is None]:
            raise InputError(f"{location} has no <{missing[0]}> in its <{tag}>. Add it.")
        numbers = _parse_coordinates((box.findtext(field) for field in fields), location)
        if len(numbers) == 4:
            label = Label(name, xyxy_to_corners(numbers)[0], location, False, is_difficult)
            return _apply_cvat_rotation(label, element.findtext(_CVAT_ROTATION))
        corners = numbers.reshape(4, 2) if len(numbers) == 8 else rectangles_to_corners(numbers)[0]
        return Label(name, corners, location, True, is_difficult)
    raise InputError(f"{location} has no <bndbox>, <robndbox> or <rotated_bndbox>. Add its box.")


def read_xml(path: Path) -> list[Label]:
    """Return the objects of a file in one of the VOC dialects. An empty file has none."""
    from xml.etree import ElementTree

    if not (content := _read_bytes(path).lstrip()):
        return []
    try:
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML ({error}). Correct it, in UTF-8.") from None
    if root.tag != "annotation":
        raise InputError(f"{path} is not a label file: it starts with <{root.tag[:30]}>.")
    size = _parse_image_size(root.findtext("size/width"), root.findtext("size/height"))
    return [
        _parse_xml_object(element, f"{path}, object {number}")._replace(image_size=size)
        for number, element in enumerate(root.findall("object"), 1)
    ]


def read_dota(path: Path) -> list[Label]:
    """Return the objects of a DOTA file, skipping its header lines and comments."""
    labels = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        fields, location = line.replace(",", " ").split(), f"{path}, line {number}"
        if not fields or re.match(r"#|[A-Za-z ]+:", line.lstrip()):
            continue
        if len(fields) < 9:
            raise InputError(f"{location} is not 'x1 y1 x2 y2 x3 y3 x4 y4 class difficult'.")
        if re.fullmatch(r"\d*\.\d+", fields[8]):
            raise InputError(
                f"{location} has the number {fields[8][:30]} instead of a class. If these are YOLO "
                "labels, convert them to DOTA's, which are in pixels and end with the class."
            )
        flag = fields.pop() if len(fields) > 9 and fields[-1].isdigit() else "0"
        corners = _parse_coordinates(fields[:8], location).reshape(4, 2)
        labels.append(Label(" ".join(fields[8:]), corners, location, True, flag != "0"))
    return labels


def read_labels(path: Path) -> list[Label]:
    """Return the objects of one image, from an .xml or a .txt file."""
    return read_xml(path) if path.suffix.lower() == ".xml" else read_dota(path)


def _parse_coco_category(category: dict[str, Any], location: str) -> str:
    if category["name"] is None or not (name := str(category["name"]).strip()):
        raise InputError(f"{location}: category {category['id']} has no name. Add one.")
    return name


def _parse_coco_annotation(annotation: dict[str, Any], name: str, location: str) -> Label:
    box = _parse_coordinates(annotation["bbox"], location)
    if len(box) not in (4, 5):
        raise InputError(f"{location}: a bbox is x, y, width and height, not {len(box)} numbers.")
    is_crowd = annotation.get("iscrowd") in (1, "1")
    if len(box) == 5:
        # Detectron2's format: the center, the size, and counterclockwise degrees.
        corners = rectangles_to_corners([*box[:4], -np.radians(box[4])])[0]
        return Label(name, corners, location, is_oriented=True, is_difficult=is_crowd)
    corners = xyxy_to_corners([*box[:2], *(box[:2] + box[2:])])[0]
    label = Label(name, corners, location, is_difficult=is_crowd, is_crowd=is_crowd)
    attributes = annotation.get("attributes")
    rotation = attributes.get("rotation") if isinstance(attributes, dict) else None
    return _apply_cvat_rotation(label, rotation)


def read_coco(path: Path) -> dict[str, list[Label]]:
    """Return the objects of each image of a COCO file, by the image's file name."""
    encoded, location = _read_bytes(path), str(path)
    try:
        content = json.loads(encoded)
        names = {
            str(entry["id"]): _parse_coco_category(entry, location)
            for entry in content["categories"]
        }
        files = {str(entry["id"]): str(entry["file_name"]) for entry in content["images"]}
        if len(files) < len(content["images"]):
            raise InputError(f"{path} gives two images the same id. Renumber them.")
        sizes = {
            str(entry["id"]): _parse_image_size(entry.get("width"), entry.get("height"))
            for entry in content["images"]
        }
        labels: dict[str, list[Label]] = {name: [] for name in files.values()}
        for number, annotation in enumerate(content.get("annotations") or (), 1):
            location = f"{path}, annotation {number}"
            for key, ids in ("image_id", files), ("category_id", names):
                if str(annotation[key]) not in ids:
                    raise InputError(f"{location}: the file lists no {key} {annotation[key]}.")
            label = _parse_coco_annotation(
                annotation, names[str(annotation["category_id"])], location
            )
            image_id = str(annotation["image_id"])
            labels[files[image_id]].append(label._replace(image_size=sizes[image_id]))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{location} lacks {error}, which COCO labels need.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{location} is not COCO JSON: {summarize_error(error)}.") from None
    return labels
