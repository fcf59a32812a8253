import json
import subprocess
import sys
from pathlib import Path

BENCH = Path(__file__).parents[2] / "bench"


def run_script(script, *arguments):
    command = [sys.executable, BENCH / script, *arguments]
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines()


def test_link_script_shows_that_spreading_reduces_the_loss(edge_bundle, photo_file):
    rows = run_script("link.py", edge_bundle, photo_file, "--threads", "1")[2:-1]
    costs = {name: float(cost) for name, _, cost, _ in (row.rsplit(None, 3) for row in rows)}
    assert costs["loss=5%"] < costs["loss=20%"] < costs["loss=20%, no link"]


def test_scene_script_measures_both_commands(edge_bundle):
    rows = list(
        map(json.loads, run_script("scene.py", edge_bundle, "--sides", "64", "--threads", "1")[1:])
    )
    assert [row["command"] for row in rows] == ["encode", "decode"]
    assert all(20 < row["peak_mb"] < 500 for row in rows)


def test_soak_script_writes_every_frame_across_a_restart(edge_bundle, tmp_path):
    options = "--loopback", "--frames", "12", "--pause-sender", "-o", tmp_path / "soak.json"
    result = json.loads(*run_script("soak.py", edge_bundle, *options))
    assert result["sent"] == result["written"] == 12
    assert result["lost"] == result["overwritten"] == result["crashes"] == 0
    assert result["min_psnr_db"] > 20
    assert json.loads((tmp_path / "soak.json").read_text())["result"] == result
