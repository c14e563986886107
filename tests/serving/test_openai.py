"""OpenAI's API, through its own client."""

import base64
import json

import numpy as np
import openai
import pytest
from support import eventually
from support.serving import DECOUPLED, add_model, serving
from transformers.utils.chat_template_utils import render_jinja_template

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def ports(kind, *described):
    return "".join(
        f'{kind} {{ name: "{name}" data_type: TYPE_{datatype} dims: {dims} {" ".join(more)} }}\n'
        for name, datatype, dims, *more in map(str.split, described)
    )


TEXT = ports("input", "text_input STRING 1") + ports("output", "text_output STRING 1")
HELPERS = """
def say(self, text, *more, **parameters):
    output = pb.Tensor("text_output", np.array([text], dtype=object))
    return pb.InferenceResponse([output, *more], parameters=parameters)

def given(self, request):
    plain = lambda it: it.decode() if isinstance(it, bytes) else it
    return {it.name(): [*map(plain, it.as_numpy().ravel().tolist())] for it in request.inputs()}
"""
# Answers with all that it was given.
MIRROR = """
def execute(self, requests):
    return [self.say(json.dumps(self.given(it) | json.loads(it.parameters()))) for it in requests]
"""
# Runs its prompt.
SCRIPT = """
def execute(self, requests):
    sender = requests[0].get_response_sender()
    send = lambda *parts, **parameters: sender.send(self.say(*parts, **parameters))
    count = lambda name, n: pb.Tensor(f"num_{name}_tokens", np.array([n], "uint32"))
    exec(self.given(requests[0])["text_input"][0])
    sender.send(flags=FINAL)
"""
EMBED = """
def execute(self, requests):
    def embed(request):
        texts = request.inputs()[0].as_numpy()
        vectors = np.array([[len(it), 0.1, -6e-8, texts.size] for it in texts.flat], "DTYPE")
        counts = {"num_input_tokens": 2 * texts.size} if texts.ndim > 1 else {}
        vectors = vectors if texts.ndim > 1 else vectors[0]
        return pb.InferenceResponse([pb.Tensor("vector", vectors)], parameters=counts)
    return [*map(embed, requests)]
"""
TEMPLATE = """\
{{- bos_token }}
{%- set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == "system" and not loop.first %}
        {{ raise_exception("the system speaks first") }}
    {% endif %}
    {% if not message.content %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
<{{ message["role"].upper() }} {{ state.turns }}>{% generation %}{{ message.content.strip() }}\
{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if tools is iterable and tools | length %}!{% endif %}
{{ messages[0] | tojson }}
{{ [messages[-1], {}] | tojson(indent=2, ensure_ascii=True, sort_keys=True) }}
{% if tools is none and add_generation_prompt %}
{{ strftime_now("%Y") | length }} {{ mood }}>{% endif %}
"""
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("openai") / "models"
    folder = add_model(models, "plain", TEXT, HELPERS + MIRROR)
    settings = {"chat_template": TEMPLATE, **TOKENS, "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text("\ufeff" + json.dumps(settings))
    optional = "optional:true"
    vllm = [f"{it} BOOL 1 {optional}" for it in ("stream", "exclude_input_in_output")]
    vllm += [f"sampling_parameters STRING 1 {optional}", f"return_finish_reason BOOL 1 {optional}"]
    folder = add_model(models, "vllm", TEXT + ports("input", *vllm), HELPERS + MIRROR)
    (folder / "1/chat_template.jinja").write_text("{{ bos_token }}")
    named = ["max_tokens INT32 1", f"top_p FP32 1 {optional}", f"stop_words STRING -1 {optional}"]
    add_model(
        models, "named", "max_batch_size: 4 " + TEXT + ports("input", *named), HELPERS + MIRROR
    )
    folder = add_model(models, "required", TEXT + ports("input", named[0]), HELPERS + MIRROR)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    counts = ports("output", "num_input_tokens UINT32 1", "num_output_tokens UINT32 1")
    add_model(models, "script", TEXT + counts + DECOUPLED, HELPERS + SCRIPT)
    for name, dtype, batch in [("embed", 32, 3), ("half", 16, 0)]:
        config = ports("input", "text STRING -1") + ports("output", f"vector FP{dtype} 4")
        add_model(
            models,
            name,
            f"max_batch_size: {batch} {config}",
            EMBED.replace("DTYPE", f"float{dtype}"),
        )
    add_model(models, "other")
    (keys := models.parent / "keys").write_text("\ufeff# ours\r\nfirst \r\n\r\nsecond\r\n")
    with serving(models, f"--api-key-file={keys}") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"http://{server.http}/v1", api_key="second", max_retries=0) as it:
        yield it


def given(client, model, **fields):
    return json.loads(client.completions.create(model=model, prompt="Hi", **fields).choices[0].text)


