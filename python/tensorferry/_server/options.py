"""The flags of `tensorferry serve` and `ferry.Server`, with Triton's names for what Triton has."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from tensorferry._errors import InvalidError
from tensorferry._server import security, telemetry
from tensorferry._server.telemetry import TRUTHS

MIB = 1 << 20

# Triton's flags that mean nothing here.
IGNORED = """
    buffer-manager-thread-count cache-directory cuda-memory-pool-byte-size cuda-virtual-address-size
    enable-peer-access grpc-http2-max-ping-strikes grpc-http2-max-pings-without-data
    grpc-http2-min-recv-ping-interval-without-data grpc-infer-allocation-pool-size
    grpc-infer-response-compression-level grpc-infer-thread-count
    grpc-keepalive-permit-without-calls grpc-max-response-pool-size host-policy id
    metrics-interval-ms min-supported-compute-capability model-load-gpu-limit
    pinned-memory-pool-byte-size rate-limit rate-limit-resource repoagent-directory sagemaker-port
    sagemaker-safe-port-range sagemaker-thread-count trace-file trace-log-frequency
    vertex-ai-default-model vertex-ai-port vertex-ai-thread-count
""".split()

# Triton's flags that it would be unsafe or wrong to ignore. They may only be turned off.
REFUSED = ["allow-sagemaker", "allow-vertex-ai", "model-namespacing"]

# What `--dev` sets, whatever else is given.
DEV = {
    "model_control_mode": "poll",
    "repository_poll_secs": 0.25,
    "exit_on_error": False,
    "execute_timeout_secs": None,
    "exit_timeout_secs": 1,
}


def _truth(text: str) -> bool:
    if text.lower() not in TRUTHS:
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return TRUTHS[text.lower()]


def _verbosity(text: str) -> int:
    return int(text) if text.isdecimal() else _truth(text)


def _setting(text: str) -> tuple[str, str, str]:
    """A name, such as a backend's, which may be empty, then a key and a value."""
    named, has_value, value = text.partition("=")
    backend, _, key = named.rpartition(",")
    if not (key and has_value):
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME,KEY=VALUE nor KEY=VALUE")
    return backend, key, value


def _within(
    least: float, most: float, kind: Callable[[str], float] = int
) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return value

    return number


class _RaisingParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidError(f"settings are the flags of `tensorferry serve`: {message}")


