"""Every name in the doubles, and so every name that edgejscc calls, is in the real bindings."""

import enum
import inspect
import json
import re
import subprocess
import sys

import pytest

from .cuda_double import CudaDouble
from .tensorrt_double import RTX_VERSION, VERSIONS, make_tensorrt_double

LOOKUP_SCRIPT = """
import functools, importlib, json, sys
trt = importlib.import_module(sys.argv.pop(1))
def get_docstring(name):
    try:
        return functools.reduce(getattr, name.split("."), trt).__doc__ or ""
    except AttributeError:
        return None
docs = {name: get_docstring(name) for name in sys.argv[1:]}
print(json.dumps({"version": trt.__version__, **docs}))
"""


def iterate_members(owner, prefix=""):
    members = owner.__members__ if isinstance(owner, enum.EnumMeta) else vars(owner)
    for name, member in members.items():
        is_called = name == "__init__" and prefix in ("Builder.", "OnnxParser.", "Runtime.")
        if is_called or not name.startswith("_"):
            yield prefix + name, member
            if inspect.isclass(member) and name[0].isupper():
                yield from iterate_members(member, f"{prefix}{name}.")


def has_matching_overload(doc, function):
    """Whether an overload in the docstring starts with the parameters, and needs no others."""
    expected = [name for name in inspect.signature(function).parameters if name != "self"]
    for text in re.findall(rf"{function.__name__}\((.*)\)", doc):
        parts = [part.strip() for part in re.sub(r"\[[^()]*?\]|<.*?>", "", text).split(", ")]
        parts = [part for part in parts if part and not part.startswith("self")]
        names = [re.sub(r"\s*[:=].*", "", part).split()[-1] for part in parts]
        if names[: len(expected)] == expected and all(
            "=" in part for part in parts[len(expected) :]
        ):
            return True
    return False


@pytest.mark.parametrize("version", [*VERSIONS, RTX_VERSION])
def test_tensorrt_double_matches_real_bindings(version, tool):
    used = dict(iterate_members(make_tensorrt_double(version, CudaDouble())))
    if version == RTX_VERSION:
        python, directory, package = sys.executable, tool("rtx"), "tensorrt_rtx_bindings"
    else:
        python, directory = tool("python3.10/bin/python"), tool(f"bindings/{version}")
        package = "tensorrt_bindings"
    process = subprocess.run(
        [python, "-c", LOOKUP_SCRIPT, package, *used], cwd=directory, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    docs = json.loads(process.stdout)
    assert docs["version"] == version and len(used) > 60
    assert [name for name in used if docs[name] is None] == []
    methods = {n: member for n, member in used.items() if "." in n and inspect.isfunction(member)}
    assert {
        n: docs[n] for n, method in methods.items() if not has_matching_overload(docs[n], method)
    } == {}


def test_cuda_double_matches_real_bindings():
    real = pytest.importorskip("cuda.bindings.runtime")
    used = {name: member for name, member in vars(CudaDouble).items() if name.startswith("cuda")}
    for name, member in used.items():
        attribute = getattr(real, name)
        if inspect.isfunction(member):
            assert has_matching_overload(attribute.__doc__, member), attribute.__doc__
        else:
            assert all(hasattr(attribute, key) for key in getattr(member, "__dict__", ()))
    properties = vars(CudaDouble.cudaGetDeviceProperties(CudaDouble(), 0))
    assert all(hasattr(real.cudaDeviceProp, name) for name in properties)
