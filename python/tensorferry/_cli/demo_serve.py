"""`tensorferry demo --serve`: two small models, and commands to try on them."""

from collections.abc import Sequence
from pathlib import Path

from tensorferry._cli.serve import serve


def _suggest(address: str | None) -> None:
    if address is None:
        return
    models = f"http://{address}/v2/models"
    print(
        "Try these in another terminal. Ctrl-C stops the server.\n\n"
        f"""  curl {models}/add/generate -d '{{"a": [1, 2, 3], "b": [10, 20, 30]}}'\n"""
        f"""  curl -N {models}/words/generate_stream -d '{{"text": "one word at a time"}}'\n""",
        flush=True,
    )


def demo(arguments: Sequence[str]) -> int:
    return serve(
        ["--model-repository", str(Path(__file__).with_name("models")), *arguments], _suggest
    )
