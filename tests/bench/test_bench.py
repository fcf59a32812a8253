import csv
import dataclasses
import json
import shutil

import pytest

from edgejscc.bench import machine, worker
from edgejscc.bench.report import BenchReport
from edgejscc.bundle import Bundle, ModuleCost, Variant
from edgejscc.bundle.pack import pack_component
from edgejscc.bundle.writer import InMemoryBundle, write_bundle
from edgejscc.errors import EdgeJsccError, EdgeJsccWarning
from edgejscc.runtime.execution import ExecutionConfig
from edgejscc.workflows import bench as workflow

OUTPUT_FORMATS = ("json", "csv", "latex")
QUICK_OPTIONS = ("--backend", "onnxruntime", "--threads", 1, "--size", "32x48")


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def make_rail_files(**watts):
    """INA3221 channels at 5 V."""
    return {
        f"sys/class/hwmon/hwmon1/{file}": text
        for channel, (label, power) in enumerate(watts.items(), 1)
        for file, text in {
            f"in{channel}_label": f"{label}\n",
            f"in{channel}_input": "5000\n",
            f"curr{channel}_input": f"{power * 200}\n",
        }.items()
    }


ORIN = {
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "proc/meminfo": "MemTotal:  8000000 kB\nMemFree: 1 kB\nMemAvailable:  7000000 kB\n",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n",
    "etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >\n< POWER_MODEL ID=2 NAME=MAXN_SUPER >\n",
    "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
    "var/lib/dpkg/status": "Version: 1\n\nPackage: nvidia-jetpack\nA: b\nVersion: 6.2+b7\n",
    "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": "1728000\n",
    "sys/class/devfreq/17000000.gpu/cur_freq": "1020000000\n",
    "sys/class/devfreq/15340000.vic/cur_freq": "2000000000\n",
    "sys/class/thermal/thermal_zone0/temp": "51500\n",
    "sys/class/thermal/thermal_zone1/temp": "",
}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    """An empty replacement for the root directory, which tests fill with a board's files."""
    monkeypatch.setattr(machine, "ROOT", tmp_path / "root")
    monkeypatch.setattr(machine, "_query_nvidia_smi", lambda query: "")
    return tmp_path / "root"


def test_measurements_are_written_in_every_format(edge_bundle, cli, tmp_path):
    outputs = [f"--{name}={tmp_path / name}" for name in OUTPUT_FORMATS]
    allocation = bytearray(b"x") * 500_000_000  # must not count toward the worker's peak
    code, out, _ = cli("bench", edge_bundle, *QUICK_OPTIONS, "--runs", 7, *outputs)
    del allocation
    assert code == 0 and "onnxruntime fp32" in out and "ESTIMATE" not in out
    rows, manifest = BenchReport.read(tmp_path / "json").rows, Bundle(edge_bundle).manifest
    assert [(row.part, row.kind, row.runs, row.threads) for row in rows] == [
        ("encoder", "measured", 7, 1),
        ("decoder", "measured", 7, 1),
    ]
    for row in rows:
        cost = manifest.costs[row.part]
        assert (row.parameters, row.flops) == (cost.parameters, 2 * cost.count_macs(32, 48))
        assert row.storage_mb == (edge_bundle / f"{row.part}.onnx").stat().st_size / 1e6
        assert 0 < row.p50_ms <= row.p95_ms <= row.p99_ms and row.cold_start_ms > 0
        assert 20 < row.peak_memory_mb < 400 and row.watts is None
    with (tmp_path / "csv").open() as file:
        assert [float(row["p50_ms"]) for row in csv.DictReader(file)] == [r.p50_ms for r in rows]
    assert f"& {rows[1].p50_ms:.2f} &" in (tmp_path / "latex").read_text()


def test_jetson_report_includes_power_and_configuration(edge_bundle, root, cli, tmp_path):
    files = ORIN | make_rail_files(VDD_IN=9, VDD_CPU_GPU_CV=4, VDD_SOC=2)
    write_tree(root, files)
    onboard = pack_component(edge_bundle, "onboard", tmp_path / "a.pack").path
    options = ("--device", "jetson", "--seconds", 0.6, "--json", tmp_path / "a.json")
    code, out, _ = cli("bench", onboard, *QUICK_OPTIONS, *options)
    assert code == 0 and "MAXN_SUPER" in out and "did not use the GPU" in out
    report = BenchReport.read(tmp_path / "a.json")
    (row,), (recorded,) = report.rows, report.machines
    assert (row.watts, row.cpu_mhz, row.gpu_mhz, row.celsius) == (9, 1728, 1020, 51.5)
    assert row.joules_per_image == pytest.approx(9 / row.images_per_s, 1e-3)
    assert (recorded["jetpack"], recorded["jetson_linux"]) == ("6.2", "36.4.3")
    assert row.machine == "NVIDIA Jetson Orin Nano Developer Kit"
    assert all((root / name).read_text() == text for name, text in files.items())


