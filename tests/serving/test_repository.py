"""Model folders, their configs and environments, and the command line."""

import io
import os
import re
import shlex
import socket
import subprocess
import sys
import sysconfig
import tarfile
import venv
from pathlib import Path

import numpy as np
import pytest
from support import TIMEOUT, eventually
from support.serving import (
    ECHO,
    JSON_LENGTH,
    SCRIPTED,
    SCRIPTED_CONFIG,
    Server,
    add_model,
    echoed,
    parameter,
    serve_command,
    tensor,
)

KEEP_GOING = "--exit-on-error=false"


def refusal(command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode in (1, 2) and "Traceback" not in done.stderr
    return done.stdout + done.stderr


def test_the_server_says_what_it_serves_and_where(server):
    assert re.search(r"^Model +Version +Status\n(\w+ +1 +READY\n){5}\nServing HTTP", server.log)
    assert f"on {server.http} (this machine only" in server.log
    assert server.http.startswith("127.0.0.1:")


def test_each_model_that_cannot_load_has_its_reason_and_the_others_are_served(repository, serve):
    configs = {
        "typo": ("\n\nmax_batchsize: 1", "typo/config.pbtxt:3: field 'max_batchsize' not found"),
        "engine": ('\nbackend: "tensorrt"', "config.pbtxt:2: backend 'tensorrt' is not supported"),
        "stateful": ("sequence_batching { state {} }", "state '' must have an input_name"),
        "warm": (
            "max_batch_size: 2000000000 model_warmup { batch_size: 2000000000 }",
            "its batch_size must be at most 16384",
        ),
        "renamed": ('name: "other"', "'other' is not its folder's"),
        "escape": ('default_model_filename: "../../script/1/model.py"', "inside the version's"),
        "nameless": ('default_model_filename: "absent.py"', "Python model file not found"),
        "unversioned": ("version_policy { specific { versions: 2 } }", "version 2 has no folder"),
        "lost": (
            'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/absent" } }',
            "config.pbtxt:1: EXECUTION_ENV_PATH /absent cannot be used: No such file",
        ),
    }
    codes = {
        "syntax": ("def execute(:", "SyntaxError"),
        "empty": ("pass", "no class TritonPythonModel with an execute"),
        "raises": (SCRIPTED + "\ndef initialize(self, _): 1 / 0", "ZeroDivisionError"),
        "crashes": (SCRIPTED + "\ndef initialize(self, _): os.abort()", "SIGABRT"),
    }
    for name, (config, _) in configs.items():
        add_model(repository, name, config)
    for name, (code, _) in codes.items():
        add_model(repository, name, code=code)
    add_model(repository, "script")
    for litter in (".git", "lost+found", "System Volume Information", "@eaDir"):
        (repository / litter).mkdir()
    (repository / "unmounted").symlink_to("absent")
    server = serve(KEEP_GOING)
    assert "unmounted is skipped: it is a link to nothing" in server.log
    states = server.states()
    assert states.pop("script") is None and states.keys() == configs.keys() | codes.keys()
    for name, (_, cause) in (configs | codes).items():
        assert cause in states[name] and cause in server.log
        status, answer = server.ask(f"{name}/infer", {"inputs": []})
        assert status == 404 and cause in answer["error"] and not server.is_ready(name)
    assert not server.is_ready() and server.run("return [text('on')]") == "on"
    eventually(lambda: len(server.children()) == 1)


def test_by_default_a_model_that_cannot_load_stops_the_server(repository):
    add_model(repository, "engine", 'platform: "tensorrt_plan"')
    add_model(repository, "script")
    output = refusal(serve_command(repository))
    assert "UNAVAILABLE" in output and KEEP_GOING in output


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("models/script", "models/script is a model's own folder"),
        ("models/script/1", "models/script is a model's own folder"),
        ("", "--model-repository is one level too high"),
    ],
)
@pytest.mark.parametrize("flags", ["", "--model-control-mode=explicit --load-model=script"])
def test_a_repository_at_the_wrong_level_is_called_that(repository, given, cause, flags):
    add_model(repository, "script")
    assert cause in refusal(serve_command(repository.parent / given, *flags.split()))


