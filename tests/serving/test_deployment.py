"""Life under a supervisor or behind a proxy: starts, stops, signals and settings."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import threading

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import yaml
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support import ROOT, TIMEOUT, eventually, is_alive, require
from support.serving import (
    SCRIPTED,
    SCRIPTED_CONFIG,
    Endpoint,
    Server,
    add_model,
    control,
    script,
    serve_command,
    serving,
)

HELLO = script("return [text('hello')]")


@contextlib.contextmanager
def reserved_port():
    """A port that only a server with --reuse-http-port can bind meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_slow_start_is_live_at_once_and_holds_its_requests(tmp_path, is_stopped):
    slow = SCRIPTED.replace("self.args = args", f"wait_for('{tmp_path}/go')")
    add_model(tmp_path / "models", "script", code=slow)
    log = tmp_path / "log"
    command = serve_command(tmp_path / "models", f"--log-file={log}", "--strict-readiness=false")
    with subprocess.Popen(command) as process, contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        eventually(
            lambda: (
                log.exists() and "0 of 1 models are done, and next are script" in log.read_text()
            )
        )
        server = Endpoint(*re.findall(r"is on ([\d.:]+)", log.read_text())[:3])
        assert server.ask("/v2/health/live")[0] == 200
        assert not server.is_ready() and not server.is_ready("script")
        waiting = stack.enter_context(
            contextlib.closing(server.send("/v2/models/script/infer", HELLO))
        )
        if is_stopped:
            process.terminate()
            assert (waiting.getresponse().status, process.wait(TIMEOUT)) == (503, 0)
        else:
            (tmp_path / "go").touch()
            assert waiting.getresponse().status == 200
            eventually(server.is_ready)


def test_a_shared_port_takes_no_client_until_its_server_is_ready(tmp_path):
    add_model(tmp_path / "old", "script")
    loading = f"open('{tmp_path}/loading', 'w'); time.sleep(600)"
    add_model(tmp_path / "new", "script", code=SCRIPTED.replace("self.args = args", loading))
    with reserved_port() as port, contextlib.ExitStack() as stack:
        flags = f"--http-port={port}", "--reuse-http-port"
        old = stack.enter_context(serving(tmp_path / "old", *flags))
        new = stack.enter_context(subprocess.Popen(serve_command(tmp_path / "new", *flags)))
        stack.callback(new.kill)
        eventually((tmp_path / "loading").exists)
        assert all(old.is_ready() for _ in range(30))
        assert old.ask("/v2/health/live", None, None, old.metrics)[0] == 200


PROXY = """
defaults
  mode http
  retries 0
  timeout connect 30s
  timeout client 30s
  timeout server 30s
  timeout check 30s
listen models
  bind fd@{}
  http-reuse always
  option httpchk GET /v2/health/ready
  server a 127.0.0.1:{} check inter 250ms fall 1 rise 1
  server b 127.0.0.1:{} check inter 250ms fall 1 rise 1
"""


def test_a_rolling_restart_behind_a_proxy_loses_no_request(tmp_path):
    """With the default delay, and a proxy that never retries."""
    require("haproxy")
    add_model(tmp_path / "models", "script")
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserved_port()) for _ in range(2)]
        front = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        (tmp_path / "proxy").write_text(PROXY.format(front.fileno(), *ports))

        def start(port):
            command = serve_command(tmp_path / "models", f"--http-port={port}", "--reuse-http-port")
            command.remove("--drain-delay-secs=0")
            return stack.enter_context(Server([*command, "--access-log"], tmp_path / f"log{port}"))

        def load():
            statuses = set()
            while not done.is_set():
                statuses.add(proxy.fetch("/v2/models/script/infer", HELLO).status)
            return statuses

        old, done = start(ports[0]), threading.Event()
        haproxy = subprocess.Popen(
            ["haproxy", "-db", "-f", tmp_path / "proxy"], pass_fds=[front.fileno()]
        )
        stack.enter_context(haproxy)
        stack.callback(haproxy.kill)
        proxy = Endpoint(f"127.0.0.1:{front.getsockname()[1]}", None, None)
        eventually(lambda: old.log.count("/v2/health/ready 200") > 3)
        pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
        stack.callback(done.set)
        clients = [pool.submit(load) for _ in range(3)]
        new = start(ports[1])
        eventually(lambda: "/infer 200" in new.log)
        old.process.terminate()
        eventually(lambda: not old.is_ready())
        assert old.fetch("/v2/models/script/infer", HELLO).headers["Connection"] == "close"
        assert old.process.wait(TIMEOUT) == 0
        done.set()
        assert [it.result() for it in clients] == [{200}] * 3


