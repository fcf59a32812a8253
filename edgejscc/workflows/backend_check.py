"""Checks one backend. `doctor` runs this module as a subprocess, since a backend may crash."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from edgejscc.bundle import Bundle
from edgejscc.enums import Backend, Choice, Component, Device
from edgejscc.errors import summarize_error
from edgejscc.records import to_json
from edgejscc.runtime.backends import BACKENDS
from edgejscc.runtime.component import SessionLoadError
from edgejscc.runtime.execution import EXECUTION_PRIORITY, ExecutionConfig
from edgejscc.runtime.pair import open_component
from edgejscc.runtime.selftest import run_self_test


class Status(Choice):
    """The severity of a finding. Only PROBLEM makes `doctor` fail."""

    OK = "ok"
    NOTE = "note"
    PROBLEM = "PROBLEM"


@dataclass(frozen=True)
class Finding:
    """The result of one check. The fields are JSON keys, and `remedy` is a hint for the user."""

    status: Status
    subject: str
    text: str
    remedy: str = ""


def make_installation_problem(backend: Backend, text: str) -> Finding:
    """Return the finding for a backend that is installed but unusable, with a reinstall hint."""
    extra = BACKENDS[backend].extra
    hint = f'In a new environment, run in the checkout: pip install ".[{extra}]"'
    if backend == Backend.TENSORRT:
        hint = "Install the TensorRT and cuda-bindings versions for this driver: docs/boards.md."
    return Finding(Status.PROBLEM, backend, text, hint)


def _format_failure_hint(bundle: Bundle, execution: ExecutionConfig) -> str:
    if execution.backend == Backend.TENSORRT:
        return f"Run: edgejscc build {bundle.path} --precision {execution.precision}"
    if execution.device == Device.CUDA:
        return "Install the CUDA and cuDNN that this onnxruntime-gpu needs, or pass `device=cpu`."
    return "Select another `backend` or `precision`, and report this output as a bug."


def _check_component(bundle: Bundle, component: Component, execution: ExecutionConfig) -> Finding:
    subject = f"{component}, {execution}"
    try:
        relative_error = run_self_test(open_component(bundle, component, execution))
        return Finding(Status.OK, subject, f"self-test passed, relative error {relative_error:.1g}")
    except SessionLoadError as error:
        text = error.args[0]
    except Exception as error:  # each backend has its own exception types
        text = summarize_error(error)
    return Finding(Status.PROBLEM, subject, text, _format_failure_hint(bundle, execution))


def _describe_executions(executions: list[ExecutionConfig]) -> str:
    precisions: dict[Device, list[str]] = defaultdict(list)
    for execution in executions:
        precisions[execution.device].append(execution.precision)
    return "; ".join(f"{', '.join(names)} on {device}" for device, names in precisions.items())


def check_backend(backend: Backend, bundle: Bundle | None = None) -> Iterator[Finding]:
    """Yield whether `backend` loads, and then each self-test of `bundle` that it can run."""
    try:
        BACKENDS[backend].import_backend_module()
        unavailable_reasons = {
            execution: execution.get_unavailable_reason()
            for execution in EXECUTION_PRIORITY
            if execution.backend == backend
        }
    except Exception as error:
        yield make_installation_problem(backend, f"does not load: {summarize_error(error)}")
        return
    executions = [execution for execution, reason in unavailable_reasons.items() if reason is None]
    if not executions:
        yield make_installation_problem(backend, str(next(iter(unavailable_reasons.values()))))
        return
    yield Finding(Status.OK, backend, f"loads, for {_describe_executions(executions)}")
    if bundle is None:
        return
    for execution in executions:
        variant = execution.get_variant(bundle.manifest)
        for component in Component:
            if (
                variant
                and component in variant.graphs
                and execution.can_run(bundle.manifest, component)
            ):
                yield _check_component(bundle, component, execution)


if __name__ == "__main__":
    for finding in check_backend(Backend(sys.argv[1]), *map(Bundle, sys.argv[2:])):
        # On a separate line, since backends also write to standard output.
        print("\n" + json.dumps(to_json(finding)), flush=True)