def _parser(kind: type[argparse.ArgumentParser]) -> argparse.ArgumentParser:
    parser = kind(
        prog="tensorferry serve",
        description="Serves a Triton model repository over HTTP and gRPC.",
        epilog="A flag such as --http-port can also be given as TENSORFERRY_HTTP_PORT. Triton's "
        "other flags are accepted with a warning, unless ignoring them is unsafe.",
        allow_abbrev=False,
    )
    size, seconds = _within(1, 1 << 48), _within(0, 1e9, float)

    def flag(name: str, kind: Any, default: object, metavar: str, text: str, **more: Any) -> None:
        shown = "" if default is None else f" (default: {str(default).lower()})"
        parser.add_argument(
            f"--{name}", type=kind, default=default, metavar=metavar, help=text + shown, **more
        )

    def switch(name: str, default: bool, text: str) -> None:
        flag(name, _truth, default, "BOOL", text, nargs="?", const=True)

    parser.add_argument(
        "--model-repository",
        "--model-store",
        "--model-repo",
        action="append",
        metavar="DIR",
        help="a folder of models; may be repeated",
    )
    switch("dev", False, "reload models when they are saved, and give breakpoint() the terminal")
    modes = ("none", "explicit", "poll", "on-demand")
    flag("model-control-mode", str, "none", "MODE", " or ".join(modes), choices=modes)
    flag("load-model", str, None, "NAME", "a model to load at the start, or *", action="append")
    flag("model-idle-secs", seconds, None, "S", "on demand, unload a model unused for this long")
    flag("model-memory-limit", size, None, "BYTES", "on demand, the memory of all workers together")
    flag("repository-poll-secs", seconds, 15, "S", "in poll mode, the time between looks")
    flag("model-load-thread-count", _within(1, 1024), 4, "N", "how many models load side by side")
    flag("model-load-retry-count", _within(0, 1000), 0, "N", "how often to try a failed load again")
    flag("backend-directory", str, "/opt/tritonserver/backends", "DIR", "Python-based backends")
    flag("backend-config", _setting, None, "NAME,KEY=VALUE", "for a backend", action="append")
    switch("allow-model-upload", False, "let load requests bring files, and so run any code")
    switch("allow-client-shm", False, "let clients use this user's shared memory, system or CUDA")
    flag("model-config-name", str, None, "NAME", "use configs/NAME.pbtxt where a model has it")
    switch("disable-auto-complete-config", False, "do not run auto_complete_config")
    switch("strict-model-config", False, "the same")
    flag("device-type", str, None, "NAME", "the backend whose devices KIND_GPU means")
    switch("exit-on-error", True, "exit if a model does not load")
    switch("strict-readiness", True, "the server is ready only while every model is")
    flag("exit-timeout-secs", seconds, 30, "S", "how long to drain after SIGTERM")
    behind = "(default: 5 if a proxy may be in front, or else 0)"
    flag("drain-delay-secs", seconds, None, "S", f"how long to serve on before that {behind}")
    flag("execute-timeout-secs", seconds, None, "S", "the longest wait for a model's next response")
    for service, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        switch(f"allow-{service}", True, f"serve {service}")
        if service == "metrics":
            flag("metrics-address", str, None, "HOST", "(default: --http-address)")
        else:
            flag(f"{service}-address", str, "127.0.0.1", "HOST", "0.0.0.0 serves other machines")
        flag(f"{service}-port", _within(0, 65535), port, "PORT", "0 takes a free one")
    for service, groups in security.RESTRICTIONS.items():
        switch(f"{service}-use-ssl", False, "serve TLS")
        switch(f"{service}-use-ssl-mutual", False, "serve TLS, to clients with a certificate only")
        flag(f"{service}-server-cert", str, None, "PEM", "the server's certificate chain")
        flag(f"{service}-server-key", str, None, "PEM", "its private key")
        flag(f"{service}-root-cert", str, None, "PEM", "who signs the clients' certificates")
        flag(groups, str, None, "APIS:KEY=VALUE", "APIs that need a header", action="append")
        flag(f"{groups}-file", str, None, "FILE", "the same, one on each line")
        flag(f"{service}-header-forward-pattern", str, None, "REGEX", "headers that models get")
        switch(f"reuse-{service}-port", False, "share the port with other servers")
    flag("api-key", str, None, "KEY", "a bearer key, needed for all but health", action="append")
    flag("api-key-file", str, None, "FILE", "the same, one on each line")
    flag("http-allow-origin", str, None, "ORIGIN", "a site that may call, or *", action="append")
    switch("allow-cpu-metrics", True, "report the machine's CPU and memory use")
    switch("allow-gpu-metrics", True, "report the use of NVIDIA's GPUs")
    flag("metrics-config", _setting, None, "KEY=VALUE", "histograms and summaries", action="append")
    flag("trace-config", _setting, None, "[MODE,]KEY=VALUE", "what to trace", action="append")
    flag("cache-config", _setting, None, "local,size=BYTES", "the response cache", action="append")
    # Triton's older forms of those two.
    for name in ("trace-level", "trace-rate", "trace-count"):
        parser.add_argument(f"--{name}", help=argparse.SUPPRESS)
    parser.add_argument(
        "--response-cache-byte-size", type=_within(0, 1 << 48), help=argparse.SUPPRESS
    )
    half = "(default: half of the cores, up to 8)"
    flag("http-thread-count", _within(1, 1024), None, "N", f"threads for HTTP and gRPC {half}")
    flag("max-connections", size, 16384, "N", "most open connections, of all ports")
    ms = _within(0, 1 << 40)
    flag("grpc-keepalive-time", ms, 7_200_000, "MS", "ping a client that is silent for this long")
    flag("grpc-keepalive-timeout", ms, 20_000, "MS", "and close if it does not answer in this time")
    flag("grpc-max-connection-age", ms, 0, "MS", "ask a client to reconnect after this, unless 0")
    flag("grpc-max-connection-age-grace", ms, 0, "MS", "and close this much later, unless 0")
    flag("http-max-input-size", size, 256 * MIB, "BYTES", "largest body, decompressed too")
    flag("grpc-max-input-size", size, 256 * MIB, "BYTES", "largest message, decompressed too")
    flag("max-json-depth", _within(5, 500), 100, "N", "deepest nesting of a JSON request")
    flag("max-queued-requests", size, 8192, "N", "most requests that wait for one model")
    twice = "(default: 16384, or twice --max-queued-requests)"
    flag("max-open-requests", size, None, "N", f"most unended requests of one model {twice}")
    flag("stream-buffer-size", size, 8 * MIB, "BYTES", "how far send may run ahead of a client")
    flag("arena-size", size, None, "BYTES", "memory for tensors in flight (default: half of all)")
    for level in ("info", "warning", "error"):
        switch(f"log-{level}", True, f"log {level} entries")
    flag("log-verbose", _verbosity, 0, "N", "1 logs verbose ones, and each request")
    formats = ("default", "ISO8601", "json")
    flag("log-format", str, "default", "NAME", " or ".join(formats), choices=formats)
    flag("log-file", str, None, "FILE", "append the log here, not to standard error")
    switch("access-log", False, "log each HTTP request and gRPC call")
    for name in IGNORED + REFUSED:
        parser.add_argument(f"--{name}", dest=name, nargs="?", const="on", help=argparse.SUPPRESS)
    return parser


