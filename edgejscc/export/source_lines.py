"""Map traced operators to the lines of the user's code that call them."""

from __future__ import annotations

import re
import traceback

import onnx

from edgejscc.models.adapters.external import format_user_location

# The key of `find_source_lines`' result in a traced model's `meta`, which is never serialized.
SOURCE_LINES_KEY = "edgejscc.source_lines"
_FRAME_PATTERN = re.compile(r'File "(.+?)", line (\d+)')


def parse_user_location(stack_trace: str) -> str:
    """Return " at FILE:LINE" for the user's innermost frame in a formatted trace, or ""."""
    return format_user_location(
        traceback.FrameSummary(file_name, int(line), "", lookup_line=False)
        for file_name, line in _FRAME_PATTERN.findall(stack_trace)
    )


def find_error_location(error: BaseException) -> str:
    """Return `parse_user_location` for the node whose translation to ONNX raised `error`."""
    frames = traceback.walk_tb(error.__traceback__)
    nodes = (frame.f_locals.get("node") for frame, _ in frames)
    return parse_user_location("".join(getattr(n, "stack_trace", None) or "" for n in nodes))


def find_source_lines(exported: onnx.ModelProto) -> dict[str, list[str]]:
    """Return the distinct results of `parse_user_location` for each operator type."""
    traces = {
        (node.op_type, entry.value): None
        for node in exported.graph.node
        for entry in node.metadata_props
        if entry.key == "pkg.torch.onnx.stack_trace"
    }
    lines: dict[str, list[str]] = {}
    for op_type, stack_trace in traces:
        location = parse_user_location(stack_trace)
        if location and location not in lines.setdefault(op_type, []):
            lines[op_type].append(location)
    return lines
