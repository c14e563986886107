"""examples/pipeline, against the same network run directly."""

import io

import numpy as np
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from support import ROOT, TIMEOUT
from torchvision.transforms import functional

import tensorferry as ferry


@pytest.fixture(scope="module")
def network():
    """Loaded before the server starts, so that the first download is not counted against it."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    (network := torchvision.models.resnet18().eval()).load_state_dict(weights)
    return network


@pytest.fixture(scope="module")
def server(network):
    with ferry.Server(ROOT / "examples/pipeline") as server:
        yield server


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("model", ["classify", "classify_by_calls"])
def test_the_pipeline_says_what_the_network_does(server, network, model):
    squares = np.kron(np.indices((8, 8)).sum(0) % 2 * 255, np.ones((28, 28))).astype("u1")
    images = [Image.fromarray(squares), Image.effect_mandelbrot((224, 224), (-2, -1, 1, 1), 50)]
    pixels = torch.stack([functional.to_tensor(it.convert("RGB")) for it in images])
    pixels = functional.normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    scores, classes = network(pixels).detach().softmax(1).topk(5)
    names = np.array(torchvision.models.ResNet18_Weights.IMAGENET1K_V1.meta["categories"], "S")

    broken = server.infer(model, {"image": [[png(images[0])], [b"no image"]]})
    outputs = server.infer(model, {"image": [[png(it)] for it in images]}).wait(TIMEOUT)
    assert outputs["labels"].tolist() == names[classes.numpy()].tolist()
    assert outputs["scores"] == pytest.approx(scores.numpy(), rel=1e-3)
    with pytest.raises(ferry.Error, match="image 1 cannot be decoded") as caught:
        broken.wait(TIMEOUT)
    assert caught.value.code == "INVALID_ARG"
