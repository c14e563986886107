"""From the flags for TLS and for restricted APIs to the server's options."""

import re
from typing import Any

# The flag of each port that restricts its APIs.
RESTRICTIONS = {"http": "http-restricted-api", "grpc": "grpc-restricted-protocol"}

_HEADER_PREFIXES = {"http": "", "grpc": "triton-grpc-protocol-"}

_APIS = """
    health metadata inference shared-memory model-config model-repository statistics trace logging
""".split()


def read_options(given: dict[str, Any]) -> None:
    """Replaces the flags with the options. A `ValueError` says what is wrong, and quotes no key."""
    for service, flag in RESTRICTIONS.items():
        given[f"{service}_tls"] = _credentials(given, service)
        rules = given.pop(flag.replace("-", "_")) or []
        given[f"{service}_keys"] = _keys(rules, flag, _HEADER_PREFIXES[service])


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
