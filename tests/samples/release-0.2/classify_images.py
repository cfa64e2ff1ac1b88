"""Image classification with ResNet-50. A second process writes frames into shareable buffers, and the
preprocessing writes straight into the graph's registered input."""

import argparse
import multiprocessing
import tempfile
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import qnn_exec as qe
import sharedmem as sm

MODEL, SIDE = "microsoft/resnet-50", 224
MEAN, DEVIATION = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
# (pixel / 255 - MEAN) / DEVIATION, as one multiplication and one addition.
SCALE, BIAS = 1 / (255 * DEVIATION), -MEAN / DEVIATION


def camera(paths: list[str], frames: list[sm.Tensor], channel) -> None:
    """Fills whichever frame the other end has finished with. Only an index crosses the pipe."""
    for path in paths:
        index = channel.recv()
        frames[index].numpy()[...] = ImageOps.fit(Image.open(path).convert("RGB"), (SIDE, SIDE))
        channel.send(index)


def compile_model(model, backend: str) -> qe.Context:
    import torch

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path, example = Path(folder, "resnet.onnx"), (torch.zeros(1, 3, SIDE, SIDE),)
        torch.onnx.export(model, example, path, input_names=["pixels"], output_names=["logits"], dynamo=False)
        return qe.compile_onnx(path, backend=backend)


def main() -> None:
    import torch
    from matplotlib.cbook import get_sample_data
    from transformers import ResNetForImageClassification

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="*", default=[get_sample_data("grace_hopper.jpg", asfileobj=False)])
    parser.add_argument("--backend", default="sim", help="htp on a device")
    arguments = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    frames = [sm.Tensor((SIDE, SIDE, 3), "uint8", shareable=True) for _ in range(2)]
    channel, far_end = spawn.Pipe()
    spawn.Process(target=camera, args=(arguments.images, frames, far_end), daemon=True).start()
    far_end.close()
    for index in range(min(len(frames), len(arguments.images))):
        channel.send(index)

    model = ResNetForImageClassification.from_pretrained(MODEL).eval()
    labels = model.config.id2label
    with compile_model(model, arguments.backend) as context, sm.profile() as profile, torch.no_grad():
        step = context.graph().bind()
        pixels = step.inputs["pixels"]
        for number, path in enumerate(arguments.images):
            index = channel.recv()
            sm.convert(frames[index].numpy().transpose(2, 0, 1), pixels[0], SCALE, BIAS)
            if number + len(frames) < len(arguments.images):
                channel.send(index)
            on_qnn, on_torch = step.run()["logits"].argmax(), model(torch.from_numpy(pixels)).logits.argmax()
            print(f"{Path(path).name} | QNN: {labels[on_qnn]} | torch: {labels[int(on_torch)]}")
    print(f"\n{profile}")


if __name__ == "__main__":
    main()
