"""Fixtures: tiny versions of the inputs that the 0.4.0 docs name, and the golden JSON keys."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import rasterio
import timm
import torch
from PIL import Image
from safetensors import safe_open

from .my_model import MyJSCC

DIRECTORY = Path(__file__).parent
RELEASE = DIRECTORY / "0.4.0"
# The keys of these objects are data (file, layer or package names), so they are not compared.
DATA_MAPS = {"files", "int8_scales", "scales", "packages", "decoders"}


def write_geotiff(path, pixels):
    path.parent.mkdir(exist_ok=True)
    height, width, band_count = pixels.shape
    transform = rasterio.Affine(10, 0, 600_000, 0, -10, 5_300_000)
    profile = {"dtype": pixels.dtype, "crs": "EPSG:32632", "transform": transform}
    with rasterio.open(path, "w", "GTiff", width, height, band_count, **profile) as file:
        file.write(pixels.transpose(2, 0, 1))


def write_images(root, photo):
    def write_crop(name, index=0, size=(32, 48)):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo[3 * index :, 5 * index :][: size[0], : size[1]]).save(root / name)

    for name in "photo.png", "example.png", "tile.jpg", "sea.jpg", "camera/0.png":
        write_crop(name)
    for index in range(2):
        write_crop(f"kodak/{index}.png", index)
    for index in range(20):
        label = ("field", "sea")[index % 2]
        write_crop(f"photos/{index}.png", index)
        write_crop(f"scenes/{label}/{index}.png", index)
        if index < 4:
            write_crop(f"eurosat/val/{label}/{index}.png", index)
    for index in range(12):
        write_crop(f"dota/train/images/{index}.png", index, (64, 64))
        write_crop(f"vhr10/{index}.png", index, (64, 64))
        pixels = photo[index:, index:][:64, :64].astype(np.uint16) * 10
        write_geotiff(root / f"sentinel2/River_{index}.tif", np.tile(pixels, 5)[..., :13])
    for index in range(2):
        write_crop(f"ssdd/images/{index}.png", index)
    write_geotiff(root / "scene.tif", np.tile(photo[:32, :48].astype(np.uint16) * 10, 2))
    write_geotiff(root / "rgb.tif", photo[:32, :48].astype(np.uint16) * 10)


def write_labels(root):
    box = "8 8 30 8 30 20 8 20 sea 0\n"
    texts = {f"dota/train/labelTxt/{index}.txt": box for index in range(12)}
    texts |= {f"ssdd/labelTxt/{index}.txt": box for index in range(2)}
    texts["ssdd/ImageSets/Main/test.txt"] = "0\n1\n"
    for split, indices in ("train", range(10)), ("val", range(10, 12)):
        images = [{"id": i, "file_name": f"{i}.png", "width": 64, "height": 64} for i in indices]
        boxes = [
            {"id": i, "image_id": i, "category_id": 1, "bbox": [8, 8, 22, 12]} for i in indices
        ]
        coco = {"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "ship"}]}
        texts[f"vhr10/{split}.json"] = json.dumps(coco)
    for name, text in texts.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.fixture(scope="session")
def workspace_template(tmp_path_factory, edge_int8, photo):
    """`starjscc-edge` is the shipped model. The other bundles are tiny ones written by 0.4.0."""
    root = tmp_path_factory.mktemp("workspace")
    write_images(root, photo)
    write_labels(root)
    shutil.copytree(edge_int8, root / "bundles/starjscc-edge")
    shutil.copytree(RELEASE, root / "released")
    substitutes = {"starjscc": "imported", "cam-eurosat-edge": "classifier"}
    for name, source in (substitutes | {"cam-ssdd-obb": "detector"}).items():
        shutil.copytree(RELEASE / source, root / "bundles" / name)
    for path in RELEASE / "encoder.onnx", RELEASE / "decoder.onnx", DIRECTORY / "my_model.py":
        shutil.copy(path, root)
    torch.save(MyJSCC(16).state_dict(), root / "best.pth")
    torch.manual_seed(0)
    torch.save(timm.create_model("test_byobnet").state_dict(), root / "backbone.pth")
    return root


@pytest.fixture
def workspace(workspace_template, tmp_path, monkeypatch):
    """Change to a writable copy of the template."""
    root = shutil.copytree(workspace_template, tmp_path / "workspace")
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(root)
    monkeypatch.setenv("EDGEJSCC_CACHE", str(tmp_path / "cache"))
    yield root
    monkeypatch.undo()
    shutil.rmtree(root)


def read_record(path):
    """Return the JSON in a JSON or safetensors file, or the first row of a CSV file."""
    if path.suffix == ".safetensors":
        with safe_open(path, "np") as file:
            return json.loads(file.metadata()["edgejscc"])
    with path.open() as file:
        return next(csv.DictReader(file)) if path.suffix == ".csv" else json.load(file)


def list_key_paths(value, prefix=""):
    """Yield each key as a path such as `variants[].quality[].unit`."""
    if isinstance(value, list):
        for item in value:
            yield from list_key_paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.{key}" if prefix else key
            yield path
            if key not in DATA_MAPS:
                yield from list_key_paths(item, path)


@pytest.fixture(scope="session")
def assert_released_keys():
    """`assert_released_keys(name, record)` requires every key that 0.4.0 wrote. New keys may exist.

    `record` is parsed JSON or a Path. To collect the keys of a release, run these tests against it
    without xdist, with EDGEJSCC_WRITE_KEYS set to the output file. Then delete `exact_main_path`,
    which is written only when a measured loss calls for it.
    """
    output_path = os.environ.get("EDGEJSCC_WRITE_KEYS")
    golden = {} if output_path else json.loads((RELEASE / "keys.json").read_text())

    def assert_keys(name, record):
        keys = set(list_key_paths(read_record(record) if isinstance(record, Path) else record))
        if output_path:
            golden[name] = sorted(keys)
        assert golden[name], f"{name} has no golden keys"
        assert not set(golden[name]) - keys, f"{name} lacks keys that 0.4.0 wrote"

    yield assert_keys
    if output_path:
        Path(output_path).write_text(json.dumps(golden, indent=0, sort_keys=True) + "\n")
