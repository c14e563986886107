"""Models that are loaded, reloaded and unloaded while the server runs."""

import base64
import functools
import itertools
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tritonclient.grpc
import tritonclient.http
from support import eventually, is_alive
from support.pipelines import add_ensemble, add_step
from support.serving import (
    DECOUPLED,
    SCRIPTED,
    SCRIPTED_CONFIG,
    add_model,
    control,
    events,
    parameter,
    script,
    serving,
    tensor,
)
from tritonclient.utils import InferenceServerException

EXPLICIT = "--model-control-mode=explicit"
CONFIG = {
    "backend": "python",
    "input": [{"name": "code", "data_type": "TYPE_STRING", "dims": [1]}],
    "output": [{"name": "text", "data_type": "TYPE_STRING", "dims": ["1"]}],
}

_numbers = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Each test gives it models of its own."""
    folder = tmp_path_factory.mktemp("control")
    add_model(folder / "models", "script")
    with serving(folder / "models", EXPLICIT, "--load-model=script") as server:
        server.models = folder / "models"
        yield server


@pytest.fixture
def name(server):
    yield (name := f"model{next(_numbers)}")
    assert control(server, "unload", name) == (200, None)


def loaded(server, name, *model, **more):
    folder = add_model(server.models, name, *model, **more)
    assert control(server, "load", name) == (200, None)
    return folder


def rows(server, name):
    index = server.ask("/v2/repository/index", b"")[1]
    return [
        tuple(it.get(key) for key in ("version", "state")) for it in index if it["name"] == name
    ]


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def marked(mark):
    return f"mark = {mark!r}\n{SCRIPTED}"


def output_of(server, name):
    """What a step or an ensemble makes of a zero, or the status of its error."""
    status, answer = server.ask(f"{name}/infer", {"inputs": [tensor("x", "INT32", [1], [0])]})
    return answer["outputs"][0]["data"] if status == 200 else status


def initializing(body):
    return SCRIPTED.replace("self.args = args", body)


def test_a_model_is_loaded_and_unloaded(server, client, name, tmp_path):
    finalize = f"\ndef finalize(self): open('{tmp_path}/finalized', 'w').close()"
    add_model(server.models, name, code=SCRIPTED + finalize)
    assert rows(server, name) == [(None, None)] and not client.is_model_ready(name)
    client.load_model(name)
    pid = server.evaluate("os.getpid()", name)
    assert rows(server, name) == [("1", "READY")]
    client.unload_model(name)
    assert server.ask(f"{name}/infer", script(""))[0] == 404
    eventually(lambda: server.states()[name] == "unloaded")
    assert (tmp_path / "finalized").exists() and not is_alive(pid) and server.is_ready()


def test_reloads_drop_no_request_and_never_go_back(server, name):
    file = loaded(server, name, code=marked(0)) / "1/model.py"
    done = threading.Event()

    def ask():
        marks = []
        while not done.is_set():
            marks.append(server.evaluate("time.sleep(0.002) or self.mark", name))
        return marks

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(ask) for _ in range(3)]
        try:
            for mark in range(1, 4):
                edit(file, f"mark = {mark - 1}", f"mark = {mark}")
                assert control(server, "load", name)[0] == 200
                assert server.evaluate("self.mark", name) == mark
        finally:
            done.set()
    answers = [client.result() for client in clients]
    assert all(marks and marks == sorted(marks) for marks in answers)
    assert server.count("nv_inference_request_success", model=name) == 3 + sum(map(len, answers))


@pytest.mark.parametrize("action", ["load", "unload"])
def test_what_a_model_has_taken_ends_there(server, name, tmp_path, action):
    file = loaded(server, name, SCRIPTED_CONFIG + DECOUPLED, marked("old")) / "1/model.py"
    code = f"""
        sender = request.get_response_sender()
        sender.send(text(os.getpid()))
        wait_for("{tmp_path}/gate")
        sender.send(text(self.mark), FINAL)"""
    begun = events(server.open_stream(code, name).getresponse())
    pid = int(next(begun))
    queued = server.open_stream(code, name)
    eventually(lambda: server.count("nv_inference_pending_request_count", model=name) == 1)
    edit(file, "'old'", "'new'")
    assert control(server, action, name)[0] == 200
    assert rows(server, name) == [("1", "READY" if action == "load" else "UNLOADING")]
    (tmp_path / "gate").touch()
    assert list(begun) == ["old"] and list(events(queued.getresponse())) == [str(pid), "old"]
    eventually(lambda: not is_alive(pid))


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("1/model.py", "self.args = args", "1 / 0", "ZeroDivisionError"),
        ("1/model.py", "self.args = args", "os._exit(3)", "exited with code 3"),
        ("config.pbtxt", "input", "inptu", "config.pbtxt:3"),
    ],
)
def test_a_failed_reload_leaves_the_old_version_serving(server, name, file, old, new, cause):
    file = loaded(server, name) / file
    pid = server.evaluate("os.getpid()", name)
    edit(file, old, new)
    status, answer = control(server, "load", name)
    assert status == 400 and cause in answer["error"]
    assert server.evaluate("os.getpid()", name) == pid and server.is_ready()
    assert rows(server, name) == [("1", "READY")] and cause in server.states()[name]
    edit(file, new, old)
    assert control(server, "load", name)[0] == 200 and server.states()[name] is None


@pytest.mark.parametrize("left", [None, "", 'backend: "python"'])
def test_a_config_that_was_cut_short_does_not_replace_a_model(server, name, left):
    config = loaded(server, name) / "config.pbtxt"
    config.unlink() if left is None else config.write_text(left)
    status, answer = control(server, "load", name)
    assert status == 400 and "no longer has any input or output" in answer["error"]
    assert server.evaluate("1 + 1", name) == 2


def test_only_the_versions_that_changed_are_loaded_again(server, name):
    config = SCRIPTED_CONFIG + "version_policy { all {} }"
    folder = loaded(server, name, config, versions=(1, 2))

    def reload():
        assert control(server, "load", name)[0] == 200
        return [server.evaluate("os.getpid()", f"{name}/versions/{it}") for it in (1, 2)]

    first = reload()
    assert reload() == first
    (folder / "2/weights").touch()
    second = reload()
    assert second[0] == first[0] and second[1] != first[1]
    shutil.rmtree(folder / "2")
    assert control(server, "load", name)[0] == 200 and rows(server, name) == [("1", "READY")]


def test_an_edit_that_keeps_a_files_size_and_date_is_loaded(server, name):
    folder = add_model(server.models, name, code=marked("a"))
    (folder / "1/parts").mkdir()
    (folder / "1/parts/near.py").write_text("mark = 'a'")
    for mark in "ab":
        for file in folder.rglob("*.py"):
            edit(file, "mark = 'a'", f"mark = {mark!r}")
            os.utime(file, (1, 1))
        assert control(server, "load", name)[0] == 200
        code = "from parts import near; return [text(self.mark + near.mark)]"
        assert server.run(code, name) == 2 * mark


def test_a_load_that_failed_can_be_tried_again(server, name, tmp_path):
    add_model(server.models, name, code=initializing(f"open('{tmp_path}/weights')"))
    assert control(server, "load", name)[0] == 400
    assert "FileNotFoundError" in server.states()[name] and not server.is_ready()
    (tmp_path / "weights").touch()
    assert control(server, "load", name)[0] == 200 and server.is_ready()


def test_a_slow_load_holds_up_only_its_own_name(server, name, tmp_path):
    body = f"print(file=open('{tmp_path}/starts', 'a')); wait_for('{tmp_path}/gate')"
    add_model(server.models, name, code=initializing(body))
    loads = [server.send(f"/v2/repository/models/{name}/load", b"") for _ in range(3)]
    eventually(lambda: rows(server, name) == [(None, "LOADING")])
    assert control(server, "load", "script")[0] == 200 and server.evaluate("1") == 1
    loads.pop(0).close()
    (tmp_path / "gate").touch()
    assert [load.getresponse().status for load in loads] == [200, 200]
    assert (tmp_path / "starts").read_text() == "\n"


def test_a_request_may_bring_a_config(server, client, name):
    add_model(server.models, name)
    seen = "list(json.loads(self.args['model_config'])['parameters'])"
    client.load_model(name, config=json.dumps(CONFIG | {"parameters": {"k": {}}}))
    assert server.evaluate(seen, name) == ["k"]
    client.load_model(name)
    assert server.evaluate(seen, name) == []


def test_a_request_brings_no_code_unless_a_flag_allows_it(server, client, name):
    add_model(server.models, name)
    elsewhere = CONFIG | {"parameters": {"EXECUTION_ENV_PATH": {"string_value": "/usr"}}}
    for config, files in ((CONFIG, {"file:1/model.py": b""}), (elsewhere, None)):
        with pytest.raises(InferenceServerException, match="needs --allow-model-upload"):
            client.load_model(name, config=json.dumps(config), files=files)
    assert rows(server, name) == [(None, None)]


def test_uploaded_files_stay_in_a_folder_that_goes_with_the_model(serve, repository, tmp_path):
    source = (add_model(tmp_path, "source") / "1/model.py").read_bytes()
    (scratch := tmp_path / "scratch").mkdir()
    server = serve(EXPLICIT, "--allow-model-upload", env={"TMPDIR": str(scratch)})
    for protocol, address in ((tritonclient.http, server.http), (tritonclient.grpc, server.grpc)):
        with protocol.InferenceServerClient(address) as client:
            files = {"file:1/model.py": source, "file:1/a/b": bytes(range(256))}
            client.load_model("sent", config=json.dumps(CONFIG), files=files)
            folder = Path(server.evaluate("pb.get_model_dir()", "sent"))
            assert folder.is_relative_to(scratch)
            assert (folder / "a/b").read_bytes() == bytes(range(256))
            client.unload_model("sent")
    encoded = base64.b64encode(source).decode()
    for name, path in (("a", "../b"), ("a", f"{tmp_path}/b"), ("..%2Fa", "b"), ("%2E%2E", "b")):
        parameters = {"config": json.dumps(CONFIG), f"file:{path}": encoded}
        status, answer = server.ask(
            f"/v2/repository/models/{name}/load", {"parameters": parameters}
        )
        assert status == 400 and "model's folder" in answer["error"]
    eventually(lambda: not list(scratch.iterdir()) and server.states() == {})
    assert not list(repository.iterdir()) and not (tmp_path / "b").exists()


@pytest.mark.parametrize(
    ("target", "body", "cause"),
    [
        ("absent/load", b"", "none has that name"),
        ("..%2Fmodels%2Fscript/load", b"", "none has that name"),
        ("script/load", b"{", "JSON"),
        ("script/load", {"parameters": {"confg": "{}"}}, "not 'confg'"),
        ("script/load", {"parameters": {"config": "{} {}"}}, "config is not valid"),
        ("script/load", {"parameters": {"config": '{"name": "x"}'}}, "name 'x'"),
        ("script/load", {"parameters": {"file:1/a": "%"}}, "not base64"),
        ("script/unload", {"parameters": {"unload_dependents": 1}}, "true or false"),
    ],
)
def test_a_wrong_request_changes_nothing(server, target, body, cause):
    status, answer = server.ask(f"/v2/repository/models/{target}", body)
    assert status == 400 and cause in answer["error"] and server.is_ready("script")


def test_a_model_loads_and_unloads_another(server, name):
    add_model(server.models, name)
    ready = f"pb.is_model_ready('{name}'), pb.is_model_ready('{name}', '2')"
    steps = f"[{ready}, pb.load_model('{name}'), {ready}, pb.unload_model('{name}'), {ready}]"
    assert server.evaluate(steps) == [False, False, None, True, False, None, False, False]
    status, answer = server.ask("script/infer", script("pb.load_model('absent')"))
    assert status == 500 and "TritonModelException: failed to load 'absent'" in answer["error"]


def test_hooks_load_and_unload_other_models(server, name):
    add_model(server.models, helper := f"{name}_helper")
    finalize = f"\ndef finalize(self): pb.unload_model('{helper}')"
    loaded(server, name, code=initializing(f"pb.load_model('{helper}')") + finalize)
    assert server.is_ready(helper)
    control(server, "unload", name)
    eventually(lambda: server.states()[helper] == "unloaded")


def test_models_that_load_each_other_fail_and_do_not_hang(server, name):
    other = f"{name}_other"
    add_model(server.models, name, code=initializing(f"pb.load_model('{other}')"))
    add_model(server.models, other, code=initializing(f"pb.load_model('{name}')"))
    status, answer = control(server, "load", name)
    assert status == 400 and "each would wait for the other" in answer["error"]
    control(server, "unload", other)


def test_in_poll_mode_the_models_follow_their_folders(serve, repository, tmp_path):
    first = add_model(repository, "first", code=marked(1))
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05")
    status, answer = control(server, "unload", "first")
    assert status == 503 and "--model-control-mode=explicit" in answer["error"]

    add_model(tmp_path, "second").rename(repository / "second")
    eventually(lambda: server.is_ready("second"))
    pid = server.evaluate("os.getpid()", "second")
    (repository / "second/.config.pbtxt.swp").touch()

    (add_model(tmp_path, "next", code=marked(2)) / "1").rename(first / "2")
    eventually(lambda: server.evaluate("self.mark", "first") == 2)
    (first / "config.pbtxt").write_text(SCRIPTED_CONFIG + parameter("k", "v") + "}")
    eventually(lambda: "goes on serving" in server.log)
    assert "a reload failed" in server.states()["first"]
    assert server.evaluate("self.mark", "first") == 2

    repository.rename(tmp_path / "away")
    eventually(lambda: "the models stay as they are" in server.log)
    (tmp_path / "away").rename(repository)
    first.rename(tmp_path / "gone")
    eventually(lambda: server.states() == {"second": None})
    assert server.evaluate("os.getpid()", "second") == pid and server.stop() == 0


def test_an_ensemble_follows_its_steps(server, name):
    answer = functools.partial(output_of, server, name)
    step, inner = f"{name}_step", f"{name}_inner"
    add_step(server.models, step, "return [out(y=np.int32([1, os.getpid()]))]")
    add_ensemble(server.models, inner, f"{step} x=x -> y=y")
    add_ensemble(server.models, name, f"{inner} x=x -> y=y")
    assert control(server, "load", name) == (200, None)
    mark, pid = answer()
    edit(server.models / step / "1/model.py", "[1, ", "[2, ")
    assert control(server, "load", step)[0] == 200 and (mark, answer()[0]) == (1, 2)
    eventually(lambda: not is_alive(pid))

    control(server, "unload", step)
    assert answer() == 404 and server.is_ready()
    eventually(lambda: server.states()[step] == "unloaded")
    assert control(server, "load", step)[0] == 200 and answer()[0] == 2

    # The step was asked for by name, so it stays.
    control(server, "unload", name, unload_dependents=True)
    assert [server.is_ready(it) for it in (name, inner, step)] == [False, False, True]
    control(server, "unload", step)


def test_an_ensemble_does_not_claim_a_reload_that_its_step_failed(server, name):
    step, inner = f"{name}_step", f"{name}_inner"
    add_step(server.models, step, "return [out(y=x + 1)]")
    add_ensemble(server.models, inner, f"{step} x=x -> y=y")
    add_ensemble(server.models, name, f"{inner} x=x -> y=y")
    assert control(server, "load", name) == (200, None)
    edit(server.models / step / "1/model.py", "x + 1", "x + + +")
    status, answer = control(server, "load", name)
    assert status == 400 and step in answer["error"] and "SyntaxError" in answer["error"]
    assert output_of(server, name) == [1]
    control(server, "unload", name, unload_dependents=True)


def test_an_ensemble_keeps_its_old_step_until_it_fits_the_new_one(server, name):
    step = f"{name}_step"
    add_step(server.models, step, "return [out(y=np.int32([os.getpid()]))]")
    add_ensemble(server.models, name, f"{step} x=x -> y=y")
    assert control(server, "load", name) == (200, None)
    (pid,) = output_of(server, name)

    shutil.rmtree(server.models / step)
    add_step(server.models, step, "return [out(z=x + 2)]", outputs="z")
    assert control(server, "load", step) == (200, None)
    assert (output_of(server, step), output_of(server, name)) == ([2], [pid])
    assert server.log.count("it goes on serving with its old steps") == 1
    status, answer = control(server, "load", name)
    assert status == 400 and "non-existing output 'y'" in answer["error"]
    assert output_of(server, name) == [pid]

    edit(server.models / name / "config.pbtxt", 'key: "y"', 'key: "z"')
    assert control(server, "load", name) == (200, None) and output_of(server, name) == [2]
    eventually(lambda: not is_alive(pid))
    control(server, "unload", step)


def test_in_poll_mode_an_ensemble_may_arrive_before_its_new_step(serve, repository, tmp_path):
    add_step(repository, "old", "return [out(y=x + 1)]")
    add_ensemble(repository, "pipeline", "old x=x -> y=y")
    server = serve("--model-control-mode=poll", "--repository-poll-secs=0.05")
    edit(repository / "pipeline/config.pbtxt", '"old"', '"new"')
    eventually(lambda: "'new' is not available" in server.log)
    assert output_of(server, "pipeline") == [1]
    add_step(tmp_path, "new", "return [out(y=x + 2)]")
    (tmp_path / "new").rename(repository / "new")
    eventually(lambda: output_of(server, "pipeline") == [2])
