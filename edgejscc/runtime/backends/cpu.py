"""The CPU features that change a backend's arithmetic."""

from __future__ import annotations

import functools
import os
import platform
from pathlib import Path

# Vector, dot-product and reduced-precision extensions, as /proc/cpuinfo names them.
_X86_FEATURES = (
    *("avx2", "avx512bw", "avx_vnni", "avx512_vnni", "amx_int8"),
    *("avx512_bf16", "amx_bf16", "avx512_fp16"),
)
_ARM_FEATURES = ("asimdhp", "asimddp", "i8mm", "bf16", "sve", "sme")


@functools.cache
def get_cpu_features() -> tuple[str, ...]:
    """Return the extensions that this CPU has. The result is empty without /proc/cpuinfo."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return ()
    return tuple(name for name in (*_X86_FEATURES, *_ARM_FEATURES) if name in flags)


def get_isa_limit() -> str | None:
    """Return the instruction set to which the environment restricts oneDNN, if any."""
    return os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA")


def describe_cpu() -> str:
    """Return a name that is equal for CPUs on which the backends select the same kernels."""
    features = get_cpu_features() or (platform.processor(),)
    return " ".join(filter(None, (platform.machine(), *features, get_isa_limit())))


def can_saturate_int8() -> bool:
    """Return whether INT8 kernels may sum pairs of products in 16 bits, as x86 does without VNNI.

    2 * 255 * 127 overflows such a sum, and 2 * 255 * 64 does not.
    """
    is_x86 = platform.machine().lower() in ("x86_64", "amd64", "i386", "i686", "x86")
    has_vnni = bool({"avx_vnni", "avx512_vnni"}.intersection(get_cpu_features()))
    return is_x86 and (not has_vnni or get_isa_limit() is not None)
