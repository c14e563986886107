"""Calls between models, ensembles and the names that models import, here and under Triton."""

import json

import pytest
from parity_support import agree, answers, both_serving, same, shared_fields
from support.pipelines import COUNT, add_callers, add_ensemble, add_ensembles, add_step
from support.serving import script, tensor

ENSEMBLES = ["chain", "diamond", "fork", "optional", "piped", "rebatched"]
BROKEN = {
    "missing_step": ["absent x=x -> y=y"],
    "cycle": ["add a=x b=c -> y=y", "bump x=y -> y=c"],
    "unwritten": ["bump x=nothing -> y=y"],
    "no_output": ["bump x=x -> y=other"],
    "unmapped": ["add b=x -> y=y"],
    "wrong_input": ["bump x=x q=x -> y=y"],
    "wrong_output": ["bump x=x -> q=y"],
    "two_writers": ["bump x=x -> y=y", "check x=x -> y=y"],
    "unused": ["bump x=x -> y=y", "check x=x -> y=z"],
}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    add_callers(models := folder / "models")
    add_ensembles(models)
    add_step(models, "batched", "return [out(y=x[:, ::-1])]", more="max_batch_size: 4")
    add_ensemble(models, "rebatched", "batched x=x -> y=a", "bump x=a -> y=y")
    add_ensemble(models, "counted", "chain x=x -> y=y")
    add_ensemble(models, "piped", "spread x=x -> y=a", "bump x=a -> y=y")
    add_ensemble(models, "wrong_type", "bump x=x -> y=y", datatype="FP32")
    for name, steps in BROKEN.items():
        add_ensemble(models, name, *steps)
    # Triton may never let go of a request whose one branch failed, and would wait for it at exit.
    flags = "--exit-on-error=false", "--exit-timeout-secs=2"
    with both_serving("pipelines", models, *flags) as servers:
        yield servers


def ints(*outputs, **inputs):
    described = [tensor(name, "INT32", [len(data)], data) for name, data in inputs.items()]
    return {"inputs": described, "outputs": [{"name": name} for name in outputs], "id": "7"}


@pytest.mark.parametrize("model", ENSEMBLES)
def test_an_ensembles_description(both, model):
    agree(both, model)
    agree(both, f"{model}/ready")
    ours, theirs = answers(both, lambda it: it.ask(f"{model}/config")[1])
    assert shared_fields(ours, theirs) == theirs and ours.keys() == theirs.keys()


@pytest.mark.parametrize("model", [*BROKEN, "wrong_type"])
def test_the_same_ensembles_do_not_load(both, model):
    assert answers(both, lambda it: it.is_ready(model)) == [False, False]


@pytest.mark.parametrize(
    ("model", "body", "phrase"),
    [
        ("chain", ints("y", x=[1, 5]), None),
        ("chain", ints("y", w=[1]), "input"),
        ("chain", ints("z", x=[1]), "unexpected inference output 'z'"),
        ("diamond", ints("y", x=[10]), None),
        (
            "chain",
            ints("y", x=[1]) | {"parameters": {"sequence_id": 5, "sequence_end": True}},
            None,
        ),
        ("chain", ints("y", x=[1]) | {"parameters": {"sequence_id": "five"}}, None),
        ("fork", ints("z", x=[10]), None),
        ("fork", ints("y", x=[-5]), None),
        ("fork", ints("y", "z", x=[-5]), "in ensemble 'fork', negative"),
        ("optional", ints("y", x=[1]), None),
        ("optional", ints("y", x=[1], w=[2]), None),
        ("rebatched", ints("y", x=[1, 2, 3]), None),
        ("piped", ints("y", x=[1]), "decoupled transaction policy"),
    ],
)
def test_an_ensembles_answer(both, model, body, phrase):
    agree(both, f"{model}/infer", body, phrase=phrase)


def test_an_ensembles_stream(both):
    agree(both, "piped/generate_stream", {"x": [1, 2, 3]})


def test_an_ensembles_statistics(both):
    def counts(server):
        (it,) = server.ask("counted/stats")[1]["model_stats"]
        return (
            it["inference_count"],
            it["execution_count"],
            it["inference_stats"]["success"]["count"],
        )

    assert same(both, lambda it: it.ask("counted/infer", ints("y", x=[1]))[0]) == 200
    # Triton counts after it has answered.
    assert same(both, counts, settles=True) == [1, 1, 1]


