import contextlib
import dataclasses
import functools
import io
import json
import os
import pathlib
import subprocess
import sys
import textwrap
from pydoc_data import topics

import gin
import huggingface_hub
import numpy as np
import pytest
import seqio
import tensorflow as tf

import cache_tool
import tasks
from tasks.bridge.descriptions import describe
from tasks.reading import finding
from tasks.staleness import tool_command

ROOT = pathlib.Path(__file__).parent.parent
BYTES = seqio.ByteVocabulary()


@functools.cache
def prose(count):
    """Distinct lines of real English."""
    lines = (
        " ".join(line.split()) for text in topics.topics.values() for line in text.splitlines()
    )
    return list(dict.fromkeys(line for line in lines if line))[:count]


@functools.cache
def tokenizer_file(name):
    try:
        huggingface_hub.hf_hub_download(name, "tokenizer_config.json")
        return huggingface_hub.hf_hub_download(name, "tokenizer.json")
    except OSError as error:
        pytest.skip(f"The Hugging Face Hub cannot be reached: {error}")


def built(tokenizer):
    """A `tokenizers.Tokenizer` that is ready to encode, on either release of the library."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def write(path, content):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = "".join(f"{line}\n" for line in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def write_code(path, code):
    return write(path, textwrap.dedent(code))


def text_task(name, lines, split="train", **arguments):
    task = tasks.Task(
        name,
        tasks.Text({split: write(f"{name}.txt", lines)}),
        **{"vocabulary": "bytes", **arguments},
    )
    tasks.register(task)
    return task


def decode(ids):
    return bytes(int(i) - 3 for i in ids if i >= 3).decode()


def texts(dataset, feature="targets"):
    return [decode(example[feature]) for example in dataset.as_numpy_iterator()]


def plain(dataset):
    """A dataset's examples as dicts of Python values."""

    def value(tensor):
        return (
            tensor.to_list() if isinstance(tensor, tf.RaggedTensor) else np.asarray(tensor).tolist()
        )

    return [
        {name: value(tensor) for name, tensor in sorted(example.items())} for example in dataset
    ]


def rows(source, split="train"):
    """A file source's examples, without TensorFlow."""
    pieces = source.pieces(source.find_files(split), 1 << 20)
    found = (
        row for piece in pieces for chunk in source.read(split, piece) for row in chunk.to_pylist()
    )
    return [
        {name: v.decode() if isinstance(v, bytes) else v for name, v in row.items()}
        for row in found
    ]


def stats(task, split="train", root="cache"):
    return json.loads(pathlib.Path(root, task, f"stats.{split}.json").read_text())


def snapshot(folder):
    """The bytes of a cache, without the file that remembers when the sources last changed."""
    files = (
        path
        for path in pathlib.Path(folder).rglob("*")
        if path.is_file() and path.name != "taskcache-hashes.json"
    )
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def builds(folder):
    """The bytes of a cache's builds and segments."""
    parts = ("taskcache-builds/", "taskcache-segments/")
    return {k: v for k, v in snapshot(folder).items() if any(part in k for part in parts)}


def build_of(task):
    """The build that a reader takes."""
    return finding.require(describe(task))


def cached_texts(task, split="train"):
    """A task's cached examples, in the cache's own order."""
    return texts(task.get_dataset(None, split, use_cached=True, shuffle=False))


def stock_texts(name, split="train", root="cache"):
    """What seqio's own reader finds in a task's folder."""
    source = seqio.dataset_providers._CachedDataSource(os.path.join(root, name), split)
    seqio.utils._list_files_for_glob.cache_clear()
    return texts(source.get_dataset(split, shuffle=False))


def stored_ids(shard):
    """The `targets` in a shard, as TensorFlow reads them."""
    examples = map(tf.train.Example.FromString, tf.data.TFRecordDataset(shard).as_numpy_iterator())
    return [list(example.features.feature["targets"].int64_list.value) for example in examples]


def edit(path, old, new):
    text = pathlib.Path(path).read_text()
    assert old in text
    write(path, text.replace(old, new))


def forget_definitions(project="."):
    """Makes the next load act like that of a new process."""
    seqio.TaskRegistry.reset()
    seqio.MixtureRegistry.reset()
    seqio.set_global_cache_dirs([])
    gin.clear_config()
    tool_command.forget()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(os.path.abspath(project) + os.sep):
            del sys.modules[name]


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str


def run_tool(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        return Result(cache_tool.main(arguments), out.getvalue(), err.getvalue())


def start(*arguments, **options):
    """Starts Python in the working folder, with this checkout on its path."""
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.getcwd()]),
        **options.pop("env", {}),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=environment, **{**pipes, **options})


def python(*arguments, status=0, **options):
    with start(*arguments, **options) as process:
        try:
            out, err = process.communicate(timeout=300)
        finally:
            process.kill()
    assert process.returncode == status, err[-3000:]
    return out, err
