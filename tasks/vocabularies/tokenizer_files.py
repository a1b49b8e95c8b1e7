"""Finds a Hugging Face tokenizer's files: by a path, in a folder, or on the Hub."""

import functools
import os
import pathlib
import threading
from typing import Any

from tasks.errors import TaskcacheError
from tasks.vocabularies.tokenizer_json import TokenizerJson

_TOKENIZER = "tokenizer.json"
_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_LOCK = threading.Lock()


def load(name: str, revision: str | None) -> TokenizerJson:
    """The tokenizer that a vocabulary's name stands for. Equal names give the same object."""
    path = os.path.join(name, _TOKENIZER) if os.path.isdir(name) else name
    with _LOCK:
        if os.path.isfile(path):
            if revision is not None:
                raise TaskcacheError(f"The vocabulary '{name}' is a file, and has no revisions.")
            return _from_file(os.path.abspath(path), os.stat(path).st_ctime_ns)
        if path.endswith(".json") or path.startswith((".", "/", "~")) or path.count("/") > 1:
            raise TaskcacheError(f"Cannot read the vocabulary '{name}': there is no file {path}.")
        return _from_hub(name, revision)


@functools.cache
def _from_file(path: str, changed: int) -> TokenizerJson:
    config = os.path.join(os.path.dirname(path), _CONFIG)
    return TokenizerJson.read(path, config if os.path.isfile(config) else None)


@functools.cache
def _from_hub(name: str, revision: str | None) -> TokenizerJson:
    try:
        path = _fetch(name, _TOKENIZER, revision)
    except (OSError, ValueError) as error:
        raise _not_a_model(name, _first_line(error)) from None
    if path is None:
        raise _not_a_model(name, "the model has none")
    try:
        config = _fetch(name, _CONFIG, revision)
    except (OSError, ValueError) as error:
        raise TaskcacheError(
            f"The BOS and EOS of '{name}' are named in its {_CONFIG}, which is not on disk, and the"
            f" Hugging Face Hub could not be asked: {_first_line(error)}",
            remedy="Run once with the Hub in reach, or name a folder that holds both files.",
        ) from None
    return TokenizerJson.read(path, config)


def chat_template(name: str, revision: str | None) -> Any:
    """The text of the file beside the tokenizer, or else what its config has. None for neither."""
    in_config = load(name, revision).config.get("chat_template")
    if os.path.exists(name):
        path = os.path.join(name if os.path.isdir(name) else os.path.dirname(name), _TEMPLATE)
        found = path if os.path.isfile(path) else None
    else:
        try:
            found = _fetch(name, _TEMPLATE, revision)
        except (OSError, ValueError):
            found = None  # transformers saves a template in one place or the other.
    return pathlib.Path(found).read_text("utf-8-sig") if found else in_config


def _fetch(name: str, file: str, revision: str | None) -> str | None:
    """A file's path on disk. None only if the Hub has said that the model has no such file."""
    import huggingface_hub  # Slow to import, and few need it.

    # A copy on disk is used as it is: the ids must not change between caching and training.
    known = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
    if known is not None:
        return known if isinstance(known, str) else None
    try:
        return huggingface_hub.hf_hub_download(name, file, revision=revision)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None


def _not_a_model(name: str, cause: str) -> TaskcacheError:
    return TaskcacheError(
        f"The vocabulary '{name}' is not 'bytes' or a file, and the Hugging Face Hub gave no"
        f" {_TOKENIZER} for it: {cause}"
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
