"""The corpora and vocabularies, in the working folder."""

import glob
import io
import itertools
import json
import pathlib
import random
import shutil
import sysconfig
from collections.abc import Iterator

import huggingface_hub

from benchmarks import corpus

T5, GPT2, XLMR = "t5.model", "gpt2.json", "xlmr.json"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEB, CHATS, GCIDE_TEN_TIMES = "corpus/web/*.jsonl", "corpus/chats.jsonl", "corpus/gcide_10x/*.txt"
DATATROVE = (
    "datatrove[processing]==0.10.1",
    "orjson",
    "spacy",
    "tokenizers==0.23.*",
    "torch==2.13.0",
)
TRL = ("trl==1.21.0", "torch==2.13.0")
_WEB_BYTES = 255_000_000


def prepare() -> None:
    for path, model, file in (
        (T5, "google-t5/t5-small", "spiece.model"),
        (GPT2, "openai-community/gpt2", "tokenizer.json"),
        (XLMR, "FacebookAI/xlm-roberta-base", "tokenizer.json"),
    ):
        if not pathlib.Path(path).exists():
            shutil.copyfile(huggingface_hub.hf_hub_download(model, file), path)
    if not pathlib.Path("corpus/handbook").exists():
        corpus.main(pathlib.Path("corpus"))
    if not glob.glob(GCIDE_TEN_TIMES):
        corpus.write_sharded(pathlib.Path(GCIDE_TEN_TIMES).parent, _lines("gcide/*.txt") * 10, 80)
    if not glob.glob(WEB):
        _write_web()
    if not glob.glob(CHATS):
        _write_chats()
    if not glob.glob("corpus/formats/*"):
        _write_formats()


def web_texts() -> Iterator[str]:
    for path in sorted(glob.glob(WEB)):
        yield from (json.loads(row)["text"] for row in pathlib.Path(path).read_bytes().splitlines())


def _write_web() -> None:
    """250 MB of JSON Lines like a crawl's, in which no text is repeated.

    It has English prose, 26 languages, and the installed packages' code, in shuffled documents
    whose lengths are log-normal about a mean of 4,800 characters.
    """
    numbers = random.Random(0)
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
    shuffled = numbers.sample(list(rows), len(rows))
    corpus.write_sharded(pathlib.Path(WEB).parent, shuffled, 50, "jsonl")


def _write_chats() -> None:
    """100,000 conversations of one to three exchanges, in the words of the web corpus."""
    numbers, stream = random.Random(0), io.StringIO("".join(web_texts()).replace("<", "("))

    def message(role: str, most: int) -> dict[str, str]:
        return {"role": role, "content": "So " + stream.read(numbers.randrange(20, most))}

    def conversation() -> str:
        turns = [("user", 250), ("assistant", 750)] * numbers.randint(1, 3)
        return json.dumps({"messages": [message(*turn) for turn in turns]}, ensure_ascii=False)

    corpus.write(pathlib.Path(CHATS), [conversation() for _ in range(100_000)])


def _write_formats() -> None:
    """The web corpus again, in each other format."""
    import pyarrow as pa
    import pyarrow.json
    import pyarrow.parquet

    pathlib.Path("corpus/formats").mkdir()
    for path in map(pathlib.Path, glob.glob(WEB)):
        start = f"corpus/formats/{path.name}"
        for suffix in (".gz", ".zst"):
            with pa.output_stream(start + suffix) as file:
                file.write(path.read_bytes())
        table = pyarrow.json.read_json(path, pyarrow.json.ReadOptions(block_size=64 << 20))
        pyarrow.parquet.write_table(table, start.replace(".jsonl", ".parquet"))


def _lines(pattern: str) -> list[str]:
    paths = sorted(pathlib.Path("corpus").glob(pattern))
    return [line for path in paths for line in path.read_text("utf-8").split("\n")[:-1]]
