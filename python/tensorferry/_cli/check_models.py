"""`tensorferry check-models`: whether each model of a repository would load."""

import json
from collections.abc import Sequence

from tensorferry import _native
from tensorferry._server.options import parse_options, with_environment


def check_models(repository: str, flags: Sequence[str]) -> int:
    ours = [f"--model-repository={repository}", "--log-info=false", "--log-error=false"]
    options = parse_options(with_environment([*ours, *flags]))
    options |= {"model_control_mode": "none", "load_model": None, "model_load_retry_count": 0}
    options |= {"log_file": None, "trace": {"collector": None, "settings": {}}}
    verdicts = _native.check_models(json.dumps(options))
    for name, version, would_load, why in verdicts:
        word = {True: "ok", False: "FAILS", None: "unknown"}[would_load]
        what = f"{name}/{version}" if version else name
        print(f"{word:8}{what}: {why}".removesuffix(": ").replace("\n", "\n        "))
    return int(not verdicts or any(it[2] is False for it in verdicts))
