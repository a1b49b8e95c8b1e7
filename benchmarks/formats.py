"""Each file format against `Text`, on ten times gcide with GPT-2's tokenizer."""

import csv
import gzip
import json
import pathlib

import pyarrow as pa
import pyarrow.parquet

from benchmarks import harness, inputs, throughput


def write_formats() -> tuple[float, None]:
    folder = pathlib.Path("corpus/formats")
    if not folder.exists():
        folder.mkdir()
        text = pathlib.Path("corpus/gcide_one/train.txt").read_text("utf-8") * 10
        lines = text.split("\n")[:-1]
        (folder / "a.txt.gz").write_bytes(gzip.compress(text.encode(), 1))
        for name, delimiter in (("a.csv", ","), ("a.tsv", "\t")):
            with (folder / name).open("w", encoding="utf-8") as file:
                csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(
                    [("id", "text"), *enumerate(lines)]
                )
        (folder / "a.jsonl").write_text(
            "".join(json.dumps({"id": i, "text": line}) + "\n" for i, line in enumerate(lines))
        )
        pyarrow.parquet.write_table(pa.table({"text": lines}), folder / "a.parquet")
    return 0, None


def run() -> None:
    harness.call(write_formats)
    text = harness.call(throughput.build, "Text", inputs.repeated(10, 1), inputs.GPT2, [])
    cases = {"a.csv": "Table", "a.tsv": "Table", "a.jsonl": "JsonLines", "a.parquet": "Parquet", "a.txt.gz": "Text"}
    for pattern, kind in {
        **{f"corpus/formats/{name}": kind for name, kind in cases.items()},
        inputs.repeated(10, 6000): "Text",
    }.items():
        harness.compare(pattern, harness.call(throughput.build, kind, pattern, inputs.GPT2, []), "one text file", text)