HELLO = "return [text('hello')]"
SEEN = (
    "return [text((request.request_id(), request.correlation_id(), request.flags(), "
    "request.timeout(), request.parameters(), sorted(request.requested_output_names())))]"
)
INCREMENT = "data = given(request)\ndata += 1\nreturn [blob(data)]"
REFUSAL = "pb.InferenceResponse(error=pb.TritonError('oops', pb.TritonError.UNSUPPORTED))"
SEND = "request.get_response_sender().send"
ON_HOST = "pb.PreferredMemory(pb.TRITONSERVER_MEMORY_CPU)"


@pytest.mark.parametrize(
    "expression",
    [
        f"show(call('second', {SEEN!r}).exec())",
        f"show(call('second', {SEEN!r}, outputs=['text'], request_id='r', correlation_id='c', "
        "flags=3, timeout=9, model_version=1, parameters={'k': True}).exec())",
        f"show(call('second', {SEEN!r}, correlation_id=5, trace=request.trace()).exec())",
        f"show(call('second', {HELLO!r}, outputs=['blob']).exec())",
        f"show(call('second', {HELLO!r}, preferred_memory={ON_HOST}).exec())",
        f"call('second', {INCREMENT!r}, own := np.ones(2, 'u1')).exec()"
        ".output_tensors()[0].as_numpy(), own",
        f"show(call('second', 'return [' + {REFUSAL!r} + ']').exec())",
        "'ZeroDivisionError' in show(call('second', '1 / 0').exec())",
        "\"Model 'absent' is not ready\" in show(call('absent', '').exec())",
        "\"Model 'second' is not ready\" in show(call('second', '', model_version=7).exec())",
        "\"data-type is 'FP64'\" in show(call('second', '', np.zeros(1)).exec())",
        "'unexpected inference output' in show(call('second', '', outputs=['no']).exec())",
        "'is using the decoupled' in show(call('stream', '').exec())",
        f"[show(it) for it in call('stream', {COUNT!r}).exec(decoupled=True)]",
        f"[show(it) for it in call('stream', '{SEND}(flags=FINAL)').exec(decoupled=True)]",
        f"[show(it) for it in call('stream', '{SEND}(text(1), FINAL)').exec(decoupled=True)]",
        f"[show(it) for it in call('second', {HELLO!r}).exec(decoupled=True)]",
        "[it.has_error() for it in call('absent', '').exec(decoupled=True)]",
        "pb.InferenceRequest(model_name='chain', inputs=[pb.Tensor('x', np.ones(1, 'i4'))], "
        "requested_output_names=['y']).exec().output_tensors()[0].as_numpy()",
        f"[show(it) for it in await asyncio.gather(call('second', {HELLO!r}).async_exec(), "
        f"call('third', {SEEN!r}).async_exec())]",
        f"[show(it) for it in await call('stream', {COUNT!r}).async_exec(decoupled=True)]",
    ],
)
def test_a_call(both, expression):
    model = "awaiting" if "await " in expression else "first"
    agree(both, f"{model}/infer", script(f"return [text(({expression}))]"))


def test_a_calls_response_can_be_returned_as_it_is(both):
    agree(both, "first/infer", script(f"return [call('second', {HELLO!r}).exec()]"))


NAMES = """
import c_python_backend_utils as native
def public(it):
    return [name for name in dir(it) if not name.startswith("_")]
names = []
for module in (pb, native):
    for name in public(module):
        names.append(f"{module.__name__}.{name}")
        if isinstance(member := getattr(module, name), type):
            names += [f"{module.__name__}.{name}.{it}" for it in public(member)]
return [text(json.dumps(names))]
"""


def test_we_have_every_name_that_a_model_can_import(both):
    ours, theirs = map(set, answers(both, lambda it: json.loads(it.run(NAMES, "first"))))
    assert len(theirs) > 100
    # An enum's members have these, but from Python 3.11 on its class does not list them.
    assert sorted(it for it in theirs - ours if not it.endswith((".name", ".value"))) == []
