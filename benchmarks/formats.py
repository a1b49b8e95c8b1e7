"""Each file format against `Text`, on the tiny input and on ten times gcide,
with GPT-2's tokenizer.
"""

import csv
import glob
import gzip
import json
import pathlib

import pyarrow as pa
import pyarrow.parquet

from benchmarks import harness, inputs, throughput


def write_formats(pattern: str, name: str) -> tuple[float, None]:
    folder = pathlib.Path("corpus", name)
    if not folder.exists():
        folder.mkdir()
        text = pathlib.Path(*glob.glob(pattern)).read_text("utf-8")
        lines = text.split("\n")[:-1]
        (folder / "a.txt.gz").write_bytes(gzip.compress(text.encode(), 1))
        for table, delimiter in (("a.csv", ","), ("a.tsv", "\t")):
            with (folder / table).open("w", encoding="utf-8") as file:
                csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
                    [("id", "text"), *enumerate(lines)]
                )
        (folder / "a.jsonl").write_text(
            "".join(json.dumps({"id": i, "text": line}) + "\n" for i, line in enumerate(lines))
        )
        pyarrow.parquet.write_table(pa.table({"text": lines}), folder / "a.parquet")
    return 0, None


def run() -> None:
    kinds = {
        "a.csv": "Table",
        "a.tsv": "Table",
        "a.jsonl": "JsonLines",
        "a.parquet": "Parquet",
        "a.txt.gz": "Text",
    }
    for name, one_file in (
        ("tiny_formats", inputs.repeated(1, 1, "tiny")),
        ("formats", inputs.repeated(10, 1)),
    ):
        harness.call(write_formats, one_file, name)
        cases = {f"corpus/{name}/{file}": kind for file, kind in kinds.items()}
        if name == "formats":
            cases[inputs.repeated(10, 6000)] = "Text"
        text = harness.call(throughput.build, "Text", one_file, inputs.GPT2, [])
        for pattern, kind in cases.items():
            timing = harness.call(throughput.build, kind, pattern, inputs.GPT2, [])
            harness.compare(pattern, timing, "one text file", text)
