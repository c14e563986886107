"""A worker that replaces a dead one runs what was loaded, whatever has become of the files."""

import os
import shutil
import signal

import pytest
from support import eventually
from support.serving import SCRIPTED, add_model, control, script

EXPLICIT = "--model-control-mode=explicit", "--load-model=script"
READS_ITS_FILES = SCRIPTED.replace(
    "self.args = args",
    """import near
    folder = pathlib.Path(args["model_repository"])
    files = "notes.txt", "1/weights", "../common.txt", ".hidden"
    self.seen = ["old", near.mark, *(open(folder / it).read(3) for it in files)]
    self.config = args["model_config"]""",
)


@pytest.fixture
def folder(repository):
    folder = add_model(repository, "script", code=READS_ITS_FILES)
    (folder / "1/near.py").write_text("mark = 'old'")
    for file in ("notes.txt", "1/weights", "../common.txt", ".hidden"):
        (folder / file).write_text("old")
    return folder


def restart(server):
    assert server.ask("script/infer", script("os._exit(1)"))[0] == 503
    eventually(server.is_ready)


@pytest.mark.parametrize("change", ["edited", "failed to reload"])
def test_a_restart_runs_the_code_and_config_that_were_loaded(folder, serve, tmp_path, change):
    os.truncate(folder / "1/weights", 17 << 20)
    (scratch := tmp_path / "scratch").mkdir()
    server = serve(*EXPLICIT, env={"TMPDIR": str(scratch)})
    loaded = server.evaluate("[self.seen, self.config]")
    (folder / "notes.txt").write_text("old")
    restart(server)
    assert server.evaluate("pb.get_model_dir()") == str(folder / "1")

    for file in (folder / "1/model.py", folder / "1/near.py", folder / "notes.txt"):
        file.write_text(file.read_text().replace("old", "new"))
    (folder / "config.pbtxt").write_text("max_batch_size: 8 }")
    if change == "failed to reload":
        assert control(server, "load", "script")[0] == 400
    for _ in range(2):
        restart(server)
        assert server.evaluate("[self.seen, self.config]") == loaded
    assert loaded[0] == ["old"] * 6 and "restarts from what was loaded" in server.log
    control(server, "unload", "script")
    eventually(lambda: not os.listdir(scratch))


def test_a_restart_outlives_the_folder_of_its_version(folder, serve):
    server = serve()
    shutil.rmtree(folder / "1")
    restart(server)
    assert server.evaluate("self.seen") == ["old"] * 6


def test_a_large_file_that_changed_stops_a_restart_until_the_next_load(folder, serve):
    os.truncate(weights := folder / "1/weights", 17 << 20)
    server = serve(*EXPLICIT)
    with weights.open("r+") as file:
        file.write("new")
    os.kill(server.evaluate("os.getpid()"), signal.SIGKILL)
    cause = f"{weights} has changed since the model was loaded"
    eventually(lambda: cause in (server.states()["script"] or "") and cause in server.log)
    assert not server.is_ready() and server.ask("script/infer", script(""))[0] == 503
    assert control(server, "load", "script")[0] == 200
    assert server.evaluate("self.seen[3]") == "new" and server.states() == {"script": None}


def test_a_model_that_writes_into_its_folder_as_it_loads_restarts_there(repository, serve):
    writing = """for name in ("engine", "log"):
        open(f"{pb.get_model_dir()}/{name}", "a").write("x")"""
    folder = add_model(repository, "script", code=SCRIPTED.replace("self.args = args", writing))
    (folder / "1/engine").write_bytes(bytes(17 << 20))
    server = serve()
    restart(server)
    assert (folder / "1/log").read_text() == "xx"


def test_the_text_of_an_exit_in_execute_is_logged(repository, serve):
    add_model(repository, "script")
    server = serve()
    assert server.ask("script/infer", script("sys.exit('out of\\npaper')"))[0] == 503
    assert r"[script_0] SystemExit: out of\npaper" in server.log
