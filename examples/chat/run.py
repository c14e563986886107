"""Asks several questions at once: python examples/chat/run.py "What is a ferry?" "Name a fruit."

The first run fetches HuggingFaceTB/SmolLM2-135M-Instruct (270 MB, Apache-2.0) from Hugging Face.
It needs `pip install torch transformers openai`.
"""

import asyncio
import sys
from pathlib import Path

from openai import AsyncOpenAI

import tensorferry as ferry


async def ask(client: AsyncOpenAI, number: int, question: str) -> str:
    stream = await client.chat.completions.create(
        model="smollm2",
        messages=[{"role": "user", "content": question}],
        max_tokens=40,
        temperature=0,
        stream=True,
    )
    answer = ""
    async for chunk in stream:
        answer += chunk.choices[0].delta.content or ""
        print(number, end="", flush=True)
    return f"{number}. {question}\n{answer}\n"


async def main(address: str, questions: list[str]) -> None:
    async with AsyncOpenAI(base_url=f"http://{address}/v1", api_key="unused") as client:
        print("Each piece, by the number of its stream: ", end="")
        answers = await asyncio.gather(*(ask(client, *it) for it in enumerate(questions, 1)))
    print("\n", *answers, sep="\n")


if __name__ == "__main__":
    questions = sys.argv[1:] or ["What is a ferry?", "Name three fruits.", "Why is the sky blue?"]
    with ferry.Server(Path(__file__).parent, http_port=0) as server:
        asyncio.run(main(server.http_address, questions))
