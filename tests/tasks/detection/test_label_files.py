import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from edgejscc import InputError
from edgejscc.tasks.detection import geometry
from edgejscc.tasks.detection.dataset import (
    collect_class_names,
    make_ground_truth,
    read_detection_dataset,
)
from edgejscc.tasks.detection.labels import Label, read_coco, read_labels

CORNERS = [[10, 20], [50, 20], [50, 35], [10, 35]]
NUMBERS = np.ravel(CORNERS)
DIOR_R = [
    f"{a}_{c}" for c in ("left_top", "right_top", "right_bottom", "left_bottom") for a in "xy"
]


def make_xml(tag, fields, values, name="Fähre"):
    box = "".join(f"<{f}> {v} </{f}>\n" for f, v in zip(fields, values, strict=True))
    inner = f"<object><name>{name}</name>\n<{tag}>{box}</{tag}></object>"
    return f'<?xml version="1.0" encoding="UTF-8"?>\n<annotation>{inner}</annotation>'


def make_coco(**changes):
    annotation = {"image_id": 7, "category_id": 3, "bbox": [10, 20, 40, 15]} | changes
    images = [{"id": 7, "file_name": "shots\\a.jpg"}, {"id": 8, "file_name": "b.jpg"}]
    content = {"images": images, "categories": [{"id": 3, "name": "Fähre"}]}
    return json.dumps(content | {"annotations": [annotation]}, indent=1, ensure_ascii=False)


VOC = make_xml("bndbox", ["xmin", "ymin", "xmax", "ymax"], [10, "20.0", 50, 35])
FILES = {
    "voc.XML": VOC,
    "dior-r.xml": make_xml("robndbox", DIOR_R, NUMBERS),
    "ssdd.xml": make_xml("rotated_bndbox", [a + n for n in "1234" for a in "xy"], NUMBERS),
    "dota.txt": "imagesource:GF\ngsd:null\n\n10 20\t50 20 50 35  10 35.0 Fähre 0 \n",
    "dota-without-flag.txt": "10 20 50 20 50 35 10 35 Fähre",
    "coco.json": make_coco(),
}


def read_objects(path):
    return next(iter(read_coco(path).values())) if path.suffix == ".json" else read_labels(path)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")


@pytest.mark.parametrize("name", FILES)
def test_reader_accepts_byte_order_mark_and_any_line_ending(name, tmp_path):
    for encoding in "utf-8", "utf-8-sig":
        for newline in "\n", "\r\n", "\r":
            (tmp_path / name).write_bytes(
                f"{FILES[name]}\n".replace("\n", newline).encode(encoding)
            )
            (label,) = read_objects(tmp_path / name)
            assert (label.name, label.corners.tolist()) == ("Fähre", CORNERS)
            assert not label.is_difficult


@pytest.mark.parametrize("encoding", ["ISO-8859-1", "UTF-16"])
def test_xml_declaration_selects_encoding(encoding, tmp_path):
    (tmp_path / "a.xml").write_text(VOC.replace("UTF-8", encoding), encoding)
    assert read_labels(tmp_path / "a.xml")[0].name == "Fähre"


@pytest.mark.parametrize("name", FILES)
def test_undeclared_encoding_is_rejected(name, tmp_path):
    (tmp_path / name).write_text(FILES[name], "latin-1")
    with pytest.raises(InputError, match=f"(?i){name}.*UTF-8"):
        read_objects(tmp_path / name)


