"""The recipes in runtime/: each component is installed separately and offline, on Python 3.10."""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from edgejscc.bundle.pack import pack_component
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.metrics import compute_psnr

RECIPES = Path(__file__).parents[2] / "runtime"
SERVICES = ("send", "receive")


def run(*arguments, code=0, **environment):
    """Run a command outside the checkout with a minimal environment, and return its output."""
    environment = {"PATH": os.defpath, "PIP_CONFIG_FILE": os.devnull, **environment}
    process = subprocess.run(
        list(map(str, arguments)), cwd="/", env=environment, capture_output=True, text=True
    )
    assert process.returncode == code, process.stdout + process.stderr
    return process.stdout + process.stderr


@pytest.fixture(scope="module")
def installations(tool, edge_bundle, tmp_path_factory):
    root, python = tmp_path_factory.mktemp("installations"), tool("python3.10/bin/python")
    index = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tool("wheelhouse")}
    for role in ("onboard", "ground"):
        pack_path, kit = (
            pack_component(edge_bundle, role, root / f"edge.{role}.pack").path,
            root / f"{role} kit",
        )
        run(
            RECIPES / "make-kit.sh",
            pack_path,
            kit,
            PYTHON=python,
            MACHINE=platform.machine(),
            **index,
        )
        output = run(kit / "install.sh", root / role, PYTHON=python, PIP_COMPILE="0")
        assert output.count("self-test passed") == 1 and re.search(r"python +3\.10\.", output)
    return SimpleNamespace(
        root=root, python=python, onboard=root / "onboard", ground=root / "ground"
    )


def test_installation_has_one_component_and_no_export_packages(installations):
    for prefix, other in (installations.onboard, "decoder"), (installations.ground, "encoder"):
        installed = {path.name for path in prefix.glob("venv/lib/*/site-packages/*")}
        assert {"edgejscc", "onnxruntime"} <= installed
        assert not installed & {"torch", "onnx", "openvino", "export", "runtime", "bench", "tests"}
        (pack_path,) = prefix.glob("packs/*")
        assert f"{other}.onnx".encode() not in pack_path.read_bytes()
    output = run(
        installations.onboard / "venv/bin/edgejscc", "export", "--model", "starjscc", code=2
    )
    assert 'pip install ".[export]"' in output


def test_examples_transfer_images_between_installations(installations, photo, tmp_path):
    for name, image in {"a": photo, "b": photo[::-1]}.items():
        write_image(tmp_path / "camera" / f"{name}.png", image)
    budget = photo.size // 4
    onboard = (installations.onboard / "venv/bin/python", RECIPES / "onboard.py")
    directories = (
        installations.onboard / "onboard.pack",
        tmp_path / "camera",
        tmp_path / "recordings",
    )
    output = run(*onboard, *directories, "--symbols", budget)
    assert 0.9 * budget < sum(map(int, re.findall(r"(\d+) symbols", output))) <= budget
    (tmp_path / "recordings" / "0-corrupt.sigmf-meta").write_text("{")
    ground = (installations.ground / "venv/bin/python", RECIPES / "ground.py")
    output = run(
        *ground,
        tmp_path / "recordings",
        tmp_path / "out",
        *installations.ground.glob("packs/*"),
        code=1,
    )
    assert "0-corrupt" in output and "Traceback" not in output
    assert compute_psnr(photo, read_image(tmp_path / "out" / "0000-a.png")) > 25


def test_examples_overwrite_different_content_only_with_force(edge_bundle, photo, tmp_path):
    def run_example(name, *arguments):
        command = [sys.executable, RECIPES / name, *arguments]
        return subprocess.run(command, capture_output=True, check=False).returncode

    write_image(tmp_path / "first/a.png", photo[:64, :64])
    write_image(tmp_path / "second/a.png", photo[64:128, :64])
    (output := tmp_path / "0000-a.png").write_text("original")
    for pattern, expected_code in ("first", 0), ("second", 2):
        arguments = edge_bundle, tmp_path / pattern, tmp_path / "recordings", "--symbols", "3000"
        assert run_example("onboard.py", *arguments) == expected_code
    assert run_example("ground.py", tmp_path / "recordings", tmp_path, edge_bundle) == 1
    assert output.read_text() == "original"
    assert run_example("ground.py", tmp_path / "recordings", tmp_path, edge_bundle, "--force") == 0
    assert compute_psnr(photo[:64, :64], read_image(output)) > 25