def test_board_detection_and_power_rail_sum(root):
    assert machine.detect_board() is None and machine.Sensors().read() == (None,) * 4
    write_tree(root, {"proc/device-tree/model": "Raspberry Pi 5 Model B Rev 1.0\0"})
    assert machine.detect_board() == "rpi"
    write_tree(root, ORIN | make_rail_files(VDD_GPU_SOC=10, VDD_CPU_CV=3, VIN_SYS_5V0=5))
    assert machine.Sensors().read().watts == 18 and machine.read_gpu_memory_mb() == 1024
    (root / "sys/class/hwmon/hwmon1/curr2_input").unlink()
    assert machine.Sensors().read().watts is None


def test_estimates_are_labeled_in_every_format(edge_bundle, cli, tmp_path):
    outputs = [f"--{name}={tmp_path / name}" for name in OUTPUT_FORMATS]
    code, out, _ = cli("bench", edge_bundle, "--device", "jetson,rpi", *outputs)
    assert code == 0 and "--device jetson --host USER@BOARD" in out
    for text in (out, *((tmp_path / name).read_text() for name in OUTPUT_FORMATS)):
        assert "estimate" in text.lower() and "specification" in text
        assert all(name in text for name in ("Orin Nano", "Orin NX", "AGX Orin", "Pi 4", "Pi 5"))
    rows = BenchReport.read(tmp_path / "json").rows
    assert all(r.kind == "estimate" and r.estimated_ms > 0 and r.p50_ms is None for r in rows)
    assert all((row.storage_mb is None) == (row.precision != "fp32") for row in rows)


def test_design_review_has_power_modes_and_ranges(edge_bundle, cli, tmp_path):
    out = cli("bench", edge_bundle, "--device", "jetson", "--json", tmp_path / "a").out
    rows = [r for r in BenchReport.read(tmp_path / "a").rows if r.part == "encoder"]
    fast, slow = (
        next(r for r in rows if (r.power_budget_watts, r.precision) == (watts, "fp16"))
        for watts in (15, 7)
    )
    for name in "network_ms", "host_ms", "joules", "memory_mb":
        low, high = (getattr(slow, f"estimated_{name}_{bound}") for bound in ("min", "max"))
        assert 0 < low < high and f"{low:g} to {high:g}" in out
    assert slow.estimated_network_ms_min == pytest.approx(slow.estimated_ms, rel=0.05)
    assert slow.estimated_ms > fast.estimated_ms
    assert slow.estimated_host_ms_min > fast.estimated_host_ms_min
    total_ms = slow.estimated_network_ms_max + slow.estimated_host_ms_max
    assert slow.estimated_joules_max == pytest.approx(7 * total_ms / 1e3, rel=0.1)


def test_rows_give_the_percentage_of_lowered_macs(edge_int8):
    options = workflow.BenchOptions("rpi")
    rows = workflow.bench([edge_int8], options).rows
    assert all(80 < row.reduced_mac_percent < 100 for row in rows if row.precision == "int8")
    assert {row.precision for row in rows if row.reduced_mac_percent is None} == {"fp32"}


def test_merge_combines_reports_without_duplicates(edge_bundle, cli, tmp_path):
    cli("bench", edge_bundle, "--device", "rpi", "--json", tmp_path / "a")
    estimated = BenchReport.read(tmp_path / "a")
    row = dataclasses.replace(
        estimated.rows[0], kind="measured", machine="=50%_\x1b", p50_ms=3.0, estimated_ms=None
    )
    (tmp_path / "b").write_text(json.dumps(BenchReport((row,)).to_json()), encoding="utf-8-sig")
    merge_options = [part for name in "aba" for part in ("--merge", tmp_path / name)]
    code, out, _ = cli("bench", *merge_options, "--json", tmp_path / "c")
    merged = BenchReport.read(tmp_path / "c")
    assert code == 0 and merged.rows == (*estimated.rows, row)
    assert "p50 ms" in out and "ESTIMATE ms" in out and "\x1b" not in out
    assert "'=50%" in merged.to_csv() and r"50\%\_" in merged.to_latex()


