"""Run the examples of the 0.4.0 user docs, from their frozen copy in doc_examples.toml.

Every `edgejscc` command line is parsed verbatim. It is then run in the `workspace` fixture, with
these fields of its example:

    parse_only   {substring: reason}: matching commands are parsed but not run
    replace      {old: new}: fills placeholders and reduces the model or the training budget
    before       code that defines what the example assumes
    after        code that checks or uses the example's results
    outputs      glob patterns that are deleted first and must match afterwards
    records      {path: name in 0.4.0/keys.json}: outputs whose keys are compared
    pair_id      the pair id that 0.4.0 gave the bundle among those records

The scripts in bench/ measure for minutes and runtime/flowgraph.py needs GNU Radio, so their command
lines are only parsed. Installation commands (pip, make, sudo, shell scripts) are not run: only the
extras and the repository paths that they name are checked.
"""

import argparse
import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import tomllib
from typer.core import TyperCommand

ROOT = Path(__file__).parents[2]
EXAMPLES = tomllib.loads(Path(__file__).with_name("doc_examples.toml").read_text())
BACKEND_OPTIONS = ["--backend", "onnxruntime", "--threads", "1"]
# Appended to a command that selects no backend.
QUICK_OPTIONS = {
    "transmit": BACKEND_OPTIONS,
    "encode": BACKEND_OPTIONS,
    "decode": BACKEND_OPTIONS,
    "eval": [*BACKEND_OPTIONS, "--draws", "1", "--limit", "2"],
    "bench": [*BACKEND_OPTIONS, "--precision", "fp32", "--size", "32x48", "--runs", "1"],
}
PACKS = {
    "onboard.pack": "onboard",
    "edge.onboard.pack": "onboard",
    "ground.pack": "ground",
    "packs/edge.ground.pack": "ground",
}


def split_lines(code):
    """Return the shell lines of `code`, without comments and line continuations."""
    lines = (re.sub(r"(^|\s)#.*", "", line) for line in code.replace("\\\n", " ").splitlines())
    return [" ".join(line.split()) for line in lines if line.strip()]


def find_commands(pattern):
    """Return the first group of `pattern` in each stage of each documented pipeline."""
    shell_examples = (example for example in EXAMPLES.values() if "language" not in example)
    lines = (line for example in shell_examples for line in split_lines(example["code"]))
    matches = (re.search(pattern, stage) for line in lines for stage in line.split(" | "))
    return sorted({match[1] for match in matches if match})


def apply_replacements(example):
    code = example["code"]
    for old, new in example.get("replace", {}).items():
        assert old in code
        code = code.replace(old, new)
    return example.get("before", "") + code + example.get("after", "")


def list_runnable_lines(example):
    return [
        line
        for line in split_lines(apply_replacements(example))
        if re.match(r"edgejscc |cat |python runtime/", line)
        and not any(substring in line for substring in example.get("parse_only", {}))
    ]


class ArgumentsParsed(BaseException):
    """Stops a program after it has parsed its arguments."""


@pytest.mark.parametrize("arguments", find_commands(r"(?:^|=\S+ |-m )edgejscc (.*)"))
def test_command_line_parses(cli, monkeypatch, arguments):
    def stop_command(self, context):
        raise ArgumentsParsed

    monkeypatch.setattr(TyperCommand, "invoke", stop_command)
    # A harmless command proves that the patch works, before one that names a remote host.
    for line in "inspect missing", arguments:
        with pytest.raises(ArgumentsParsed):
            pytest.fail(cli(*shlex.split(line)).err)


@pytest.mark.parametrize("line", find_commands(r"python3? ((?:bench|runtime)/.*)"))
def test_script_command_line_parses(workspace_template, monkeypatch, line):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse_args(*arguments)
        raise ArgumentsParsed

    script, *arguments = shlex.split(line)
    monkeypatch.chdir(workspace_template)  # some scripts open their bundles while parsing
    monkeypatch.setitem(sys.modules, "gnuradio", MagicMock())
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    monkeypatch.syspath_prepend((ROOT / script).parent)
    with pytest.raises(ArgumentsParsed):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def test_documented_extras_and_shell_scripts_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = ",".join(find_commands(r'pip install "\.\[(.*?)\]')).split(",")
    assert set(extras) <= set(project["optional-dependencies"])
    scripts = find_commands(r"((?:runtime|export|\.ci)/\S+\.sh)")
    assert scripts and [name for name in scripts if not (ROOT / name).is_file()] == []


def run_line(cli, line):
    if " | " in line or line.startswith("python "):
        python = shlex.quote(sys.executable)
        line = line.replace("python runtime/", f"{python} {shlex.quote(str(ROOT))}/runtime/")
        function = f'edgejscc() {{ {python} -m edgejscc "$@" {shlex.join(BACKEND_OPTIONS)}; }}'
        command = ["bash", "-o", "pipefail", "-c", f"{function}; {line}"]
        subprocess.run(command, check=True, timeout=300)
        return
    _, verb, *arguments = shlex.split(line)
    if "--backend" not in arguments and "--merge" not in arguments:
        arguments += QUICK_OPTIONS.get(verb, [])
    outcome = cli(verb, *arguments)
    assert outcome.code == 0, f"{line}\n{outcome.err}"


RUNNABLE_EXAMPLES = [
    name
    for name, example in EXAMPLES.items()
    if "language" in example or list_runnable_lines(example)
]


@pytest.mark.parametrize("name", RUNNABLE_EXAMPLES)
def test_example_runs(cli, workspace, assert_released_keys, name):
    example = EXAMPLES[name]
    outputs, records = example.get("outputs", []), example.get("records", {})
    Path("adapter.py").write_text(EXAMPLES["own-models.md:6"]["code"])
    if ".pack" in example["code"]:
        Path("packs").mkdir()
        for path, side in PACKS.items():
            run_line(cli, f"edgejscc pack bundles/starjscc-edge --side {side} -o {path}")
    for path in [path for pattern in outputs for path in workspace.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    if "language" in example:
        exec(compile(apply_replacements(example), name, "exec"), {"__name__": "example"})
    else:
        for line in list_runnable_lines(example):
            run_line(cli, line)

    assert [pattern for pattern in outputs if not any(workspace.glob(pattern))] == []
    for path, record_name in records.items():
        assert_released_keys(record_name, workspace / path)
    if "pair_id" in example:
        (manifest_path,) = (workspace / path for path in records if path.endswith("manifest.json"))
        assert json.loads(manifest_path.read_text())["pair_id"] == example["pair_id"]
