"""examples/models, served as a user serves them."""

import pytest
from support import ROOT
from support.serving import Server, events, serve_command
from transformers import AutoModelForCausalLM, AutoTokenizer

CHECKPOINT = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def reference():
    """Loaded before the server starts, so that the first download is not counted against it."""
    return AutoTokenizer.from_pretrained(CHECKPOINT), AutoModelForCausalLM.from_pretrained(
        CHECKPOINT
    )


@pytest.fixture(scope="module")
def examples(reference, tmp_path_factory):
    log = tmp_path_factory.mktemp("examples") / "log"
    with Server(serve_command(ROOT / "examples/models"), log) as server:
        yield server


def stream(server, model, request):
    return list(events(server.send(f"/v2/models/{model}/generate_stream", request).getresponse()))


def test_distilgpt2_streams_what_transformers_generates(examples, reference):
    tokenizer, model = reference
    prompt = tokenizer("The ferry left", return_tensors="pt")
    expected = tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
    pieces = stream(examples, "distilgpt2", {"text_input": "The ferry left", "max_tokens": 12})
    assert len(pieces) == 12
    assert "The ferry left" + "".join(it["text_output"] for it in pieces) == expected
    assert "must not be empty" in str(*stream(examples, "distilgpt2", {"text_input": ""}))


def test_the_small_examples_work(examples):
    assert examples.ask("normalize/generate", {"vector": [3, 4]})[1]["unit"] == pytest.approx(
        [0.6, 0.8]
    )
    assert [it["left"] for it in stream(examples, "countdown", {"start": 3})] == [3, 2, 1]
