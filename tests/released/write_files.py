"""Write one of each file that later releases must open, with the edgejscc that is installed.

    python tests/released/write_files.py tests/released/VERSION

Run it once, from the released commit. The models are tiny and untrained. Delete
run/state.safetensors (590 kB) if its layout is that of the release before.
"""

import os
import shutil
import socket
import sys
from pathlib import Path

import numpy as np
import onnx
import timm
import torch

from edgejscc import Decoder, Encoder, models
from edgejscc.cli import main
from edgejscc.imaging.io import read_image, write_image
from edgejscc.imaging.patterns import load_sample_photo, make_test_pattern
from edgejscc.models.checkpoint import save_checkpoint

COMMANDS = (
    "export --model starjscc-edge --checkpoint weights.safetensors -o bundle",
    "train images --validation card.png --model starjscc-edge --checkpoint weights.safetensors "
    "--qat --crops 32 --steps 2 -o run",
    "export --model starjscc-edge --checkpoint run/weights.safetensors --precision int8 "
    "--max-drop 1 -o int8",
    "pack bundle --side ground -o ground.pack",
    "encode bundle card.png --format ci16 --symbol-rate 1e6 -o sent --backend onnxruntime",
    "channel sent.sigmf-meta --snr 20 --channel gain=-6,phase=40 --seed 1 -o heard",
    "decode ground.pack heard.sigmf-meta -o heard.png --backend onnxruntime",
    "bench bundle --size 16x16 --runs 1 --device jetson --json bench.json",
    "import encoder.onnx decoder.onnx -o imported --snr 0,20 --stride 4 --power 2",
    "train classes --validation held-out --model cam --checkpoint classifier.safetensors "
    "--batch 2 --steps 2 -o classifier-run",
    "export --model cam --checkpoint classifier-run/weights.safetensors -o classifier",
    "export --model cam --checkpoint detector.safetensors -o detector",
)
ONNX_GRAPHS = {
    "encoder.onnx": """(float[1,3,h,w] image) => (float[1,16,r,c] code) {
        features = Conv <strides = [4, 4]> (image, kernel)
        squares = Mul (features, features)
        power = ReduceMean (squares)
        amplitude = Sqrt (power)
        code = Div (features, amplitude)
    }""",
    "decoder.onnx": """(float[1,16,r,c] code) => (float[1,3,h,w] image) {
        image = ConvTranspose <strides = [4, 4]> (code, kernel)
    }""",
}


def run_command(command):
    try:
        main(command.split())
    except SystemExit as exited:
        if exited.code:
            raise


def write_codec_inputs():
    model = models.build("starjscc-edge", bands=1, encoder=(8, 8, 1), decoder=(8, 8, 1))
    for parameter in model.parameters():  # so that the SNR and the rate matter
        parameter.data += 0.03 * torch.randn_like(parameter)
    save_checkpoint(model, Path("weights.safetensors"), torch.float16)
    write_image("card.png", make_test_pattern(61, 75, 1))
    write_image("images/card.png", make_test_pattern(48, 48, 1))
    write_image("photo.png", load_sample_photo("astronaut")[40:296:4, 96:352:4])


def write_task_inputs():
    """Write checkpoints that contain their backbone, so that they load without a download."""
    torch.save(timm.create_model("test_byobnet").state_dict(), "backbone.pth")
    common = {"backbone": "test_byobnet", "backbone_weights": "backbone.pth", "fine_tune": True}
    common |= {"feature_stride": 2, "restorer": False, "classes": ("field", "sea")}
    classifier = models.build("cam", image_size=16, input_size=16, **common)
    save_checkpoint(classifier, Path("classifier.safetensors"), torch.float16)
    head = {"width": 4, "hidden": 8, "context": 1, "anchor_sizes": (3,), "roi_size": 2, "crop": 64}
    detector = models.build("cam", task="obb", **head, **common | {"feature_stride": 4})
    save_checkpoint(detector, Path("detector.safetensors"), torch.float16)
    Path("backbone.pth").unlink()
    for index, name in enumerate(["field/0", "field/1", "sea/0", "sea/1"]):
        for directory, offset in ("classes", 40), ("held-out", 50):
            pixels = np.full((16, 16, 3), offset + 50 * index, np.uint8)
            write_image(f"{directory}/{name}.png", pixels)


def write_onnx_pair():
    kernel = np.random.default_rng(0).normal(0, 0.1, (16, 3, 4, 4)).astype(np.float32)
    for name, graph in ONNX_GRAPHS.items():
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> main {graph}')
        model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
        onnx.save(model, name)


def write_datagrams():
    """Capture what `send` emits for card.png, on the loopback interface."""
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        run_command(f"send bundle card.png --to 127.0.0.1:{port} --backend onnxruntime")
        listener.setblocking(False)
        datagrams = []
        try:
            while True:
                datagrams.append(np.frombuffer(listener.recv(65536), np.uint8))
        except BlockingIOError:
            np.savez_compressed("datagrams.npz", *datagrams)


@torch.no_grad()
def write_golden_outputs():
    """Store each shipped encoder's code for photo.png, and the runtime's symbols and output."""
    photo = read_image("photo.png")
    image = torch.tensor(photo).permute(2, 0, 1)[None] / 255
    arrays = {}
    for name in models.NAMES:
        model = models.load(name)
        numerator, denominator = map(int, model.config.cbr_range[0].split("/"))
        code = model.encoder(image, torch.tensor([10.0]), torch.tensor([numerator / denominator]))
        arrays[name] = code.numpy().astype(np.float16)
    run_command("export --model starjscc-edge -o shipped")
    # 45 x 59 is no multiple of the stride, so the frame is padded and punctured.
    frame = Encoder("shipped", "onnxruntime", "fp32").encode(photo[:45, :59], snr_db=7, cbr="1/6")
    decoded = Decoder("shipped", "onnxruntime", "fp32").decode(frame, snr_db=7)
    shutil.rmtree("shipped")
    np.savez_compressed("golden.npz", symbols=frame.symbols, decoded=decoded, **arrays)


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    os.chdir(sys.argv[1])
    torch.manual_seed(0)
    write_codec_inputs()
    write_task_inputs()
    write_onnx_pair()
    for command in COMMANDS:
        run_command(command)
    write_datagrams()
    write_golden_outputs()
    for path in Path("classifier-run").glob("cache-*"):
        path.unlink()
