"""From the flags for TLS, keys and origins to the server's options."""

import re
from pathlib import Path
from typing import Any

# The flag of each port that restricts its APIs.
RESTRICTIONS = {"http": "http-restricted-api", "grpc": "grpc-restricted-protocol"}

# The options whose values are keys.
SECRETS = ("api_key", "http_restricted_api", "grpc_restricted_protocol")

_HEADER_PREFIXES = {"http": "", "grpc": "triton-grpc-protocol-"}

_APIS = """
    health metadata inference shared-memory model-config model-repository statistics trace logging
""".split()


def read_options(given: dict[str, Any]) -> None:
    """Replaces the flags with the options. A `ValueError` says what is wrong, and quotes no key."""
    bearers = _values(given, "api-key")
    if not all(re.fullmatch(r"[!-~]+", key) for key in bearers):
        raise ValueError("--api-key must be ASCII with no spaces, and not empty")
    for service, flag in RESTRICTIONS.items():
        given[f"{service}_tls"] = _credentials(given, service)
        restricted = _keys(_values(given, flag), flag, _HEADER_PREFIXES[service])
        given[f"{service}_keys"] = {"restricted": restricted, "bearers": bearers}
        pattern = f"{service}_header_forward_pattern"
        given[pattern] = given[pattern] or None
    origins = [it.strip().rstrip("/").lower() for it in given["http_allow_origin"] or []]
    if not all(re.fullmatch(r"\*|[a-z][\w+.-]*://[^/\s*]+", it) for it in origins):
        raise ValueError("--http-allow-origin takes * or an origin such as https://example.com")
    given["http_allow_origin"] = origins


def _values(given: dict[str, Any], flag: str) -> list[str]:
    """Those of a flag that may be repeated, and the lines of the file that its twin names."""
    name = flag.replace("-", "_")
    values, file = given.pop(name) or [], given.pop(f"{name}_file")
    if file is None:
        return values
    try:
        lines = Path(file).read_text("utf-8-sig", "replace").splitlines()
    except OSError as error:
        raise ValueError(f"--{flag}-file: {error}") from None
    lines = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    if not lines:
        raise ValueError(f"--{flag}-file: {file} has no key")
    return values + lines


def _credentials(given: dict[str, Any], service: str) -> dict[str, str | None] | None:
    is_mutual = given.pop(f"{service}_use_ssl_mutual")
    is_on = given.pop(f"{service}_use_ssl") or is_mutual
    certificate, key, authorities = (
        given.pop(f"{service}_{it}") for it in ("server_cert", "server_key", "root_cert")
    )
    if not is_on:
        if certificate or key or authorities:
            given["warnings"].append(f"{service} is not encrypted: --{service}-use-ssl is off")
        return None
    if not (certificate and key):
        raise ValueError(f"TLS needs --{service}-server-cert and --{service}-server-key")
    if is_mutual and not authorities:
        raise ValueError(f"--{service}-use-ssl-mutual needs --{service}-root-cert")
    return {
        "certificate": certificate,
        "key": key,
        "authorities": authorities if is_mutual else None,
    }


def _keys(rules: list[str], flag: str, prefix: str) -> list[tuple[str, str, str]]:
    keys: dict[str, tuple[str, str, str]] = {}
    for rule in rules:
        parts = re.fullmatch(r"([^:=]+):([\w.-]+)=([!-~](?:[ -~]*[!-~])?)", rule.strip(), re.ASCII)
        if parts is None:
            raise ValueError(f"--{flag} takes API[,API...]:KEY=VALUE, in ASCII")
        for api in map(str.strip, parts[1].split(",")):
            if api not in _APIS:
                raise ValueError(f"--{flag}: {api!r} is not one of {', '.join(_APIS)}")
            if api in keys:
                raise ValueError(f"--{flag} restricts {api!r} more than once")
            keys[api] = api, prefix + parts[2], parts[3]
    return list(keys.values())
