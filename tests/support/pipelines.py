"""Models that call and feed each other, for our server and for Triton."""

import textwrap

from support.serving import DECOUPLED, SCRIPTED, SCRIPTED_ASYNC, SCRIPTED_CONFIG, add_model

# Gives a scripted model `call(model, code, data)`, a request to another, and `show(response)`.
CALLING = """
global call, show, given
def call(model, code, data=None, outputs=(), **options):
    inputs = [pb.Tensor("code", np.array([code], dtype=object))]
    if data is not None:
        inputs.append(pb.Tensor("data", data) if isinstance(data, np.ndarray) else data)
    return pb.InferenceRequest(
        model_name=model, inputs=inputs, requested_output_names=list(outputs), **options
    )
def show(response):
    if response.has_error():
        return "error: " + response.error().message()
    tensor = pb.get_output_tensor_by_name(response, "text")
    return tensor and tensor.as_numpy()[0].decode()
def given(request):
    return pb.get_input_tensor_by_name(request, "data").as_numpy()
"""
INITIALIZE = "def initialize(self, args):\n    self.args = args\n" + textwrap.indent(
    CALLING, "    "
)

COUNT = """
sender = request.get_response_sender()
for number in range(3):
    sender.send(text(number))
sender.send(flags=FINAL)
"""


def add_caller(repository, name, more="", code=SCRIPTED):
    add_model(repository, name, SCRIPTED_CONFIG + more, code + INITIALIZE)


def add_callers(repository):
    for name in ("first", "second", "third"):
        add_caller(repository, name)
    add_caller(repository, "awaiting", code=SCRIPTED_ASYNC)
    add_caller(repository, "stream", DECOUPLED)


def ports(side, names, datatype="INT32", dims="[-1]"):
    """A name that ends in `?` is optional."""
    return "".join(
        f'{side} {{ name: "{name.rstrip("?")}" data_type: TYPE_{datatype} dims: {dims} '
        f"{'optional: true' * name.endswith('?')} }}\n"
        for name in names.split()
    )


def add_step(repository, name, body, inputs="x", outputs="y", more="", dims="[-1]"):
    """`body` has each input as an array, and `out(y=...)` to make a response."""
    config = 'backend: "python"\n' + ports("input", inputs, dims=dims)
    names = inputs.replace("?", "").split()
    code = f"""
def execute(self, requests):
    (request,) = requests
    arrays = {{it.name(): it.as_numpy() for it in request.inputs()}}
    [{", ".join(names)}] = map(arrays.get, {names})
    out = lambda **arrays: pb.InferenceResponse([pb.Tensor(*it) for it in arrays.items()])
"""
    code += textwrap.indent(textwrap.dedent(body), "    ")
    add_model(repository, name, config + ports("output", outputs, dims=dims) + more, code)


def ensemble(*steps, inputs="x", outputs="y", more="", **port):
    """Each step reads as `model x=a -> y=b`: the model's names, each with the ensemble's."""

    def maps(side, pairs):
        pairs = (pair.split("=") for pair in pairs)
        return " ".join(f'{side}_map {{ key: "{key}" value: "{value}" }}' for key, value in pairs)

    def step(text):
        (model, *reads), writes = (half.split() for half in text.split("->"))
        mapped = f"{maps('input', reads)} {maps('output', writes)}"
        return f'step {{ model_name: "{model}" model_version: -1 {mapped} }}\n'

    own = ports("input", inputs, **port) + ports("output", outputs, **port)
    return (
        f'platform: "ensemble"\n{own}{more}\nensemble_scheduling {{\n{"".join(map(step, steps))}}}'
    )


def add_ensemble(repository, name, *steps, **options):
    (repository / name / "1").mkdir(parents=True)
    (repository / name / "config.pbtxt").write_text(ensemble(*steps, **options))


def add_ensembles(repository):
    """`bump` writes into its input. `spread` streams each element of its own."""
    add_step(repository, "bump", "x += 1\nreturn [out(y=x)]")
    add_step(repository, "add", "return [out(y=a if b is None else a + b)]", inputs="a b?")
    refuse = """
    if x[0] < 0:
        return [pb.InferenceResponse(error=pb.TritonError("negative", pb.TritonError.INVALID_ARG))]
    return [out(y=x)]
    """
    add_step(repository, "check", refuse)
    spread = """
    sender = request.get_response_sender()
    for index in range(len(x)):
        sender.send(out(y=x[index : index + 1]))
    sender.send(flags=FINAL)
    """
    add_step(repository, "spread", spread, more=DECOUPLED)
    add_ensemble(repository, "chain", "bump x=x -> y=a", "bump x=a -> y=b", "bump x=b -> y=y")
    diamond = "add a=l b=r -> y=y", "bump x=x -> y=l", "chain x=x -> y=r"
    add_ensemble(repository, "diamond", *diamond)
    fork = "bump x=x -> y=y", "check x=x -> y=z"
    add_ensemble(repository, "fork", *fork, outputs="y z")
    add_ensemble(repository, "optional", "add a=x b=w -> y=y", inputs="x w?")
    streamed = "spread x=x -> y=a", "check x=a -> y=b", "bump x=w -> y=c", "add a=b b=c -> y=y"
    add_ensemble(repository, "streamed", *streamed, inputs="x w")