def with_environment(arguments: Sequence[str]) -> list[str]:
    """Adds each flag that is left out and has a variable. A list has an item on each line."""
    parser, found = _parser(argparse.ArgumentParser), []
    unset = argparse.Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    given = vars(parser.parse_args(arguments, unset))
    parser.exit_on_error = False
    for name, value in given.items():
        variable = "TENSORFERRY_" + name.replace("-", "_").upper()
        is_secret = name in security.SECRETS
        # Workers inherit the environment.
        text = os.environ.pop(variable, None) if is_secret else os.getenv(variable)
        # Kubernetes sets NAME_PORT=tcp://... for each service, and one may be tensorferry-metrics.
        if value is not None or text is None or (name.endswith("port") and "://" in text):
            continue
        # An empty variable counts as unset, unless that would leave the server open.
        lines = text.strip().splitlines() or [""] * (name.removesuffix("_file") in security.SECRETS)
        flags = [f"--{name.replace('_', '-')}={line.strip()}" for line in lines]
        try:
            parser.parse_args(flags)
        except argparse.ArgumentError as error:
            parser.error(f"{variable}: {error.message}")
        found += flags
    return [*found, *arguments]


def parse_options(
    arguments: Sequence[str], kind: type[argparse.ArgumentParser] = argparse.ArgumentParser
) -> dict[str, Any]:
    parser = _parser(kind)
    given = vars(parser.parse_args(arguments))
    if not given["model_repository"]:
        parser.error("the following arguments are required: --model-repository")
    given |= DEV if given["dev"] else {}
    for name in REFUSED:
        if TRUTHS.get((given.pop(name) or "off").lower(), True):
            parser.error(f"--{name} is not supported, and ignoring it would not be safe")
    ignored = [f"--{name}" for name in IGNORED if given.pop(name) is not None]
    given["backend_config"] = given["backend_config"] or []
    if any(backend == "python" for backend, *_ in given["backend_config"]):
        ignored.insert(0, "--backend-config")
    mode, wanted = given["model_control_mode"], given.pop("load_model") or []
    loads_all = mode in ("none", "poll") and not (given["dev"] and wanted)
    if wanted and loads_all:
        parser.error("--load-model needs --model-control-mode=explicit or on-demand")
    for name in ("model-idle-secs", "model-memory-limit"):
        if given[name.replace("-", "_")] is not None and mode != "on-demand":
            parser.error(f"--{name} needs --model-control-mode=on-demand")
    given["load_model"] = None if loads_all or "*" in wanted else wanted
    given["warnings"] = [f"ignoring {', '.join(ignored)}: no meaning here"] if ignored else []
    strict = [given.pop("disable_auto_complete_config"), given.pop("strict_model_config")]
    given["auto_complete"] = not any(strict)
    given["execute_timeout_secs"] = given["execute_timeout_secs"] or None
    if given["max_open_requests"] is None:
        given["max_open_requests"] = max(16384, 2 * given["max_queued_requests"])
    given["metrics_address"] = given["metrics_address"] or given["http_address"]
    for service in ("http", "grpc", "metrics"):
        address = given.pop(f"{service}_address"), given.pop(f"{service}_port")
        given[service] = address if given.pop(f"allow_{service}") else None
    try:
        security.read_options(given)
        telemetry.read_options(given)
    except ValueError as error:
        parser.error(str(error))
    given["log_verbose_level"] = min(int(given.pop("log_verbose")), (1 << 32) - 1)
    settings = ("info", "warning", "error", "verbose_level", "format")
    given["log"] = {f"log_{it}": given.pop(f"log_{it}") for it in settings}
    script = Path(__file__).absolute().parents[1] / "_stub/boot.py"
    return given | {"python": sys.executable, "worker_script": str(script), "check_only": False}


def options_from_keywords(**settings: Any) -> dict[str, Any]:
    """A list repeats its flag, and `None` leaves it out. A service is off unless it is named."""
    settings = {name: value for name, value in settings.items() if value is not None}
    for service in ("http", "grpc", "metrics"):
        is_named = f"{service}_port" in settings or f"{service}_address" in settings
        settings.setdefault(f"allow_{service}", is_named)
    arguments = [
        f"--{name.replace('_', '-')}={os.fspath(it) if isinstance(it, os.PathLike) else it}"
        for name, value in settings.items()
        for it in (value if isinstance(value, list | tuple) else [value])
    ]
    return parse_options(arguments, _RaisingParser)