def test_what_a_model_raises_at_load_is_one_entry_of_the_log(repository, serve, tmp_path):
    add_model(repository, "exits", code="sys.exit('set HF_TOKEN')")
    raising = "raise ValueError('a\\x1b[2J\\nE0101 forged') from KeyError('root')"
    add_model(repository, "raises", code=SCRIPTED.replace("self.args = args", raising))
    server = serve(KEEP_GOING, f"--log-file={tmp_path / 'entries'}")
    lines = (tmp_path / "entries").read_text().splitlines()
    (exits,), (raises,) = ([it for it in lines if word in it] for word in ("HF_TOKEN", "forged"))
    assert "SystemExit: set HF_TOKEN" in exits and "Caused by KeyError: 'root'" in raises
    assert r"ValueError: a\u{1b}[2J\nE0101 forged" in raises
    assert "\x1b" not in server.log and "Traceback" not in server.log


EMULATOR = """
import tensorferry as ferry

class Emulator(ferry.Backend):
    def device_count(self): return 1
    def properties(self, _): return ferry.DeviceProperties("E", b"e" * 16, 1, is_software=True)
    def allocate(self, *_): raise MemoryError
    free = copy = allocate
"""


def test_a_software_device_is_a_gpu_only_if_its_backend_is_named(repository, serve, tmp_path):
    (listed := tmp_path / "site/emulator-0.dist-info").mkdir(parents=True)
    (listed / "METADATA").write_text("Name: emulator")
    (listed / "entry_points.txt").write_text("[tensorferry.backends]\nsoft = emulator:Emulator")
    (tmp_path / "site/emulator.py").write_text(EMULATOR)
    on_gpu = SCRIPTED_CONFIG + "instance_group { kind: KIND_GPU }"
    add_model(repository, "unnamed", on_gpu)
    add_model(repository, "named", on_gpu + parameter("DEVICE_TYPE", "soft"))
    path = os.pathsep.join([str(listed.parent), *filter(None, [os.getenv("PYTHONPATH")])])
    server = serve(KEEP_GOING, env={"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""})
    assert "software device, which needs --device-type=soft" in server.states()["unnamed"]
    assert server.evaluate("self.args['model_instance_kind']", "named") == "GPU"


def test_the_version_policy_chooses_among_numbered_folders(repository, serve):
    policies = {"latest": "", "all": "all {}", "some": "specific { versions: [1, 7, 10] }"}
    for name, policy in policies.items():
        config = SCRIPTED_CONFIG + f"version_policy {{ {policy} }}"
        add_model(repository, name, config, versions=(1, 2, 10, "011", "notes"))
    server = serve()
    served = {name: server.ask(name)[1]["versions"] for name in policies}
    assert served == {"latest": ["10"], "all": ["1", "2", "10"], "some": ["1", "10"]}
    asked = [server.evaluate("self.args['model_version']", it) for it in ("all", "all/versions/2")]
    assert asked == ["10", "2"] and "version 7 has no folder" in server.log


COMPLETING = """
@staticmethod
def auto_complete_config(config):
    os.environ["COMPLETED_HERE"] = "yes"
    config.add_input({"name": "x", "data_type": "TYPE_INT8", "dims": [2]})
    config.add_output({"name": "out_x", "data_type": "TYPE_INT8", "dims": [2]})
    config.set_max_batch_size(4)
    config.set_dynamic_batching()
    return config

def initialize(self, args):
    assert "COMPLETED_HERE" not in os.environ
    assert json.loads(args["model_config"])["max_batch_size"] == 4
"""


def test_a_model_may_complete_its_config_but_not_contradict_it(repository, serve):
    add_model(repository, "bare", None, COMPLETING + ECHO)
    add_model(repository, "partial", 'input { name: "x" }', COMPLETING + ECHO)
    add_model(repository, "contrary", echoed("x", "FP32", [2]), COMPLETING + ECHO)
    server = serve(KEEP_GOING)
    for name in ("bare", "partial"):
        assert server.ask(f"{name}/generate", {"x": [1, 2]})[1]["out_x"] == [1, 2]
        assert server.ask(f"{name}/config")[1]["dynamic_batching"]["preferred_batch_size"] == [4]
    assert "configuration specifies data_type TYPE_FP32" in server.states()["contrary"]
    states = serve(KEEP_GOING, "--disable-auto-complete-config").states()
    assert "No such file" in states["bare"] and "must specify 'data_type'" in states["partial"]


def test_reshape_stands_between_the_client_and_the_model(repository, serve):
    config = """
        input { name: "x" data_type: TYPE_INT8 dims: [-1, 4] reshape { shape: [-1, 2, 2] } }
        output { name: "sum" data_type: TYPE_INT8 dims: [1] reshape { shape: [] } }
    """
    code = """
        def execute(self, requests):
            x = requests[0].inputs()[0].as_numpy()
            assert x.shape[1:] == (2, 2)
            return [pb.InferenceResponse([pb.Tensor("sum", np.array(x.sum(), np.int8))])]
    """
    add_model(repository, "sum", config, code)
    server = serve()
    _, answer = server.ask("sum/infer", {"inputs": [tensor("x", "INT8", [3, 4], [1] * 12)]})
    assert answer["outputs"] == [tensor("sum", "INT8", [1], [12])]
    assert server.fetch("/v2/models/sum/infer", b"\2" * 8, {JSON_LENGTH: "0"}).data.endswith(
        b"}\x10"
    )


def test_a_model_imports_its_neighbours_and_may_have_any_file_name(repository, serve):
    folder = add_model(repository, "script", SCRIPTED_CONFIG + 'default_model_filename: "a.b.py"')
    (folder / "1/model.py").rename(folder / "1/a.b.py")
    (folder / "1/near.py").write_text("value = 1")
    (folder / "common.py").write_text("value = 2")
    code = "import near, common; return [text(near.value + common.value)]"
    assert serve().run(code) == "3"


def test_tritons_flags_and_hints_are_accepted_with_a_warning(repository, serve, tmp_path):
    folder = add_model(repository, "script", "not read")
    (folder / "configs").mkdir()
    (folder / "configs/tuned.pbtxt").write_text('metric_tags { key: "a" }' + SCRIPTED_CONFIG)
    add_model(repository, "broken", "not read")
    flags = """--model-control-mode explicit --load-model script --model-config-name=tuned
        --backend-config=python,shm-default-byte-size=1 --pinned-memory-pool-byte-size 0
        --grpc-use-ssl=false --log-verbose 1 --log-info=0"""
    server = serve(*flags.split(), f"--log-file={tmp_path / 'entries'}")
    server.run("pb.Logger.log_info('hidden'); pb.Logger.log_verbose('shown'); return [text('')]")
    entries = re.findall(r"^(.).*?\] (.*)", (tmp_path / "entries").read_text(), re.MULTILINE)
    assert [*entries[:2], entries[3]] == [
        ("W", "ignoring --backend-config, --pinned-memory-pool-byte-size: no meaning here"),
        ("W", f"{folder}/configs/tuned.pbtxt:1: metric_tags is ignored"),
        ("I", "[script_0] shown"),
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model-namespacing=true", "would not be safe"),
        ("--http-prot=1", "unrecognized"),
        ("--exit-timeout-secs=nan", "is not from 0"),
        ("--model-repository=/absent", "cannot read the model repository /absent"),
        ("--model-control-mode=explicit --load-model=../x", "is in no model repository"),
    ],
)
def test_a_wrong_command_line_is_refused_with_the_cause(repository, flags, cause):
    assert cause in refusal(serve_command(repository, *flags.split()))


def test_a_model_may_import_from_where_the_server_was_started(
    repository, serve, tmp_path, monkeypatch
):
    (tmp_path / "our_code.py").write_text("ANSWER = 42")
    monkeypatch.chdir(tmp_path)
    add_model(repository, "script")
    assert serve().evaluate("__import__('our_code').ANSWER") == 42


def test_a_port_in_use_is_refused(repository):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = refusal(serve_command(repository, f"--grpc-port={port}"))
    assert f"cannot serve gRPC on 127.0.0.1:{port}: Address already in use" in output


def make_environment(folder, with_numpy=True):
    """A venv that has neither tensorferry nor anything else of ours, but perhaps NumPy."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(np.__file__).parents[1].glob("numpy*") if with_numpy else ():
        (packages / entry.name).symlink_to(entry)
    return packages


def in_environment(path):
    return SCRIPTED_CONFIG + parameter("EXECUTION_ENV_PATH", path)


def test_a_model_in_its_own_venv_sees_none_of_the_servers_packages(repository, serve):
    folder = add_model(repository, "script", in_environment("$$TRITON_MODEL_DIRECTORY/venv"))
    make_environment(folder / "venv")
    path = [str(Path(pytest.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    server = serve(env={"PYTHONPATH": os.pathsep.join(path)})
    assert server.evaluate("sys.prefix") == str(folder / "venv")
    assert server.evaluate("__import__('importlib.util').util.find_spec('pytest')") is None


def test_an_archive_is_unpacked_once_activated_and_gone_after_sigkill(repository, serve, tmp_path):
    make_environment(folder := tmp_path / "packed")
    (folder / "conda-meta").mkdir()
    (folder / "etc/conda/activate.d").mkdir(parents=True)
    (folder / "etc/conda/activate.d/set.sh").write_text("export ACTIVATED=$CONDA_PREFIX")
    with tarfile.open(tmp_path / "env.tar.gz", "w:gz") as archive:
        archive.add(folder, ".")
    for name in ("one", "two"):
        add_model(repository, name, in_environment(tmp_path / "env.tar.gz"))
    (scratch := tmp_path / "scratch").mkdir()
    server = serve(env={"TMPDIR": str(scratch)})
    (unpacked,) = map(str, scratch.iterdir())
    for name in ("one", "two"):
        assert server.evaluate("[sys.prefix, os.environ['ACTIVATED']]", name) == [unpacked] * 2
    server.process.kill()
    eventually(lambda: not os.listdir(scratch))


def test_an_environment_that_cannot_work_fails_at_load_with_the_reason(repository, serve, tmp_path):
    make_environment(tmp_path / "no_numpy", with_numpy=False)
    packages = make_environment(tmp_path / "old_numpy", with_numpy=False)
    (packages / "numpy.py").write_text("__version__ = '1.21.0'")
    packages = make_environment(tmp_path / "old_python")
    (packages / "pretend.pth").write_text("import sys; sys.hexversion = 0x030A0000")
    (tmp_path / "empty").mkdir()
    (tmp_path / "text").write_text("not an archive")
    escapes = {"dots": "../escaped", "absolute": f"{tmp_path}/escaped", "link": "out/escaped"}
    for name, member in escapes.items():
        with tarfile.open(tmp_path / name, "w:gz") as archive:
            link = tarfile.TarInfo("out")
            link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
            archive.addfile(link)
            archive.addfile(tarfile.TarInfo(member), io.BytesIO())
    causes = dict.fromkeys(escapes, "outside") | {
        "no_numpy": "it has no NumPy",
        "old_numpy": "its NumPy 1.21.0 is too old",
        "old_python": "3.11 or later is needed",
        "empty": "it has no bin/python",
        "text": "cannot be unpacked as a .tar.gz",
    }
    for name in causes:
        add_model(repository, name, in_environment(tmp_path / name))
    states = serve(KEEP_GOING, env={"TMPDIR": str(tmp_path)}).states()
    assert {name: cause for name, cause in causes.items() if cause in states[name]} == causes
    assert not list(tmp_path.glob("escaped")) + list(tmp_path.glob("tensorferry-*"))


def test_the_demo_prints_commands_that_work(repository, tmp_path):
    ports = serve_command(repository)[-3:]
    with Server(
        [sys.executable, "-m", "tensorferry", "demo", "--serve", *ports], tmp_path / "log"
    ) as demo:
        eventually(lambda: demo.log.count("curl") == 2)
        commands = [shlex.split(line) for line in demo.log.splitlines() if "curl" in line]
        answers = [demo.fetch(url.split(demo.http)[1], body).data for *_, url, _, body in commands]
    assert b'"sum":[11.0,22.0,33.0]' in answers[0]
    assert re.findall(rb'"word":"(\w+)"', answers[1]) == b"one word at a time".split()