def render_unit(service, prefix, state):
    text = (RECIPES / "systemd" / f"edgejscc-{service}.service").read_text()
    return text.replace("/opt/edgejscc", str(prefix)).replace("/var/lib/edgejscc", str(state))


def start_service(text, **overrides):
    """Run a unit's commands as systemd would: ${NAME} is one word, $NAME any number, $$ a $."""
    settings = (shlex.split(line)[0] for line in re.findall(r"^Environment=(.*)", text, re.M))
    variables = dict(setting.split("=", 1) for setting in settings) | overrides

    def expand_arguments(line):
        for word in shlex.split(line):
            if re.fullmatch(r"\$\w+", word):
                yield from variables[word[1:]].split()
            else:
                yield re.sub(r"\$\{(\w+)\}", lambda m: variables[m[1]], word).replace("$$", "$")

    *before, main = (
        list(expand_arguments(line)) for line in re.findall(r"^ExecStart\w*=(.*)", text, re.M)
    )
    for arguments in before:
        run(*arguments)
    return subprocess.Popen(main, cwd="/", env=variables, stdout=subprocess.PIPE, text=True)


def test_service_commands_transfer_image(installations, photo, tmp_path):
    receiving = render_unit("receive", installations.ground, tmp_path / "ground")
    with start_service(receiving, LISTEN="127.0.0.1:0", OPTIONS="--count 1") as receiver:
        try:
            to = f"127.0.0.1:{json.loads(receiver.stdout.readline())['port']}"
            with start_service(
                render_unit("send", installations.onboard, tmp_path / "onboard"), TO=to
            ) as sender:
                try:
                    write_image(tmp_path / "onboard/outbox/a.png", photo)
                    assert receiver.wait(120) == 0
                finally:
                    sender.terminate()
                    sender.communicate()
        finally:
            receiver.terminate()
    assert sender.returncode == 0 and (tmp_path / "onboard/sent/a.png").exists()
    (received,) = (tmp_path / "ground/received").rglob("*.png")
    assert compute_psnr(photo, read_image(received)) > 25


def test_send_service_requires_destination(installations, photo, tmp_path):
    write_image(tmp_path / "outbox/a.png", photo)
    with start_service(render_unit("send", installations.onboard, tmp_path)) as sender:
        assert sender.wait(120) == 2
    assert [path.name for path in tmp_path.rglob("*.png")] == ["a.png"]
    assert (tmp_path / "outbox/a.png").exists()


@pytest.mark.parametrize("service", SERVICES)
def test_systemd_accepts_unit(service, installations, tmp_path):
    unit = tmp_path / f"edgejscc-{service}.service"
    unit.write_text(render_unit(service, installations.onboard, "/var/lib/edgejscc"))
    if not (analyze := shutil.which("systemd-analyze")):
        pytest.skip("needs systemd-analyze")
    assert unit.name not in run(analyze, "verify", unit)


def test_invalid_kit_leaves_installation_unchanged(installations, tmp_path):
    def assert_rejected(prefix, message):
        before = sorted(prefix.glob("*/*")), (prefix / "venv").readlink()
        assert message in run(kit / "install.sh", prefix, code=2, PYTHON=installations.python)
        assert before == (sorted(prefix.glob("*/*")), (prefix / "venv").readlink())

    kit = shutil.copytree(installations.root / "ground kit", tmp_path / "kit")
    (other := installations.onboard / "packs/edge.ground.pack").write_text("earlier model")
    assert_rejected(installations.onboard, "old recordings may need it")
    other.unlink()
    (kit / "edge.ground.pack").write_bytes(b"truncated")
    assert_rejected(installations.ground, "The kit is corrupt")


def test_replaced_onboard_pack_is_backed_up(installations, tmp_path):
    (tmp_path / "packs").mkdir()
    (tmp_path / "packs/edge.onboard.pack").write_text("earlier model")
    run(
        installations.root / "onboard kit/install.sh",
        tmp_path,
        PYTHON=installations.python,
        PIP_COMPILE="0",
    )
    assert (tmp_path / "packs/edge.onboard.pack.~1~").read_text() == "earlier model"
    assert (tmp_path / "onboard.pack").read_bytes() == (
        installations.root / "edge.onboard.pack"
    ).read_bytes()