def test_the_serving_runtimes_arguments_and_probes_work(tmp_path):
    add_model(tmp_path / "models", "script")
    (container,) = yaml.safe_load((ROOT / "deploy/serving-runtime.yaml").read_text())["spec"][
        "containers"
    ]
    image = dict(re.findall(r"(TENSORFERRY_\w+)=(\S+)", (ROOT / "deploy/Dockerfile").read_text()))
    image = {name: it.replace("0.0.0.0", "127.0.0.2") for name, it in image.items()}
    command = serve_command(tmp_path / "models", f"--log-file={tmp_path}/json")
    command[4:4] = [it for it in container["args"] if "/mnt/" not in it]
    with Server(command, tmp_path / "log", image) as server:
        assert server.metrics.startswith("127.0.0.2:")
        for probe in (
            container["livenessProbe"]["httpGet"],
            container["readinessProbe"]["httpGet"],
        ):
            assert f"--http-port={probe['port']}" in container["args"]
            assert server.ask(probe["path"])[0] == 200


def test_flags_come_from_the_environment_and_keys_stay_out_of_workers(tmp_path):
    add_model(tmp_path / "models", "script")
    (rules := tmp_path / "rules").write_text("logging:admin=other\n")
    environment = {
        "TENSORFERRY_API_KEY": "one\ntwo\n",
        "TENSORFERRY_HTTP_RESTRICTED_API_FILE": str(rules),
        "TENSORFERRY_HTTP_HEADER_FORWARD_PATTERN": ".*",
        "TENSORFERRY_GRPC_PORT": "not read, since the flag is given",
        "TENSORFERRY_SAGEMAKER_PORT": "tcp://10.0.0.1:80",
    }
    with serving(tmp_path / "models", env=environment) as server:
        code = "return [text([os.getenv('TENSORFERRY_API_KEY'), json.loads(request.parameters())])]"
        headers = {"Authorization": "Bearer two", "admin": "other"}
        seen = server.ask("script/infer", script(code), headers)[1]["outputs"][0]["data"][0]
        assert seen.startswith("[None, {") and "two" not in seen and "other" not in seen
        keys = ("one", "other")
        assert [
            server.ask("/v2/logging", None, {"Authorization": f"Bearer {it}"})[0] for it in keys
        ] == [403, 200]
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            assert client.is_server_ready()
            assert client.get_model_metadata("script", headers={"authorization": "Bearer one"})
            with pytest.raises(Exception, match="UNAUTHENTICATED"):
                client.get_model_metadata("script")
        assert "sagemaker" not in server.log


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("API_KEY", "", "not empty"),
        ("API_KEY_FILE", "", "--api-key-file"),
        ("API_KEY_FILE", "/dev/null", "has no key"),
        ("MAX_CONNECTIONS", "many", "TENSORFERRY_MAX_CONNECTIONS"),
        ("HTTP_HEADER_FORWARD_PATTERN", "(", "is not valid"),
        ("HTTP_ALLOW_ORIGIN", "example.com", "such as https://"),
        ("CACHE_CONFIG", "local,size=1GB", "whole number"),
        ("TRACE_CONFIG", "mode=opentelemetry\nrate=often", "trace_rate"),
        ("METRICS_CONFIG", "summary_quantiles=2:0.1", "from 0 to 1"),
    ],
)
def test_a_wrong_setting_stops_the_start_with_its_cause(tmp_path, variable, value, cause):
    environment = os.environ | {f"TENSORFERRY_{variable}": value}
    done = subprocess.run(
        serve_command(tmp_path), env=environment, capture_output=True, text=True, timeout=TIMEOUT
    )
    assert done.returncode and cause in done.stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    add_model(models := tmp_path_factory.mktemp("deployment") / "models", "script")
    flags = [f"--{it}-header-forward-pattern=^X-Tenant" for it in ("http", "grpc")]
    flags += ["--http-allow-origin=https://App.example/", "--model-control-mode=explicit"]
    flags += ["--load-model=script", "--model-load-retry-count=2"]
    with serving(models, *flags) as server:
        server.models = models
        yield server


