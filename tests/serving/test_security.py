"""TLS, and APIs that need a key."""

import http.client
import shutil
import signal
import socket
import ssl
import subprocess

import grpc
import numpy as np
import pytest
import tritonclient.grpc
from support import MIB, TIMEOUT, eventually, require
from support.serving import add_model, binary, script, serve_command, serving
from tritonclient.grpc import service_pb2

# Every API, and the routes and methods of each.
APIS = {
    "health": (
        ["/v2/health/live", "/v2/health/ready", "script/ready"],
        ["ServerLive", "ServerReady", "ModelReady"],
    ),
    "metadata": (["/v2", "script", "script/versions/1"], ["ServerMetadata", "ModelMetadata"]),
    "inference": (
        ["script/infer", "script/generate", "script/versions/1/generate_stream"],
        ["ModelInfer", "ModelStreamInfer"],
    ),
    "model-config": (["script/config"], ["ModelConfig"]),
    "model-repository": (
        [f"/v2/repository/{it}" for it in ("index", "models/a/load", "models/a/unload")],
        ["RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload"],
    ),
    "shared-memory": (
        [
            f"/v2/{it}sharedmemory/{to}"
            for it in ("system", "cuda")
            for to in ("status", "unregister")
        ],
        [
            f"{it}SharedMemory{to}"
            for it in ("System", "Cuda")
            for to in ("Status", "Register", "Unregister")
        ],
    ),
    "statistics": (["stats", "script/stats"], ["ModelStatistics"]),
    "trace": (["/v2/trace/setting", "script/trace/setting"], ["TraceSetting"]),
    "logging": (["/v2/logging"], ["LogSettings"]),
}


@pytest.fixture(scope="module")
def restricted(tmp_path_factory):
    add_model(models := tmp_path_factory.mktemp("restricted") / "models", "script")
    names = ("http-restricted-api", "grpc-restricted-protocol")
    flags = [f"--{name}={api}:Key={api}=:1" for name in names for api in APIS]
    with serving(models, *flags) as server:
        yield server


@pytest.mark.parametrize("api", APIS)
def test_each_route_needs_the_key_of_its_api(restricted, api):
    another = "trace" if api != "trace" else "health"
    for path in APIS[api][0]:
        for headers in ({}, {"key": api}, {"key": f"{another}=:1"}):
            status, answer = restricted.ask(path, None, headers)
            assert status == 403 and "expecting header 'Key'" in answer["error"]
        assert restricted.ask(path, None, {"key": f"{api}=:1"})[0] in (200, 400, 405, 501, 503)


def test_each_method_needs_the_key_of_its_api(restricted):
    service = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
    apis = {method: api for api, (_, methods) in APIS.items() for method in methods}

    def is_refused(channel, method, key):
        call = channel.unary_stream(f"/{service.full_name}/{method}")
        try:
            list(call(b"", metadata=[("triton-grpc-protocol-key", key)], timeout=TIMEOUT))
        except grpc.RpcError as error:
            return "This protocol is restricted" in error.details()
        return False

    with grpc.insecure_channel(restricted.grpc) as channel:
        for method in service.methods_by_name:
            allowed = [api for api in APIS if not is_refused(channel, method, f"{api}=:1")]
            assert allowed == [apis[method]]


@pytest.fixture(scope="module")
def pems(tmp_path_factory):
    require("openssl")
    folder = tmp_path_factory.mktemp("pems")
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    signed = f"{leaf} -CA root.crt -CAkey root.key"
    root = "-addext keyUsage=keyCertSign"
    for name, more in (("root", root), ("server", signed), ("client", signed), ("other", leaf)):
        words = f"{command} -subj /CN={name} -out {name}.crt -keyout {name}.key {more}".split()
        subprocess.run(words, cwd=folder, check=True, capture_output=True)
    # As an editor on Windows saves it.
    text = (folder / "server.crt").read_text()
    (folder / "server.crt").write_text(text, "utf-8-sig", newline="\r\n")
    return folder