@pytest.mark.shared_data
def test_reader_parses_published_files(shared_data):
    labels = shared_data / "labels"
    for path in (labels / "dior").iterdir():
        horizontal, rotated = read_labels(path), read_labels(labels / "dior-r" / path.name)
        assert (
            len(horizontal) == path.read_text().count("<object>") and not horizontal[0].is_oriented
        )
        assert (
            collect_class_names({path: horizontal})[0].lower()
            == collect_class_names({path: rotated})[0].lower()
        )
    (golf,) = read_labels(labels / "dior-r/00001.xml")
    assert geometry.corners_to_xyxy(golf.corners[None]).tolist() == [[133, 237, 684, 672]]
    ships = read_labels(labels / "dota/P0706.txt")
    assert [ship.is_difficult for ship in ships[:2]] == [True, False] and len(ships) > 500


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("a.xml", VOC[:-5], "not valid XML .*line 7"),
        ("a.xml", VOC.replace("20.0", "NaN"), "object 1: ' NaN '"),
        ("a.xml", VOC.replace("ymax", "bottom"), "object 1 has no <ymax>"),
        ("a.xml", VOC.replace("bndbox", "polygon"), "object 1 has no <bndbox>"),
        ("a.xml", VOC.replace("Fähre", ""), "object 1 has no <name>"),
        ("a.txt", "gsd:1\n0 0.5 0.5 0.1 0.1", "line 2 is not"),
        ("a.txt", "1 2 3 4 5 6 7 ship 0", "line 1: 'ship'"),
        ("a.txt", "0 .1 .1 .5 .1 .5 .4 .1 0.4", "line 1 has the number 0.4 .* YOLO"),
        ("a.json", make_coco()[:-3], "not COCO JSON.*line"),
        ("a.json", make_coco().replace('"Fähre"', "null"), "category 3 has no name"),
        ("a.json", "[]", "not COCO JSON"),
        ("a.json", make_coco(category_id=4), "annotation 1: .* no category_id 4"),
        ("a.json", make_coco(bbox=[1, 2]), "annotation 1: a bbox"),
        ("a.json", make_coco().replace("bbox", "box"), "annotation 1 lacks 'bbox'"),
    ],
)
def test_malformed_file_error_has_name_and_location(name, text, expected_message, tmp_path):
    write_files(tmp_path, {name: text})
    with pytest.raises(InputError, match=f"{name}.*{expected_message}"):
        read_objects(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@given(st.lists(st.integers(-9999, 9999), min_size=4, max_size=4))
def test_reader_returns_written_coordinates(tmp_path_factory, name, edges):
    replacements = dict(zip(("10", "20", "50", "35"), edges, strict=True))
    left, top, right, bottom = edges
    text = re.sub(r"\b(10|20|50|35)\b", lambda match: str(replacements[match[0]]), FILES[name])
    if name == "coco.json":
        text = make_coco(bbox=[left, top, right - left, bottom - top])
    write_files(tmp_path_factory.getbasetemp(), {name: text})
    (label,) = read_objects(tmp_path_factory.getbasetemp() / name)
    assert label.corners.tolist() == [[left, top], [right, top], [right, bottom], [left, bottom]]


@pytest.mark.parametrize("name", FILES)
def test_corrupt_byte_raises_input_error_or_changes_one_field(name, tmp_path):
    """Overwrite each byte in turn. One byte can change the name or one number, but not more."""
    path, content = tmp_path / name, FILES[name].encode()
    rng, error_count, label_count = np.random.default_rng(0), 0, 0
    for offset in range(len(content)):
        replacement = bytes([rng.choice(list(b"\x00\xff<7x"))])
        path.write_bytes(content[:offset] + replacement + content[offset + 1 :])
        try:
            labels = read_objects(path)
        except InputError as error:
            assert str(path) in str(error)
            error_count += 1
            continue
        for label in labels:
            # One number of a horizontal box sets two coordinates, and a COCO origin sets four.
            max_changed_count = {"voc.XML": 2, "coco.json": 4}.get(name, 1)
            assert np.count_nonzero(label.corners != CORNERS) <= max_changed_count
            label_count += 1
    assert error_count > 0 and label_count > 0


def test_clip_to_image_clips_boxes_and_drops_empty_ones():
    extents = [[-5, 10, 20, 60], [9, 9, 9, 30], [70, 0, 90, 20], [30, 20, 10, 5]]
    objects = make_ground_truth(
        [Label("SHIP", box, "") for box in geometry.xyxy_to_corners(extents)], ["ship"]
    )
    horizontal, rotated = (
        objects.clip_to_image(50, 60, oriented).corners for oriented in (False, True)
    )
    assert geometry.corners_to_xyxy(horizontal).tolist() == [[0, 10, 20, 50], [10, 5, 30, 20]]
    np.testing.assert_allclose(geometry.corners_to_xyxy(rotated), [extents[0], [10, 5, 30, 20]])


def test_voc_list_selects_images_and_box_orientation(tmp_path):
    files = {"JPEGImages/a.JPG": "", "JPEGImages/b.jpg": "", "JPEGImages/c.jpg": ""}
    files |= {
        "Annotations/Horizontal/a.xml": VOC,
        "Annotations/Oriented/a.xml": FILES["dior-r.xml"],
    }
    files |= {
        "ImageSets/Main/train.txt": "\ufeffa\r\n\r\nb.jpg ",
        "ImageSets/Main/test.txt": "c\nd",
    }
    write_files(tmp_path, files)
    for oriented in False, True:
        images = read_detection_dataset(tmp_path / "ImageSets/Main/train.txt", oriented)
        orientations = {
            path.name: [box.is_oriented for box in labels] for path, labels in images.items()
        }
        assert orientations == {"a.JPG": [oriented], "b.jpg": []}
    with pytest.raises(InputError, match="several splits"):
        read_detection_dataset(tmp_path, True)
    with pytest.raises(InputError, match="names the image 'd'"):
        read_detection_dataset(tmp_path / "ImageSets/Main/test.txt", True)
    with pytest.raises(InputError, match="no image with"):
        read_detection_dataset(tmp_path / "JPEGImages", True)


def test_voc_list_prefers_jpegimages_directory(tmp_path):
    files = {"JPEGImages/a.jpg": "", "JPEGImages_test/a.jpg": "", "Annotations/a.xml": VOC}
    write_files(tmp_path, files | {"ImageSets/Main/test.txt": "a"})
    assert list(read_detection_dataset(tmp_path, False)) == [tmp_path / "JPEGImages/a.jpg"]


@pytest.mark.parametrize("layout", ["{split}/{content_type}", "{content_type}/{split}"])
def test_split_directories_are_not_mixed(layout, tmp_path):
    def format_path(split, content_type):
        return layout.format(split=split, content_type=content_type)

    files = {
        f"{format_path(s, 'images')}/{name}.jpg": "" for s in ("train", "val") for name in "ab"
    }
    files |= {
        f"{format_path('train', 'labels')}/a.xml": VOC,
        f"{format_path('val', 'labels')}/b.xml": VOC,
    }
    write_files(tmp_path, files)
    split = tmp_path / format_path("train", "images").removesuffix("/images")
    with pytest.raises(InputError, match=f"several splits.*{split}"):
        read_detection_dataset(tmp_path, False)
    assert list(map(len, read_detection_dataset(split, False).values())) == [1, 0]


def test_coco_file_selects_images_of_its_split(tmp_path):
    files = {f"{split}/{name}.jpg": "" for split in ("train", "val") for name in "ab"}
    write_files(tmp_path, files | {"annotations/val.json": make_coco(iscrowd=1)})
    images = read_detection_dataset(tmp_path / "annotations/val.json", False)
    assert list(images) == [tmp_path / "val/a.jpg", tmp_path / "val/b.jpg"]
    assert list(read_detection_dataset(tmp_path, False)) == list(images)
    assert make_ground_truth(images[tmp_path / "val/a.jpg"], ["car", "FÄHRE"]).crowds.tolist() == [
        True
    ]


CVAT_ATTRIBUTE = "<attribute><name>rotation</name><value>30.0</value></attribute>"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", make_coco(attributes={"occluded": False, "rotation": 30})),
        ("a.xml", VOC.replace("</object>", f"<attributes>{CVAT_ATTRIBUTE}</attributes></object>")),
        (
            "a.xml",
            make_xml("robndbox", ["cx", "cy", "w", "h", "angle"], [30, 27.5, 40, 15, np.pi / 6]),
        ),
    ],
)
def test_rotation_is_clockwise_about_center(name, text, tmp_path):
    write_files(tmp_path, {name: text})
    (label,) = read_objects(tmp_path / name)
    center = 30 + 27.5j
    expected = center + (np.array(CORNERS) @ [1, 1j] - center) * np.exp(1j * np.pi / 6)
    assert label.is_oriented
    np.testing.assert_allclose(np.sort(label.corners @ [1, 1j]), np.sort(expected))


