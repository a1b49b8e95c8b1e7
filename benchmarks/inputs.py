"""The corpora and vocabularies, in the working folder."""

import pathlib
import shutil

import huggingface_hub

from benchmarks import corpus

T5, GPT2 = "t5.model", "gpt2.json"


def prepare() -> None:
    if not pathlib.Path("corpus/handbook").exists():
        corpus.main(pathlib.Path("corpus"))
    for path, model, file in (
        (T5, "google-t5/t5-small", "spiece.model"),
        (GPT2, "openai-community/gpt2", "tokenizer.json"),
    ):
        if not pathlib.Path(path).exists():
            shutil.copyfile(huggingface_hub.hf_hub_download(model, file), path)


def repeated(times: int, files: int) -> str:
    """The glob of gcide, `times` over, in this many files."""
    folder = pathlib.Path(f"corpus/gcide_{times}x_in_{files}")
    if not folder.exists():
        folder.mkdir()
        lines = pathlib.Path("corpus/gcide_one/train.txt").read_bytes().splitlines(keepends=True) * times
        for index in range(files):
            with (folder / f"{index:05}.txt").open("wb") as file:
                file.writelines(lines[index::files])
    return f"{folder}/*.txt"
