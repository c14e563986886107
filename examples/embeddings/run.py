"""Says how alike some sentences are: python examples/embeddings/run.py "A cat." "A kitten."

The first run fetches Xenova/all-MiniLM-L6-v2 (90 MB, Apache-2.0) from Hugging Face into this
folder, which is then a whole model repository. It needs
`pip install onnxruntime tokenizers huggingface_hub`.
"""

import shutil
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

import tensorferry as ferry

FILES = {"onnx/model.onnx": "minilm/1/model.onnx", "tokenizer.json": "tokenize/1/tokenizer.json"}


def fetch(repository: Path) -> None:
    for name, place in FILES.items():
        if not (file := repository / place).exists():
            file.parent.mkdir(exist_ok=True)
            partial = file.with_name(".partial")
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), partial)
            partial.rename(file)


if __name__ == "__main__":
    fetch(repository := Path(__file__).parent)
    sentences = sys.argv[1:] or ["A cat sleeps.", "A kitten takes a nap.", "Prices have risen."]
    with ferry.Server(repository) as server:
        answers = [server.infer("embed", {"text": [[it]]}) for it in sentences]
        vectors = [answer.wait()["embedding"][0] for answer in answers]
    for sentence, vector in zip(sentences, vectors, strict=True):
        print(f"{vector @ vectors[0]:5.2f}  {sentence}")