def chat(client, messages, model="plain", **fields):
    answer = client.chat.completions.create(model=model, messages=messages, **fields)
    assert (answer.object, answer.choices[0].message.role) == ("chat.completion", "assistant")
    return json.loads(answer.choices[0].message.content)


def test_the_models_that_can_serve_a_route_are_listed(client):
    names = [it.id for it in client.models.list()]
    assert names == ["embed", "half", "named", "plain", "required", "script", "vllm"]
    assert client.models.retrieve("plain").created > 1e9
    with pytest.raises(openai.NotFoundError) as caught:
        client.completions.create(model="absent", prompt="Hi")
    assert (caught.value.code, caught.value.type) == ("model_not_found", "invalid_request_error")


def test_sampling_fields_reach_a_model_in_the_way_that_it_declares(client):
    fields = {"top_p": 0.5, "stop": "END", "seed": 7, "user": "x", "extra_body": {"top_k": 3}}
    rest = {"seed": 7, "top_k": 3}
    sampling = {"top_p": 0.5, "stop": ["END"], "max_tokens": 16, **rest}
    found = given(client, "vllm", **fields)
    assert json.loads(found.pop("sampling_parameters")[0]) == sampling
    switches = {
        "exclude_input_in_output": [True],
        "return_finish_reason": [True],
        "stream": [False],
    }
    assert found == {"text_input": ["Hi"], **switches}
    inputs = {"text_input": ["Hi"], "max_tokens": [5], "top_p": [0.5], "stop_words": ["END"]}
    assert given(client, "named", max_tokens=5, **fields) == inputs | rest
    assert chat(client, [{"role": "user", "content": "Hi"}], "required")["max_tokens"] == [256]
    del fields["stop"], sampling["stop"]
    assert given(client, "plain", **fields) == {"text_input": ["Hi"], **sampling}


def test_each_prompt_gets_its_choices_with_seeds_of_their_own(client):
    answer = client.completions.create(model="plain", prompt=["a", "b"], n=2, seed=1, echo=True)
    found = [(it.index, it.text[0], json.loads(it.text[1:])["seed"]) for it in answer.choices]
    assert found == [(0, "a", 1), (1, "a", 2), (2, "b", 1), (3, "b", 2)]


def test_usage_and_finish_reason_are_the_models_own_or_absent(client):
    silent = client.completions.create(model="script", prompt="send('a'); send('b')")
    assert (silent.choices[0].text, silent.choices[0].finish_reason, silent.usage) == (
        "ab",
        None,
        None,
    )
    code = """
send('a', count('input', 5), count('output', 2), finish_reason='None')
send('b', count('input', 5), count('output', 1), finish_reason='length')
"""
    usage = {"prompt_tokens": 5, "completion_tokens": 6, "total_tokens": 11}
    whole = client.completions.create(model="script", prompt=code, n=2)
    assert [it.finish_reason for it in whole.choices] == ["length"] * 2
    assert whole.usage.to_dict() == usage
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(model="script", prompt=code, n=2, **options)
    for index in range(2):
        own = [it.choices[0] for it in chunks if it.choices[0].index == index]
        assert [(it.text, it.finish_reason) for it in own] == [
            ("a", None),
            ("b", None),
            ("", "length"),
        ]
    assert (last.choices, last.usage.to_dict()) == ([], usage)


def test_a_character_may_be_split_between_responses(client):
    code = "for byte in 'é\\u2028😀'.encode() + b'\\xff\\xc3': send(bytes([byte]))"
    pieces = [
        it.choices[0].text
        for it in client.completions.create(model="script", prompt=code, stream=True)
    ]
    assert pieces == ["é", "\u2028", "😀", "\ufffd", "\ufffd"]


@pytest.mark.parametrize("stream", [False, True])
def test_the_server_stops_a_model_that_has_no_input_for_stop_sequences(client, tmp_path, stream):
    code = f"""
for piece in ('one E', 'N', 'ough E', 'N', 'D two'): send(piece)
while not sender.is_cancelled(): time.sleep(0.005)
open('{tmp_path}/cancelled', 'w').close()
"""
    answer = client.completions.create(model="script", prompt=code, stop=["END"], stream=stream)
    choices = [it.choices[0] for it in (answer if stream else [answer])]
    assert ("".join(it.text for it in choices), choices[-1].finish_reason) == (
        "one ENough ",
        "stop",
    )
    eventually((tmp_path / "cancelled").exists)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_the_work(client, tmp_path, stream):
    code = f"""
send('a')
while not sender.is_cancelled(): time.sleep(0.005)
open('{tmp_path}/cancelled', 'w').close()
"""
    if stream:
        client.completions.create(model="script", prompt=code, stream=True).close()
    else:
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(model="script", prompt=code, timeout=2)
    eventually((tmp_path / "cancelled").exists)


