"""PyTorch's kinds of model file, beside torch called directly."""

import os
import signal
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import MIB, eventually
from support.frameworks import (
    BATCH_OF_FOUR,
    add_script,
    at_once,
    bytes_read,
    executions,
    floats,
    infer,
    memory,
    port,
    version_folder,
    workers,
)
from support.serving import serving
from torch import Tensor, nn

import tensorferry as ferry
from tensorferry._stub.backends.ports import Port
from tensorferry._stub.backends.pytorch.binding import REQUIRED, Arguments, Results
from tensorferry._stub.execution import PlainError

A, B = floats(1, 3, seed=1), floats(1, 3, seed=2)


def ports(inputs, outputs, dims=3):
    sides = [("input", it) for it in inputs.split()] + [("output", it) for it in outputs.split()]
    return "".join(port(side, name, dims) for side, name in sides)


class Difference(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.9)

    def forward(self, a, b, scale: float = 1.0):
        return self.dropout(a - b) * scale, a * b


class FromDict(nn.Module):
    def forward(self, inputs: dict[str, Tensor]):
        return {"product": inputs["a"] * inputs["b"], "difference": inputs["a"] - inputs["b"]}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(MIB))

    def forward(self, x):
        return self.counts.add_(1)[:1]


class Best(nn.Module):
    """It fails on zeros, as a detector may when it finds nothing, and it reuses its output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("best", torch.zeros(1, 1))

    def forward(self, x):
        return self.best.copy_(x[x > 0].max())


class Shout(nn.Module):
    def forward(self, words: list[str]):
        return [it.upper() for it in words]


class Nested(nn.Module):
    def forward(self, a, pair, *, mask, double=True):
        return {"sum": a + pair["b"] * (2 if double else 1), "rest": (a, a * mask)}


MODULE = """
import torch
class Part(torch.nn.Module):
    def forward(self, x): return -x