def test_matching_headers_become_parameters_and_overrule_the_body(server):
    code, headers = "return [text(request.parameters())]", {"x-tenant-id": "7", "x-other": "8"}
    _, answer = server.ask("script/infer", script(code, parameters={"x-tenant-id": "0"}), headers)
    assert answer["outputs"][0]["data"] == ['{"x-tenant-id":"7"}']
    assert (
        server.ask("script/generate", {"code": code}, headers)[1]["text"] == '{"x-tenant-id":"7"}'
    )
    given = tritonclient.grpc.InferInput("code", [1], "BYTES")
    given.set_data_from_numpy(np.array([code], dtype=object))
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        assert (
            client.infer("script", [given], headers=headers).as_numpy("text")[0]
            == b'{"x-tenant-id":"7"}'
        )


@pytest.mark.parametrize(
    ("origin", "is_allowed"), [("https://app.example", True), ("https://app.example.org", False)]
)
def test_only_a_named_origin_may_call_from_a_browser(server, origin, is_allowed):
    headers = {"Origin": origin, "Access-Control-Request-Headers": "authorization"}
    with contextlib.closing(server.send("/v2/models/absent")) as connection:
        connection.getresponse().read()
        connection.request("OPTIONS", "/v1/completions", headers=headers)
        preflight = connection.getresponse()
    assert (preflight.status == 204) == is_allowed
    assert preflight.headers["Access-Control-Allow-Headers"] == (
        "authorization" if is_allowed else None
    )
    answer = server.fetch("/v2/models/absent", None, headers)
    assert answer.headers["Access-Control-Allow-Origin"] == (origin if is_allowed else None)


def test_reflection_describes_the_service(server):
    with grpc.insecure_channel(server.grpc) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        services = {"inference.GRPCInferenceService", "grpc.health.v1.Health"}
        assert services <= set(database.get_services())
        (service,) = database.FindFileContainingSymbol("inference.GRPCInferenceService").service
    assert "ModelInfer" in [it.name for it in service.method]


@pytest.mark.parametrize(("failures", "status"), [(2, 200), (3, 400)])
def test_a_failed_load_is_tried_again(server, tmp_path, failures, status):
    fail = f"open(f'{tmp_path}/{{os.getpid()}}', 'w'); "
    fail += f"assert len(os.listdir('{tmp_path}')) > {failures}"
    add_model(
        server.models, name := f"flaky{failures}", code=SCRIPTED.replace("self.args = args", fail)
    )
    assert (control(server, "load", name)[0], len(os.listdir(tmp_path))) == (status, 3)


def workers(server, name):
    return set(
        next(
            it["pids"]
            for it in server.ask("/top", None, None, server.metrics)[1]["models"]
            if it["name"] == name
        )
    )


def scale(server, name, count, more=""):
    config = SCRIPTED_CONFIG + more + f"instance_group {{ count: {count} kind: KIND_CPU }}"
    (server.models / name / "config.pbtxt").write_text(config)
    return control(server, "load", name)[0]


