"""Builds real text corpora for benchmarks from Debian packages.

    python -m benchmarks.corpus OUT_DIR (needs `apt-get update` to have run once)

    gcide/train-0000K.txt   English dictionary entries (GCIDE), one a line, 8 files
    gcide_one/train.txt     the same lines in one file
    books/train-0000K.txt   the same text in documents of about 20,000 characters
    handbook/LANG.txt       paragraphs of The Debian Administrator's Handbook, a file
                            per translation; untranslated paragraphs are left out, so
                            the sizes are skewed as in a real multilingual corpus

The text keeps its authors' licences: use it for measuring, and keep it out of the project.
"""

import gzip
import html
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PARAGRAPH = re.compile(r'<div\s[^>]*class="para"[^>]*>(.*?)</div>', re.S)


def unpack(package: str, into: Path) -> None:
    subprocess.run(["apt-get", "download", "-qq", package], cwd=into, check=True)
    subprocess.run(["dpkg", "-x", next(into.glob(f"{package}_*.deb")), into], check=True)


def write(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def write_sharded(folder: Path, lines: list[str], shards: int = 8, suffix: str = "txt") -> None:
    for k in range(shards):
        write(folder / f"train-{k:05d}.{suffix}", lines[k::shards])


def paragraphs(folder: Path) -> list[str]:
    found = (
        p
        for page in sorted(folder.glob("*.html"))
        for p in PARAGRAPH.findall(page.read_text("utf-8"))
    )
    texts = (" ".join(html.unescape(re.sub(r"<[^>]+>", "", p)).split()) for p in found)
    return [text for text in texts if text]


def main(out: Path) -> None:
    with tempfile.TemporaryDirectory() as tmp:
        root = Path(tmp)
        unpack("dict-gcide", root)
        unpack("debian-handbook", root)

        raw = gzip.decompress((root / "usr/share/dictd/gcide.dict.dz").read_bytes()).decode(
            "latin-1"
        )
        entries = [
            text for entry in re.split(r"\n(?=\S)", raw) if (text := " ".join(entry.split()))
        ]
        write_sharded(out / "gcide", entries)
        write(out / "gcide_one/train.txt", entries)
        write_sharded(
            out / "books", [" ".join(entries[i : i + 75]) for i in range(0, len(entries), 75)]
        )

        books = root / "usr/share/doc/debian-handbook/html"
        english = set(paragraphs(books / "en-US"))
        for folder in sorted(p for p in books.iterdir() if p.is_dir()):
            kept = [p for p in paragraphs(folder) if folder.name == "en-US" or p not in english]
            if kept:
                write(out / "handbook" / f"{folder.name.replace('-', '_')}.txt", kept)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