class Whole(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.part = torch.nn.Linear(3, 3), Part()
    def forward(self, x): return self.part(self.linear(x))
"""
LINEAR = nn.Linear(3, 3)
BATCH = "max_batch_size: 4\n"

REFUSED = {
    "swapped": (
        BATCH + ports("b z", "y"),
        Difference(),
        "input 'b' could be bound to the wrong place",
    ),
    "wrong_type": (BATCH + port("input", "x", 3, "FP64") + port("output", "y", 3), LINEAR, "dtype"),
    "wrong_shape": (
        BATCH + port("input", "x", 4) + port("output", "y", 3),
        LINEAR,
        "cannot be multiplied",
    ),
    "wrong_output": (
        BATCH + port("input", "x", 3) + port("output", "y", 3, "INT64"),
        LINEAR,
        "output 'y' is TYPE_FP32 [1, 3] in a trial run",
    ),
    "no_config": (None, LINEAR, "config.pbtxt must give the name, data_type and dims"),
}
DAMAGED = {"cut": "cut short", "flipped": "Bad CRC", "state_dict": "torch.save"}


def add_exported(models, name, config=None):
    rows, one = torch.export.Dim("rows"), torch.ones(2, 3)
    shapes = {"a": {0: rows}, "pair": {"b": {0: rows}}, "mask": {0: rows}, "double": None}
    arguments = (one, {"b": one.clone()}), {"mask": one.clone(), "double": True}
    program = torch.export.export(Nested(), *arguments, dynamic_shapes=shapes)
    torch.export.save(program, version_folder(models, name, config) / "model.pt2")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("pytorch") / "models"
    add_script(
        models, "batched", Difference(), BATCH_OF_FOUR + ports("in__1 in__0", "out__1 out__0")
    )
    add_script(models, "dict", FromDict(), BATCH + ports("b a", "difference product"))
    two = "instance_group { kind: KIND_CPU count: 2 }"
    add_script(models, "counter", Counter(), ports("x", "y", 1) + two)
    strings = port("input", "words", -1, "STRING") + port("output", "y", -1, "STRING")
    add_script(models, "shout", Shout(), strings)
    add_script(
        models, "best", Best(), BATCH_OF_FOUR + port("input", "x", 3) + port("output", "y", 1)
    )
    add_exported(models, "exported")
    add_exported(
        models, "paths", BATCH + ports("KWARGS[mask] ARGS[1][b] ARGS[0]", "RESULT[rest][1]")
    )
    code = 'backend: "pytorch" runtime: "model.py" default_model_filename: "net.py"\n'
    folder = version_folder(models, "module", code + BATCH + ports("x", "y"))
    (folder / "net.py").write_text(MODULE)
    torch.save(nn.ModuleDict({"linear": LINEAR}).state_dict(), folder / "net.pt")
    for name, (config, module, _) in REFUSED.items():
        add_script(models, name, module, config)
    cut, flipped, state = (
        add_script(models, it, LINEAR, BATCH + ports("x", "y")) for it in DAMAGED
    )
    cut.write_bytes(cut.read_bytes()[:-100])
    weights = LINEAR.weight.detach().numpy().tobytes()
    flipped.write_bytes(flipped.read_bytes().replace(weights, weights[::-1]))
    torch.save(LINEAR.state_dict(), state)
    # Each loads at its first request, so that no test waits for them all.
    with serving(models, "--model-control-mode=on-demand") as server:
        yield server


def test_a_batch_is_one_run_in_eval_mode_with_inputs_and_outputs_by_number(server):
    ask = lambda seed: infer(server, "batched", in__0=floats(1, 3, seed=seed), in__1=B)  # noqa: E731
    for seed, got in enumerate(at_once(ask, *range(4))):
        a = floats(1, 3, seed=seed)
        assert (got["out__0"] == a - B).all() and (got["out__1"] == a * B).all()
    assert executions(server, "batched") == 1
    assert server.ask("batched")[1]["platform"] == "pytorch_libtorch"


def test_dicts_and_strings(server):
    got = infer(server, "dict", a=A, b=B)
    assert (got["difference"] == A - B).all() and (got["product"] == A * B).all()
    assert infer(server, "shout", words=np.array([b"a", b"bc"], object))["y"].tolist() == [
        b"A",
        b"BC",
    ]


def test_a_model_that_fails_on_zeros_serves_and_no_run_changes_anothers_output(server):
    ask = lambda most: infer(server, "best", x=np.float32([[0, most, 0]]))["y"].item()  # noqa: E731
    assert at_once(ask, 1, 2, 3, 4) == [1, 2, 3, 4]


def test_a_write_to_a_buffer_affects_neither_another_instance_nor_the_first_request(server):
    counts = [infer(server, "counter", x=A[0, :1])["y"].item() for _ in range(6)]
    assert counts == [1, 1, 2, 2, 3, 3]


def test_an_exported_program_completes_its_config_and_takes_paths(server):
    config = server.ask("exported/config")[1]
    assert [it["name"] for it in config["input"]] == ["INPUT__0", "INPUT__1", "INPUT__2"]
    assert (config["platform"], config["max_batch_size"]) == ("torch_aoti", 4)
    got = infer(server, "exported", INPUT__0=A, INPUT__1=B, INPUT__2=-B)
    assert (got["OUTPUT__0"] == A + 2 * B).all() and (got["OUTPUT__2"] == A * -B).all()
    got = infer(server, "paths", **{"ARGS[0]": A, "ARGS[1][b]": B, "KWARGS[mask]": -B})
    assert list(got) == ["RESULT[rest][1]"] and (got["RESULT[rest][1]"] == A * -B).all()


def test_a_module_in_python_gets_its_weights_from_the_file_of_its_name(server):
    assert (
        infer(server, "module", x=A)["y"] == -LINEAR(torch.from_numpy(A)).detach().numpy()
    ).all()


@pytest.mark.parametrize("model", [*REFUSED, *DAMAGED])
def test_a_load_fails_with_the_file_and_the_cause(server, model):
    status, answer = server.ask(f"{model}/config")
    cause = DAMAGED.get(model) or REFUSED[model][2]
    assert status != 200 and f"{model}/1/model.pt: " in answer["error"] and cause in answer["error"]


def named(*names, **options):
    return [Port(it, "TYPE_FP32", (1,), **options) for it in names]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("b a", "a b -"),
        ("a c b", "a b c"),
        ("x__1 x__0", "x__0 x__1 -"),
        ("p q", "p q -"),
        ("a q", "a q -"),
        ("b q", "wrong place"),
        ("x__1 q", "wrong place"),
        ("x__0 y__0", "wrong place"),
        ("x__1 x__2", "needs the argument 'a'"),
        ("a", "needs the argument 'b'"),
        ("p q r s", "forward takes only"),
    ],
)
def test_inputs_bind_by_name_number_or_order_and_never_against_a_name(names, expected):
    try:
        arguments = Arguments(named(*names.split()), {"a": REQUIRED, "b": REQUIRED, "c": "-"})
        assert " ".join(arguments({it: it for it in names.split()})) == expected
    except PlainError as error:
        assert expected in str(error)


def test_a_control_or_state_binds_by_its_own_name_or_number():
    ports = named("c") + named("START__0", "b", is_implicit=True)
    arguments = Arguments(ports, dict.fromkeys("abc", REQUIRED))
    assert arguments({it.name: it.name for it in ports}) == ["START__0", "b", "c"]
    results = Results(named("y") + named("next__2", is_implicit=True))
    assert results((1, 2, 3), ["y", "next__2"]) == [1, 3]


def test_outputs_bind_by_field_and_a_state_needs_its_number():
    pair = NamedTuple("Pair", [("left", int), ("right", int)])(1, 2)
    assert Results(named("right"))(pair, ["right"]) == [2]
    with pytest.raises(PlainError, match="wrong place"):
        Results(named("y") + named("state", is_implicit=True))((1, 2), ["y"])
    with pytest.raises(PlainError, match="returns only 2"):
        Results(named("y__2"))((1, 2), ["y__2"])


def test_a_compiled_package_serves_and_refuses_a_config_of_another_type(repository, serve):
    folder = version_folder(repository, "compiled", BATCH + ports("INPUT__0", "RESULT"))
    shapes = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(LINEAR, (torch.ones(2, 3),), dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    wrong = BATCH + port("input", "INPUT__0", 3, "INT32") + port("output", "OUTPUT__0", 3)
    os.link(folder / "model.pt2", version_folder(repository, "wrong", wrong) / "model.pt2")
    server, x = serve("--exit-on-error=false"), floats(3, 3)
    expected = LINEAR(torch.from_numpy(x)).detach()
    for rows in (3, 1):
        got = infer(server, "compiled", INPUT__0=x[:rows])["RESULT"]
        np.testing.assert_allclose(got, expected[:rows], atol=1e-6)
    assert "unmatched dtype" in server.states()["wrong"]


def test_bfloat16_passes_through(repository):
    config = port("input", "x", 3, "BF16") + port("output", "y", 3, "BF16")
    add_script(repository, "relu", nn.ReLU(), config)
    x = torch.tensor([-1, 0.5, 3], dtype=torch.bfloat16)
    with ferry.Server(repository) as server:
        assert torch.equal(torch.from_dlpack(server.infer("relu", {"x": x}).wait()["y"]), x.relu())


@pytest.mark.parametrize("freeze", [False, True])
def test_four_instances_hold_one_copy_of_the_weights(repository, serve, freeze):
    for name, width in (("large", 4096), ("small", 256)):
        module = nn.Sequential(*(nn.Linear(width, width) for _ in range(2)))
        config = (
            ports("x", "y", width)
            + f"instance_group {{ kind: KIND_CPU count: {4 if name == 'large' else 1} }}"
        )
        add_script(repository, name, module, config, freeze)
        if name == "large":
            expected = module(torch.from_numpy(x := floats(width))).detach()
    server = serve()
    for _ in range(12):
        np.testing.assert_allclose(infer(server, "large", x=x)["y"], expected, atol=1e-5)
        infer(server, "small", x=x[:256])
    large, small = workers(server, "large"), workers(server, "small")
    private = memory(large, "Anonymous") - 4 * memory(small, "Anonymous")
    assert private < 0.3 * 128 * MIB and len({mapped_weights(it) for it in large}) == 1
    if not freeze:
        os.kill(large[0], signal.SIGKILL)
        eventually(lambda: "is back" in server.log)
        (new,) = set(workers(server, "large")) - set(large)
        assert bytes_read(new) < bytes_read(small[0]) + 32 * MIB


def mapped_weights(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    (path,) = {it.split()[-1] for it in lines if it.endswith("/weights/weights")}
    return path