def test_a_new_instance_count_leaves_the_other_workers_running(server, tmp_path):
    code = SCRIPTED.replace("self.args = args", f"assert not os.path.exists('{tmp_path}/broken')")
    code += f"\ndef finalize(self):\n    open(f'{tmp_path}/{{os.getpid()}}', 'w')"
    add_model(server.models, "scaled", SCRIPTED_CONFIG + "instance_group { kind: KIND_CPU }", code)
    control(server, "load", "scaled")
    first = workers(server, "scaled")
    assert scale(server, "scaled", 3) == 200
    three = workers(server, "scaled")
    assert len(three) == 3 and first < three
    assert server.ask("scaled/config")[1]["instance_group"][0]["count"] == 3
    held = script(
        f"open(f'{tmp_path}/in{{os.getpid()}}', 'w'); wait_for('{tmp_path}/go')\n"
        "return [text(os.getpid())]"
    )
    busy = [server.send("/v2/models/scaled/infer", held) for _ in range(3)]
    eventually(lambda: len(list(tmp_path.glob("in*"))) == 3)
    assert scale(server, "scaled", 1) == 200
    (tmp_path / "go").touch()
    assert {int(json.load(it.getresponse())["outputs"][0]["data"][0]) for it in busy} == three
    eventually(lambda: not any(map(is_alive, three - first)))
    assert all((tmp_path / str(pid)).exists() for pid in three - first)
    (tmp_path / "broken").touch()
    assert scale(server, "scaled", 2) == 400
    assert {server.evaluate("os.getpid()", "scaled")} == workers(server, "scaled") == first
    assert "has changed" not in server.log


def test_the_served_config_with_another_count_restarts_nothing(server):
    add_model(server.models, "served")
    control(server, "load", "served")
    first, config = workers(server, "served"), server.ask("served/config")[1]
    config["instance_group"][0]["count"] = 2
    assert control(server, "load", "served", config=json.dumps(config))[0] == 200
    assert first < workers(server, "served")


def test_a_removed_instance_finishes_its_sequences(server):
    stateful = "sequence_batching { max_sequence_idle_microseconds: 600000000 }"
    add_model(server.models, "stateful")
    scale(server, "stateful", 2, stateful)

    def step(number, **flags):
        return server.evaluate(
            "os.getpid()", "stateful", parameters={"sequence_id": number, **flags}
        )

    pids = [step(number, sequence_start=True) for number in (1, 2)]
    scale(server, "stateful", 1, stateful)
    assert [step(number, sequence_end=True) for number in (1, 2)] == pids
    eventually(lambda: sum(map(is_alive, pids)) == 1)
    assert is_alive(step(3, sequence_start=True))


@pytest.mark.parametrize(("given", "expected"), [(None, "1"), ("3", "3")])
def test_workers_share_the_cores_unless_the_user_has_chosen(tmp_path, monkeypatch, given, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if len(cores := sorted(os.sched_getaffinity(0))[:2]) < 2:
        pytest.skip("it takes two cores")
    add_model(
        tmp_path / "models",
        "script",
        SCRIPTED_CONFIG + "instance_group { count: 2 kind: KIND_CPU }",
    )
    command = ["taskset", "-c", ",".join(map(str, cores)), *serve_command(tmp_path / "models")]
    with Server(command, tmp_path / "log", given and {"OMP_NUM_THREADS": given}) as server:
        assert server.evaluate("os.getenv('OMP_NUM_THREADS')") == expected


def test_a_json_log_has_each_request_and_is_reopened_on_sighup(tmp_path):
    add_model(tmp_path / "models", "script")
    log = tmp_path / "entries"

    def entries(file):
        return [json.loads(line) for line in file.read_text().splitlines()]

    with serving(
        tmp_path / "models", "--log-format=json", "--access-log", f"--log-file={log}"
    ) as server:
        server.run(
            r"pb.Logger.log_warn('a\n\u2028é'); return [text('')]", outputs=[{"name": "text"}]
        )
        with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
            client.is_server_live()
        eventually(lambda: log.read_text().count("\n") == 3)
        log.rename(old := tmp_path / "old")
        server.process.send_signal(signal.SIGHUP)
        eventually(log.exists)
        server.ask("/v2/absent?key=secret")
    said, *requests = entries(old)
    assert (said["level"], said["message"]) == ("warning", "[script_0] a\n\u2028é")
    found = {(it["path"].rpartition("/")[2], it["status"], it["grpc_status"]) for it in requests}
    assert found == {("infer", 200, None), ("ServerLive", 200, 0)}
    assert [(it["path"], it["status"]) for it in entries(log) if "path" in it] == [
        ("/v2/absent", 404)
    ]
