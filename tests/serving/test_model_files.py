"""Labels, configs and folders as people save them: the clean result, or the cause."""

import re

import pytest
from support.serving import (
    ECHO,
    SCRIPTED,
    SCRIPTED_CONFIG,
    add_model,
    control,
    echoed,
    serving,
    tensor,
)

LABELS = "cat\ncafé\n\ndog\n"
SAVED = {
    "clean": LABELS.encode(),
    "marked": LABELS.encode("utf-8-sig"),
    "powershell": LABELS.replace("\n", "\r\n").encode("utf-16"),
    "big_endian": f"\ufeff{LABELS}".encode("utf-16-be"),
    "padded": LABELS.replace("\n", " \t\n").encode(),
    "returns": LABELS.replace("\n", "\r").encode(),
}
LABELLED = echoed("x", "INT8", [4]).removesuffix("}\n") + 'label_filename: "labels.txt" }'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each test gives it models of its own."""
    (models := tmp_path_factory.mktemp("files") / "models").mkdir()
    with serving(models, "--model-control-mode=explicit") as server:
        server.models = models
        yield server


@pytest.fixture
def name(server, request):
    yield (name := re.sub(r"\W", "_", request.node.name)[-100:])
    control(server, "unload", name)


def refusal(server, name):
    status, answer = control(server, "load", name)
    assert status == 400
    return answer["error"]


@pytest.mark.parametrize("form", SAVED)
def test_labels_are_the_same_however_they_were_saved(server, name, form):
    (add_model(server.models, name, LABELLED, ECHO) / "labels.txt").write_bytes(SAVED[form])
    assert control(server, "load", name)[0] == 200
    outputs = [{"name": "out_x", "parameters": {"classification": 4}}]
    request = {"inputs": [tensor("x", "INT8", [4], [4, 3, 2, 1])], "outputs": outputs}
    (output,) = server.ask(f"{name}/infer", request)[1]["outputs"]
    assert output["data"] == ["4:0:cat", "3:1:café", "2:2", "1:3:dog"]


@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("utf-16-le", 1), ("utf-32", 1)])
def test_labels_that_cannot_be_read_fail_the_load_with_their_line(server, name, encoding, line):
    file = add_model(server.models, name, LABELLED, ECHO) / "labels.txt"
    file.write_bytes(LABELS.encode(encoding))
    assert f"{file}:{line}: this is not UTF-8" in refusal(server, name)


def test_an_empty_label_file_fails_the_load(server, name):
    (add_model(server.models, name, LABELLED, ECHO) / "labels.txt").touch()
    assert "labels.txt is empty" in refusal(server, name)


def test_a_config_that_powershell_wrote_is_read(server, name):
    (add_model(server.models, name) / "config.pbtxt").write_text(SCRIPTED_CONFIG, "utf-16")
    assert control(server, "load", name)[0] == 200 and server.evaluate("1", name) == 1


@pytest.mark.parametrize("stray", ["Config.pbtxt", "1/config.pbtxt", "config.pbtxt.txt"])
def test_a_config_under_another_name_is_not_passed_over(server, name, stray):
    (file := add_model(server.models, name, None) / stray).write_text(SCRIPTED_CONFIG)
    assert f"{file} is not read" in refusal(server, name)


def test_a_config_that_links_to_nothing_is_not_passed_over(server, name):
    (add_model(server.models, name, None) / "config.pbtxt").symlink_to("moved.pbtxt")
    assert "config.pbtxt, a link to moved.pbtxt: No such file" in refusal(server, name)


def test_a_config_that_lost_its_outputs_does_not_replace_a_model(server, name):
    config = add_model(server.models, name) / "config.pbtxt"
    assert control(server, "load", name)[0] == 200
    config.write_text(SCRIPTED_CONFIG.partition("output")[0])
    assert "no longer has any output" in refusal(server, name)
    assert server.evaluate("1", name) == 1


def test_the_log_names_a_folder_that_only_looks_like_a_version(server, name):
    folder = add_model(server.models, name, versions=(1, "02", "v2", "next"))
    (folder / "data").mkdir()
    (folder / "3").symlink_to("moved")
    assert control(server, "load", name)[0] == 200 and server.ask(name)[1]["versions"] == ["1"]
    skipped = dict(re.findall(rf"{folder}/(\w+) is skipped: (.*)", server.log))
    assert skipped.keys() == {"02", "v2", "next", "3"} and "no leading zero" in skipped["02"]


def test_the_folders_on_the_way_to_a_models_file_may_have_dots(server, name):
    config = SCRIPTED_CONFIG + 'default_model_filename: "src-1.0/model.py"'
    folder = add_model(server.models, name, config, "from .near import value" + SCRIPTED) / "1"
    (folder / "src-1.0").mkdir()
    (folder / "model.py").rename(folder / "src-1.0/model.py")
    (folder / "src-1.0/near.py").write_text("value = 7")
    assert control(server, "load", name)[0] == 200 and server.evaluate("self.value", name) == 7