def test_default_bundle_for_a_gpu_is_exported_once(edge_bundle, tmp_path, monkeypatch):
    from edgejscc.workflows import export
    from edgejscc.workflows.bench import _find_or_export_bundles

    exported = []

    def copy_bundle(model, output, options):
        exported.append((model.name, str(output)))
        return export.ExportResult(Bundle(shutil.copytree(edge_bundle, output)), None, [])

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(export, "export", copy_bundle)
    assert list(map(str, _find_or_export_bundles(uses_gpu=False))) == ["starjscc-edge"]
    for uses_gpu in True, True, False:
        assert list(map(str, _find_or_export_bundles(uses_gpu))) == ["bundles/starjscc"]
    assert exported == [("starjscc", "bundles/starjscc")]


def test_report_includes_submodules_and_fp32_reference(edge_copy, monkeypatch):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_copy))
    costs = {**staged_bundle.manifest.costs, "encoder.backbone": ModuleCost(5, 2.0, 0)}
    staged_bundle.manifest = dataclasses.replace(
        staged_bundle.manifest, costs=costs, fp32_only=("decoder",)
    )
    staged_bundle.put_variant(Variant("onnx", "int8", {"encoder": "encoder.onnx"}))
    write_bundle(staged_bundle)
    jobs = []
    monkeypatch.setattr(
        workflow, "measure_component", lambda _, job: jobs.append(job) or BenchReport(())
    )
    options = workflow.BenchOptions("cpu", "onnxruntime", "int8", size=(8, 8))
    (part,) = workflow.bench([edge_copy], options).rows
    assert (part.part, part.kind, part.macs) == ("encoder.backbone", "counted", 128)
    assert [(job.component, job.execution.precision) for job in jobs] == [
        ("encoder", "int8"),
        ("encoder", "fp32"),
        ("decoder", "fp32"),
    ]


def test_auto_warns_of_failed_backend_and_continues(edge_bundle, monkeypatch):
    def fail_on_openvino(manifest, job):
        if job.execution.backend == "openvino":
            raise EdgeJsccError("crashed")
        return BenchReport((), notes=(workflow.P99_NOTE,))

    monkeypatch.setattr(workflow, "measure_component", fail_on_openvino)
    with pytest.warns(EdgeJsccWarning) as caught:
        report = workflow.bench([edge_bundle])
    assert workflow.P99_NOTE in report.notes
    assert all("not measured with openvino" in str(warning.message) for warning in caught)


def test_run_count_is_exact_or_at_least_minimum(edge_bundle):
    job = worker.BenchJob(
        str(edge_bundle), "decoder", ExecutionConfig("onnxruntime", "fp32"), (1, 9), 1, 3, 99
    )
    assert len(worker.run_job(job).latencies) == 3
    timed = dataclasses.replace(job, runs=None, seconds=0)
    assert len(worker.run_job(timed).latencies) == worker.MIN_RUNS


def test_backend_load_failure_is_error(edge_copy, cli):
    staged_bundle = InMemoryBundle.from_bundle(Bundle(edge_copy))
    staged_bundle.contents["encoder.onnx"] = b"no graph"
    write_bundle(staged_bundle)
    code, _, err = cli("bench", edge_copy, *QUICK_OPTIONS)
    assert code == 1 and "did not load" in err and "Traceback" not in err


def test_invalid_input_is_rejected_before_measurement(edge_bundle, cli, tmp_path):
    for name, text in {
        "list": "[]",
        "other": '{"format_version": 1}',
        "new": '{"format_version": 2}',
    }.items():
        (tmp_path / name).write_text(text)
    for arguments, message in [
        (["--device", "toaster"], "cpu, cuda, jetson, rpi"),
        (["--runs", 0], "--runs"),
        (["--seconds", "nan"], "--seconds"),
        (["--size", "99999x2"], "--size"),
        (["--precision", "int8"], "edgejscc export"),
        (["--device", "rpi", "--precision", "fp16"], "no fp16 estimate"),
        (["--json", edge_bundle / "manifest.json"], "a bundle's file"),
        (["--json", tmp_path], "a directory"),
        (["--json", tmp_path / "a", "--csv", tmp_path / "a"], "another output"),
        (["--merge", tmp_path / "absent"], "Cannot read"),
        (["--merge", tmp_path / "list"], "not a benchmark result"),
        (["--merge", tmp_path / "other"], "not a benchmark result"),
        (["--merge", tmp_path / "new"], "newer edgejscc"),
    ]:
        code, _, err = cli("bench", edge_bundle, *arguments)
        assert code == 2 and message in err and "Timing" not in err
