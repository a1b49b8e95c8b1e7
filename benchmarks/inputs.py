"""The corpora and vocabularies, in the working folder."""

import glob
import io
import itertools
import json
import pathlib
import random
import shutil
import sysconfig

import huggingface_hub

from benchmarks import corpus

T5, GPT2, XLMR = "t5.model", "gpt2.json", "xlmr.json"
SIZES = ("tiny", "gcide")  # Every feature is timed on these two.
FEW_TASKS, MANY_TASKS = 200, 2000
DATATROVE = ("datatrove[processing]==0.10.1", "spacy", "torch==2.13.0")
TRL = ("trl==1.21.0", "torch==2.13.0")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WEB_BYTES = 255_000_000


def prepare() -> None:
    if not pathlib.Path("corpus/handbook").exists():
        corpus.main(pathlib.Path("corpus"))
    if not pathlib.Path("corpus/toy").exists() or not pathlib.Path("corpus/floats").exists():
        _write_shapes()
    for path, model, file in (
        (T5, "google-t5/t5-small", "spiece.model"),
        (GPT2, "openai-community/gpt2", "tokenizer.json"),
        (XLMR, "FacebookAI/xlm-roberta-base", "tokenizer.json"),
    ):
        if not pathlib.Path(path).exists():
            shutil.copyfile(huggingface_hub.hf_hub_download(model, file), path)


def repeated(times: int, files: int, name: str = "gcide") -> str:
    """The glob of a corpus, `times` over, in this many files."""
    folder = pathlib.Path(f"corpus/{name}_{times}x_in_{files}")
    if not folder.exists():
        lines = _lines(f"{name}/*.txt") * times
        for index in range(files):
            corpus.write(folder / f"{index:05}.txt", lines[index::files])
    return f"{folder}/*.txt"


def web() -> str:
    """The glob of 250 MB of JSON Lines like a crawl's, in which no text is repeated.

    It has English prose, 26 languages, and the installed packages' code, in shuffled documents
    whose lengths are log-normal about a mean of 4,800 characters.
    """
    folder, numbers = pathlib.Path("corpus/web"), random.Random(0)
    if folder.exists():
        return f"{folder}/*.jsonl"
    packages = sorted(pathlib.Path(sysconfig.get_path("purelib")).rglob("*.py"))
    code = dict.fromkeys(path.read_text("utf-8", "replace") for path in packages)
    texts = [
        "\n".join(_lines("gcide_one/*.txt")),
        "\n".join(_lines("handbook/*.txt")),
        "".join(code),
    ]
    rows: dict[str, None] = {}
    size = 0
    for text in texts:
        lengths = (int(numbers.lognormvariate(7.98, 1)) + 50 for _ in itertools.count())
        for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
            if start >= len(text) or size >= _WEB_BYTES:
                break
            row = json.dumps({"text": text[start:stop]}, ensure_ascii=False)
            rows[row], size = None, size + len(row.encode())
    corpus.write_sharded(folder, numbers.sample(list(rows), len(rows)), 50, "jsonl")
    return f"{folder}/*.jsonl"


def chats() -> str:
    """A file of 100,000 conversations of one to three exchanges, in the words of `web`."""
    path, numbers = pathlib.Path("corpus/chats.jsonl"), random.Random(0)
    if path.exists():
        return str(path)
    files = map(pathlib.Path, sorted(glob.glob(web())))
    rows = (json.loads(line) for file in files for line in file.read_bytes().splitlines())
    stream = io.StringIO("".join(row["text"] for row in rows).replace("<", "("))

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": "So " + stream.read(numbers.randrange(20, most))}

    def conversation() -> str:
        turns = [("user", 250), ("assistant", 750)] * numbers.randint(1, 3)
        return json.dumps({"messages": [message(*turn) for turn in turns]}, ensure_ascii=False)

    corpus.write(path, [conversation() for _ in range(100_000)])
    return str(path)


def _lines(pattern: str) -> list[str]:
    paths = sorted(pathlib.Path("corpus").glob(pattern))
    return [line for path in paths for line in path.read_text("utf-8").split("\n")[:-1]]


def _write_shapes() -> None:
    corpus.write(
        pathlib.Path("corpus/toy/train.txt"), ["Hello there.", "How are you?", "Fine, thanks."]
    )
    entries, numbers = _lines("gcide_one/*.txt"), random.Random(0)
    for index in range(MANY_TASKS):
        corpus.write(pathlib.Path(f"corpus/many/{index}.txt"), entries[index::MANY_TASKS])
    shapes = {
        "tiny": entries[::1280],
        "cjk": [line for start in ("ja", "ko", "zh") for line in _lines(f"handbook/{start}_*.txt")]
        * 5,
        "short": [entry[:11].strip() for entry in entries],
        "long": [" ".join(entries[start : start + 1000]) for start in range(0, len(entries), 1000)],
        "floats": [" ".join(f"{numbers.gauss():.4f}" for _ in range(128)) for _ in range(30_000)],
    }
    for name, lines in shapes.items():
        corpus.write_sharded(pathlib.Path("corpus", name), lines)
