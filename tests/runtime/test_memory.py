import subprocess
import sys

import pytest

# VmHWM is in kB. Unlike ru_maxrss, it does not inherit the peak of the parent process.
SCRIPT = """
import re, sys
from pathlib import Path
import numpy as np
from edgejscc import Encoder

encoder = Encoder(sys.argv[1], sys.argv[2], "int8", threads=1)
sizes = [(height, width) for height in range(96, 16, -8) for width in range(96, 16, -8)]
for batch in sizes[:10], sizes[10:]:
    for size in batch:
        encoder.encode(np.zeros((*size, 3), np.uint8))
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_peak_memory_is_bounded_over_many_image_sizes(edge_int8, backend):
    command = [sys.executable, "-c", SCRIPT, edge_int8, backend]
    before_kb, after_kb = map(int, subprocess.check_output(command).split())
    # Buffers add up to 50 MB. OpenVINO's default kernel cache would add over 200 MB.
    assert after_kb - before_kb < 100_000
