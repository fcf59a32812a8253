"""Reads this machine's identity and sensors, without changing any setting."""

from __future__ import annotations

import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from edgejscc.runtime.backends.base import count_usable_cores

ROOT = Path("/")
# Jetson Linux releases, for a board that lacks the nvidia-jetpack package.
_JETPACK_OF_RELEASE = {"35": "5", "36": "6", "38": "7", "39": "7"}
# This rail supplies the entire module. A board without it has one rail for each subsystem.
_INPUT_RAIL = "VDD_IN"
_SUBSYSTEM_RAILS = ("VDD_GPU_SOC", "VDD_CPU_CV", "VDD_GPU", "VDD_CPU_SOC_MSS", "VIN_SYS_5V0")


def _read_text(path: str | Path) -> str:
    """Return "" if the file is absent, or is a sensor that is powered down."""
    try:
        content = (ROOT / path).read_bytes()
    except OSError:
        return ""
    return (content or b"").decode(errors="replace").strip("\0 \n")


def _search_file(pattern: str, path: str) -> str:
    match = re.search(pattern, _read_text(path), re.MULTILINE)
    return ".".join(match.groups()) if match else ""


def _read_integer(path: Path) -> int | None:
    text = _read_text(path)
    return int(text) if re.fullmatch(r"-?[0-9]+", text) else None


def _read_max(paths: list[Path], unit: float) -> float | None:
    values = [value / unit for value in map(_read_integer, paths) if value is not None]
    return max(values, default=None)


def _query_nvidia_smi(query: str) -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    arguments = ["nvidia-smi", "--id=0", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
    process = subprocess.run(arguments, capture_output=True, text=True, check=False)
    return process.stdout.strip() if process.returncode == 0 else ""


def detect_board() -> str | None:
    """Return "jetson" or "rpi", or None for any other machine."""
    model = _read_text("proc/device-tree/model")
    if "Jetson" in model or _read_text("etc/nv_tegra_release"):
        return "jetson"
    return "rpi" if model.startswith("Raspberry Pi") else None


def get_machine_name() -> str:
    """Return the model of the board, or else of the CPU."""
    cpu = _search_file(r"^model name\s*: (.+)", "proc/cpuinfo")
    return _read_text("proc/device-tree/model") or cpu or platform.processor() or platform.machine()


def get_gpu_name() -> str:
    """Return the name of the first NVIDIA GPU, or "" if there is none."""
    return get_machine_name() if detect_board() == "jetson" else _query_nvidia_smi("name")


def read_gpu_memory_mb() -> float | None:
    """Return the GPU memory that all processes use. On a Jetson, that is the system memory."""
    if detect_board() == "jetson":
        sizes = [
            _search_file(rf"^Mem{key}:\s*(\d+)", "proc/meminfo") for key in ("Total", "Available")
        ]
        return (int(sizes[0]) - int(sizes[1])) * 1024 / 1e6 if all(sizes) else None
    used = _query_nvidia_smi("memory.used")
    return int(used) * 2**20 / 1e6 if used.isdigit() else None


def _read_power_mode() -> str:
    # Read nvpmodel's files, since the program may require root.
    mode = _search_file(r"pmode:0*(\d+)", "var/lib/nvpmodel/status")
    return _search_file(rf"^<\s*POWER_MODEL ID={mode} NAME=(\w+)", "etc/nvpmodel.conf") or mode


def _read_jetpack_version(release: str) -> str:
    pattern = r"^Package: nvidia-jetpack(?:-runtime)?\n(?:.+\n)*?Version: ([0-9.]+)"
    series = _JETPACK_OF_RELEASE.get(release.partition(".")[0])
    return _search_file(pattern, "var/lib/dpkg/status") or (f"{series}.x" if series else "")


def describe_machine() -> dict[str, str]:
    """Return the properties that affect timings, omitting those that are unknown."""
    properties = {
        "machine": get_machine_name(),
        "cores": str(count_usable_cores()),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "governor": _read_text("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"),
    }
    if detect_board() == "jetson":
        release = _search_file(r"^# R(\d+) .*?REVISION: ([0-9.]+)", "etc/nv_tegra_release")
        properties |= {"jetpack": _read_jetpack_version(release), "jetson_linux": release}
        properties |= {
            "power_mode": _read_power_mode(),
            "power_rails": " + ".join(_find_power_rails()),
        }
    else:
        properties["gpu"] = get_gpu_name()
    return {key: value for key, value in properties.items() if value}


def _find_power_rails() -> dict[str, tuple[Path, Path]]:
    """Return the INA3221 files (mV, mA) of the rails whose sum is the module's power."""
    rails = {}
    for label in sorted(ROOT.glob("sys/class/hwmon/*/in[123]_label")):
        channel = label.name[2]
        rails[_read_text(label)] = (
            label.with_name(f"in{channel}_input"),
            label.with_name(f"curr{channel}_input"),
        )
    names = (_INPUT_RAIL,) if _INPUT_RAIL in rails else _SUBSYSTEM_RAILS
    return {rail: rails[rail] for rail in names if rail in rails}


class SensorReading(NamedTuple):
    """Module power, and the maximum clocks and temperature. None means that there is no sensor."""

    watts: float | None
    cpu_mhz: float | None
    gpu_mhz: float | None
    celsius: float | None


class Sensors:
    """The power, clock and temperature sensors in sysfs."""

    def __init__(self) -> None:
        self._rails = list(_find_power_rails().values()) if detect_board() == "jetson" else []
        self._cpu = list(ROOT.glob("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq"))
        clocks = ROOT.glob("sys/class/devfreq/*/cur_freq")
        self._gpu = [path for path in clocks if re.search("gpu|ga10b", path.parent.name)]
        self._zones = list(ROOT.glob("sys/class/thermal/thermal_zone*/temp"))

    def read(self) -> SensorReading:
        """Read every sensor once."""
        return SensorReading(
            self._read_watts(),
            _read_max(self._cpu, 1e3),
            _read_max(self._gpu, 1e6),
            _read_max(self._zones, 1e3),
        )

    def _read_watts(self) -> float | None:
        total = 0.0
        for paths in self._rails:
            millivolts, milliamps = map(_read_integer, paths)
            if millivolts is None or milliamps is None:
                return None
            total += millivolts * milliamps / 1e6
        return total if self._rails else None