def tls_flags(pems, switch, key="server.key"):
    files = {"server-cert": "server.crt", "server-key": key, "root-cert": "root.crt"}
    flags = [switch, *(f"{flag}={pems / file}" for flag, file in files.items())]
    return [f"--{service}-{flag}" for service in ("http", "grpc") for flag in flags]


CODE = "return [blob(pb.get_input_tensor_by_name(request, 'data').as_numpy())]"
DATA = np.random.default_rng(0).integers(256, size=3 * MIB, dtype=np.uint8)


def echoes_over_https(server, pems, identity):
    context = ssl.create_default_context(cafile=pems / "root.crt")
    if identity:
        context.load_cert_chain(pems / f"{identity}.crt", pems / f"{identity}.key")
    connection = http.client.HTTPSConnection(server.http, context=context, timeout=TIMEOUT)
    more = script(CODE, parameters={"binary_data_output": True})
    try:
        request = binary("data", "UINT8", [DATA.size], DATA.tobytes(), **more)
        connection.request("POST", "/v2/models/script/infer", *request)
        return connection.getresponse().read().endswith(DATA.tobytes())
    except (ssl.SSLError, ConnectionError):
        return False
    finally:
        connection.close()


def echoes_over_grpc(server, pems, identity):
    files = {"root_certificates": pems / "root.crt"}
    if identity:
        files["private_key"] = pems / f"{identity}.key"
        files["certificate_chain"] = pems / f"{identity}.crt"
    inputs = [
        tritonclient.grpc.InferInput("code", [1], "BYTES"),
        tritonclient.grpc.InferInput("data", [DATA.size], "UINT8"),
    ]
    inputs[0].set_data_from_numpy(np.array([CODE], object))
    inputs[1].set_data_from_numpy(DATA)
    with tritonclient.grpc.InferenceServerClient(server.grpc, ssl=True, **files) as client:
        try:
            return np.array_equal(client.infer("script", inputs).as_numpy("blob"), DATA)
        except tritonclient.grpc.InferenceServerException:
            return False


@pytest.mark.parametrize("switch", ["use-ssl", "use-ssl-mutual"])
def test_tls(repository, serve, pems, switch):
    add_model(repository, "script")
    server = serve(*tls_flags(pems, switch))
    host, port = server.http.split(":")
    # One that never begins its handshake holds up neither the others nor the exit.
    with socket.create_connection((host, int(port))):
        for echoes in (echoes_over_https, echoes_over_grpc):
            served = [echoes(server, pems, identity) for identity in ("client", "other", None)]
            assert served == [True] + 2 * [switch == "use-ssl"]
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            server.ask("/v2/health/live")
        assert server.stop() == 0


def test_certificates_are_read_again_on_sighup_unless_they_are_broken(
    repository, serve, pems, tmp_path
):
    ours = shutil.copytree(pems, tmp_path / "pems")
    server = serve(*tls_flags(ours, "use-ssl"))

    def after_copying(file, times):
        shutil.copy(ours / f"other.{file}", ours / f"server.{file}")
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.log.count("SIGHUP has been handled") == times)
        return {ssl.get_server_certificate(it.split(":")) for it in (server.http, server.grpc)}

    assert after_copying("crt", 1) == {(pems / "server.crt").read_text("utf-8-sig")}
    assert "the old one stays in use" in server.log
    assert after_copying("key", 2) == {(pems / "other.crt").read_text()}


def test_wrong_settings_stop_the_server_before_it_serves(repository, pems):
    for flags, cause in [
        (["--grpc-use-ssl"], "needs --grpc-server-cert"),
        (tls_flags(pems, "use-ssl", "other.key"), "cannot use the certificate"),
        (tls_flags(pems, "use-ssl", "root.crt"), "it has no unencrypted private key"),
        (tls_flags(pems, "use-ssl", "absent"), "absent: No such file"),
        (["--http-restricted-api=healht:k=secret"], "'healht' is not one of"),
        (["--http-restricted-api=health:k secret"], "KEY=VALUE"),
        (["--grpc-restricted-protocol=trace,trace:k=secret"], "more than once"),
    ]:
        command = serve_command(repository, *flags)
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode != 0 and cause in done.stderr and "secret" not in done.stderr