def test_a_models_error_is_raised_before_or_within_a_stream(client):
    refusal = (
        "sender.send(pb.InferenceResponse(error=pb.TritonError('no', pb.TritonError.INVALID_ARG)))"
    )
    with pytest.raises(openai.BadRequestError, match="no"):
        client.completions.create(model="script", prompt=refusal, stream=True)
    with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
        client.completions.create(model="script", prompt="send('a'); 1 / 0")
    stream = iter(client.completions.create(model="script", prompt="send('a'); 1 / 0", stream=True))
    assert next(stream).choices[0].text == "a"
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        next(stream)


def test_a_chat_is_rendered_as_transformers_renders_it(client):
    said = [
        ("system", " Be <brief> & 'kind' "),
        ("user", ""),
        ("user", "a\nb"),
        ("assistant", "{{é}}"),
    ]
    messages = [{"role": role, "content": content} for role, content in said]
    options = {"chat_template": TEMPLATE, "add_generation_prompt": True, "mood": "calm", **TOKENS}
    expected = render_jinja_template([messages], **options)[0]
    messages[0]["role"] = "developer"
    messages[2]["content"] = [{"type": "text", "text": it} for it in "ab"]
    found = chat(
        client,
        messages,
        max_completion_tokens=9,
        extra_body={"chat_template_kwargs": {"mood": "calm"}},
    )
    assert found == {"text_input": expected, "max_tokens": 9}
    with pytest.raises(openai.BadRequestError, match="the system speaks first"):
        chat(client, messages[::-1])


def test_a_streamed_chat_is_put_together_by_the_clients_own_helper(client):
    messages = [{"role": "user", "content": "Hi"}]
    with client.chat.completions.stream(model="plain", messages=messages) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.role, json.loads(message.content)) == ("assistant", chat(client, messages))


@pytest.mark.parametrize(
    ("model", "cause"), [("named", "no chat template"), ("vllm", "special tokens")]
)
def test_a_chat_needs_a_whole_template(client, model, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        client.chat.completions.create(model=model, messages=[{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize(
    "field",
    [
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"response_format": {"type": "json_object"}},
        {"logprobs": True},
        {"n": 129},
        {"temperature": "hot"},
        {"max_tokens": -1},
        {"stop": [1]},
        {"messages": []},
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
        {"messages": [{"role": "tool", "content": "4"}]},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(client, field):
    request = {"model": "plain", "messages": [{"role": "user", "content": "Hi"}], **field}
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**request)
    assert [caught.value.param] == list(field)


def test_fields_that_ask_for_nothing_are_accepted(client):
    nothing = {"tools": [], "logprobs": False, "response_format": {"type": "text"}, "seed": None}
    assert list(chat(client, [{"role": "user", "content": "Hi"}], **nothing)) == ["text_input"]


@pytest.mark.parametrize(
    ("model", "dtype", "sizes"), [("embed", "f4", [3, 3, 3, 1]), ("half", "f2", [1] * 4)]
)
def test_embeddings_keep_their_order_and_their_bits(client, model, dtype, sizes):
    texts = ["a", "bbb", "", "éé"]
    expected = [
        [len(text.encode()), 0.1, -6e-8, size] for text, size in zip(texts, sizes, strict=True)
    ]
    expected = np.array(expected, dtype).astype("f4").tolist()
    for options in ({}, {"encoding_format": "float", "dimensions": 4}):
        answer = client.embeddings.create(model=model, input=texts, **options)
        assert [(it.index, it.embedding) for it in answer.data] == list(enumerate(expected))
        assert (answer.usage and answer.usage.prompt_tokens) == (8 if model == "embed" else None)
    encoded = client.embeddings.create(model=model, input="a", encoding_format="base64")
    assert np.frombuffer(base64.b64decode(encoded.data[0].embedding), "<f4")[0] == 1


@pytest.mark.parametrize(
    "field", [{"dimensions": 2}, {"input": [[1, 2]]}, {"input": []}, {"model": "plain"}], ids=str
)
def test_embeddings_that_cannot_be_made_are_refused(client, field):
    with pytest.raises(openai.BadRequestError) as caught:
        client.embeddings.create(**{"model": "embed", "input": "a", **field})
    assert [caught.value.param] == list(field)


def test_a_bearer_key_guards_every_route_but_health(server, client):
    with pytest.raises(openai.AuthenticationError) as caught:
        client.with_options(api_key="third").models.list()
    assert caught.value.code == "invalid_api_key"
    assert server.ask("plain/generate", {"text_input": "Hi"})[0] == 401
    assert (
        server.ask("plain/generate", {"text_input": "Hi"}, {"Authorization": "bearer first"})[0]
        == 200
    )
    assert server.is_ready()
    status, answer = server.ask("/v1/completions", b"[", {"Authorization": "Bearer first"})
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
