"""The `get_cached_bundle` fixture, which xdist workers and separate pytest processes share."""

import shutil
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest


def test_concurrent_callers_make_bundle_once(get_cached_bundle):
    name, staging_paths = uuid.uuid4().hex, []

    def make_bundle(path):
        staging_paths.append(path)
        path.mkdir()
        time.sleep(0.1)
        (path / "manifest.json").touch()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(get_cached_bundle, [name] * 2, [make_bundle] * 2)
    assert first == second and (first / "manifest.json").exists() and len(staging_paths) == 1
    shutil.rmtree(first)


def test_failed_export_publishes_nothing(get_cached_bundle):
    name = uuid.uuid4().hex

    def write_partial_bundle(path):
        path.mkdir()
        (path / "partial").touch()
        raise RuntimeError("export failed")

    with pytest.raises(RuntimeError, match="export failed"):
        get_cached_bundle(name, write_partial_bundle)
    path = get_cached_bundle(name, lambda path: path.mkdir())
    assert list(path.iterdir()) == []
    path.rmdir()
