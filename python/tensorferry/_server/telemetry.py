"""From `--trace-config`, `--metrics-config` and `--cache-config` to the server's options."""

import os
from typing import Any

# Triton's defaults.
_QUANTILES = "0.5:0.05,0.9:0.01,0.95:0.001,0.99:0.001,0.999:0.001"
_BATCHING = ("bsp_max_queue_size", "bsp_max_export_batch_size", "bsp_schedule_delay")

TRUTHS = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def read_options(given: dict[str, Any]) -> None:
    """Replaces the flags with the options. A `ValueError` says what is wrong."""
    given["trace"] = _trace(given)
    _metrics(given)
    given["cache_size"] = given.pop("response_cache_byte_size") or None
    for kind, key, value in given.pop("cache_config") or []:
        if kind != "local":
            given["warnings"].append(f"there is no {kind!r} cache; use --cache-config=local,size=N")
        elif key == "size":
            given["cache_size"] = _count("--cache-config", key, value, 0, 1 << 48) or None
        else:
            raise ValueError(f"--cache-config: the local cache has a size, and no {key!r}")


def _count(flag: str, key: str, text: str, least: int, most: int) -> int:
    if not (text.isdecimal() and least <= int(text) <= most):
        raise ValueError(f"{flag}: {key} must be a whole number from {least} to {most}")
    return int(text)


def _metrics(given: dict[str, Any]) -> None:
    switches = {"counter_latencies": True, "histogram_latencies": False, "summary_latencies": False}
    quantiles = _QUANTILES
    for _, key, value in given.pop("metrics_config") or []:
        if key == "summary_quantiles":
            quantiles = value.strip("\"'")
        elif key not in switches:
            given["warnings"].append(f"ignoring --metrics-config {key}: no meaning here")
        elif value.lower() in TRUTHS:
            switches[key] = TRUTHS[value.lower()]
        else:
            raise ValueError(f"--metrics-config: {key} must be true or false")
    unfit = ValueError("--metrics-config: summary_quantiles is QUANTILE:ERROR,..., from 0 to 1")
    try:
        shares = sorted({float(it.partition(":")[0]) for it in quantiles.split(",")})
    except ValueError:
        raise unfit from None
    if not all(0 <= share <= 1 for share in shares):
        raise unfit
    given["summary_quantiles"] = shares if switches.pop("summary_latencies") else []
    given |= switches


def _trace(given: dict[str, Any]) -> dict[str, Any]:
    older = [("", it, given.pop(f"trace_{it}")) for it in ("level", "rate", "count")]
    items = [it for it in older if it[2] is not None] + (given.pop("trace_config") or [])
    mode, settings = "triton", dict[str, list[str]]()
    collector: dict[str, Any] = {"url": _standard_url(), "resource": []}
    for scope, key, value in items:
        match scope, key:
            case "", "mode" if value in ("triton", "opentelemetry"):
                mode = value
            case "", "level" if value.upper() == "TENSORS":
                given["warnings"].append("ignoring the trace level TENSORS: spans have no tensors")
            case "", "level" | "rate" | "count":
                settings[f"trace_{key}"] = [value]
            case "opentelemetry", "url":
                collector["url"] = value if "://" in value else f"http://{value}"
            case "opentelemetry", "resource" if "=" in value:
                collector["resource"].append(value.split("=", 1))
            case "opentelemetry", _ if key in _BATCHING:
                collector[key] = _count("--trace-config", key, value, 1, 1 << 20)
            case "triton", _:
                pass
            case _:
                raise ValueError(
                    f"--trace-config has no setting {scope},{key}={value}".replace(" ,", " ")
                )
    if mode == "triton":
        if items:
            warning = "nothing is traced: only --trace-config mode=opentelemetry is supported"
            given["warnings"].append(warning)
        return {"collector": None, "settings": {}}
    if not collector["url"].startswith(("http://", "https://")):
        raise ValueError("--trace-config: the url must be that of an OTLP/HTTP collector")
    is_named = "service.name=" in os.getenv("OTEL_RESOURCE_ATTRIBUTES", "")
    if not (is_named or os.getenv("OTEL_SERVICE_NAME")):
        collector["resource"].insert(0, ("service.name", "tensorferry"))
    return {"collector": collector, "settings": settings}


def _standard_url() -> str:
    base = os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318"
    return os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or f"{base.rstrip('/')}/v1/traces"