@pytest.mark.parametrize("name", ["a.xml", "a.json"])
@pytest.mark.parametrize(
    ("stored_size", "orientation", "actual_size"),
    [((60, 40), 1, None), ((40, 60), 6, None), ((60, 40), 6, "40 x 60"), ((30, 20), 1, "30 x 20")],
)
def test_declared_size_must_match_upright_image(
    name, stored_size, orientation, actual_size, tmp_path
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for stem in "ab":
        Image.new("L", stored_size).save(tmp_path / f"{stem}.jpg", exif=exif)
    xml = VOC.replace("<object>", "<size><width>60</width><height>40.0</height></size><object>")
    coco = make_coco().replace('"id": 7,', '"id": 7, "width": 60, "height": 40,')
    write_files(tmp_path, {name: xml if name == "a.xml" else coco})
    if actual_size is None:
        assert len(read_detection_dataset(tmp_path, False)[tmp_path / "a.jpg"]) == 1
    else:
        with pytest.raises(InputError, match=f"60 x 40 pixels, but .*a.jpg is {actual_size}"):
            read_detection_dataset(tmp_path, False)


def test_images_without_label_file_are_counted(tmp_path):
    images = dict.fromkeys(["1.jpg", "2.jpg", "sea.jpg"], "")
    write_files(tmp_path, images | {"1.xml": VOC, "2.xml": VOC, "7.xml": VOC, "classes.txt": "a"})
    notes = []
    assert len(read_detection_dataset(tmp_path, False, notes.append)) == 3
    assert notes[0].startswith("1 of 3 images have no label file, such as sea.jpg")


@pytest.mark.parametrize(
    "names", [["p9.jpg.xml"], ["P_009.xml"], ["p9_gt.xml"], ["9.xml"], ["x.xml", "y.xml"]]
)
def test_misnamed_label_files_are_rejected(names, tmp_path):
    files = dict.fromkeys(["a.jpg", "b.jpg", "p9.jpg", "q.jpg"], "")
    write_files(tmp_path, files | dict.fromkeys(["a.xml", "b.xml", *names], VOC))
    with pytest.raises(InputError, match=r"2 of 4 images have no label file, such as .*p9\.jpg"):
        read_detection_dataset(tmp_path, False)
