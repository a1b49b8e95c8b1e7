"""Examples from the user's own Python generator, after PaddlePaddle's PyDataProvider2."""

import dataclasses
import functools
import glob
import itertools
import os
import pkgutil
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import gin
import numpy as np
import pyarrow as pa

from tasks.core.remote import is_url
from tasks.core.splits import is_training
from tasks.core.stable_names import stable_name
from tasks.errors import TaskcacheError
from tasks.sources import files as file_access
from tasks.sources import lines, provider_rows
from tasks.sources.bad_rows import BadRows
from tasks.sources.base import FileSource, NumberedChunk, Piece
from tasks.sources.fields import BadValueError, InputType
from tasks.sources.files import Files

_CHUNK_ROWS = 512
_HOOK_LOCK = threading.RLock()


@dataclasses.dataclass(frozen=True)
@stable_name("Generator")
class Generator:
    """What `provider` makes of a function. Calling it calls the function."""

    function: Callable[..., Iterator[Any]]
    input_types: Any
    init_hook: Callable[..., None] | None
    should_shuffle: bool | None
    pool_size: int | None
    keep_in_memory: bool

    def __call__(self, settings: Any, file_name: str) -> Iterator[Any]:
        return self.function(settings, file_name)


def provider(
    input_types: Any = None,
    *,
    init_hook: Callable[..., None] | None = None,
    should_shuffle: bool | None = None,
    pool_size: int | None = None,
    keep_in_memory: bool = False,
) -> Callable[[Callable[..., Iterator[Any]]], Generator]:
    """Declares a generator `function(settings, file_name)` of dicts, tuples or single values.

    Args:
        input_types: `{field: type}` from `tasks.input_types`. A list names its fields `field_0`,
            `field_1`, ...
        init_hook: `init_hook(settings, file_list, is_train, **args)`, run once for each split and
            process. It may set `settings.input_types`, and anything that the generator needs.
        should_shuffle: uncached, whether a caller's `shuffle=True` is heeded. By default, for
            training splits.
        pool_size: uncached, how many examples (not tokens) are shuffled together. By default, up
            to 256 MB of them.
        keep_in_memory: uncached, whether later passes reuse the first one's examples.
    """
    if callable(input_types):
        raise TaskcacheError("Write @tasks.provider(input_types=...), with its arguments.")
    if input_types is None and init_hook is None:
        raise TaskcacheError(
            "A provider needs input_types, or an init_hook that sets settings.input_types."
        )
    if pool_size is not None and (not isinstance(pool_size, int) or pool_size < 1):
        raise TaskcacheError(
            f"pool_size must be a number of examples, 1 or more, but is {pool_size!r}."
        )
    declared = None if input_types is None else provider_rows.named_types(input_types)
    return lambda function: Generator(
        function, declared, init_hook, should_shuffle, pool_size, keep_in_memory
    )


@dataclasses.dataclass(eq=False, repr=False)
@stable_name("Provider")
class Provider(FileSource):
    """Runs a `tasks.provider` on each file.

    Args:
        generator: the provider, or its name as "module.name"; or `{split: either}`.
        files: `{split: glob or list of globs}`; a bare glob means "train".
        args: keywords for `init_hook`, which are also attributes of `settings`; or `{split:
            keywords}`.
        file_list: like `files`, but each names a text file with one path on each line, relative to
            that file.
        folder, holdout, holdout_key, on_bad_row: as for every `FileSource`.
    """

    generator: Generator | str | Mapping[str, Generator | str]
    files: Files | None = None
    args: Mapping[str, Any] | None = None
    _: dataclasses.KW_ONLY
    file_list: Files | None = None

    runs_python = True

    def __post_init__(self) -> None:
        direct = {} if self.files is None else file_access.globs_by_split(self.files)
        listed = {} if self.file_list is None else file_access.globs_by_split(self.file_list)
        if not (direct or listed) or direct.keys() & listed.keys():
            raise TaskcacheError("A Provider needs either files or file_list for each split.")
        self._define_splits({**direct, **listed})
        self._listed = set(listed)
        self._generators = _generators_by_split(self.generator, list(self.globs))
        self._args = _args_by_split(self.args or {}, list(self.globs))
        # Set by `tasks.load`, for the configurables that the generator calls.
        self.gin_scope: list[str] | None = None
        self._settings: dict[str, types.SimpleNamespace] = {}
        self._kept: dict[tuple[str, Piece], list[NumberedChunk]] = {}

    @property
    def settings(self) -> dict[str, Any]:
        generators = {split: self._generator(split) for split in sorted(self.globs)}
        code = {
            split: [g.function, g.init_hook, g.input_types, self._args[split]]
            for split, g in generators.items()
        }
        kept = ("holdout", "on_bad_row")
        given = {name: value for name, value in self.arguments.items() if name in kept}
        return {"generator": code, **given}

    @functools.cached_property
    def schema(self) -> pa.Schema:
        split = "train" if "train" in self.globs else next(iter(self.globs))
        return provider_rows.chunk_of(
            self._generator(split).input_types or self._prepared(split).input_types, []
        ).schema

    def _over(self, files: Mapping[str, str]) -> Self:
        generators, args = (
            {split: given[split] for split in files} for given in (self._generators, self._args)
        )
        return self.replace(
            generator=generators, files=files, args=args, file_list=None, folder=None
        )

    def shuffles(self, split: str, asked: bool) -> bool:
        wanted = self._generator(self._stored_in(split)).should_shuffle
        return asked and (is_training(split) if wanted is None else wanted)

    def pool_size(self, split: str) -> int | None:
        return self._generator(self._stored_in(split)).pool_size

    def data_globs(self, split: str) -> list[str]:
        if self._stored_in(split) not in self._listed:
            return self.globs_of(split)
        paths = []
        for file in file_access.find(self.globs_of(split)):
            names = [
                line.strip()
                for block in lines.whole(file, "utf-8")
                for line in block.data.split(b"\n")
            ]
            paths += [_beside(file.path, os.fsdecode(name)) for name in names if name]
        if not paths:
            raise file_access.NoFilesError(f"The file list {self.globs_of(split)} names no file.")
        return paths

    def read_uncached(self, split: str, piece: Piece) -> Iterator[NumberedChunk]:
        if not self._generator(self._stored_in(split)).keep_in_memory:
            return super().read_uncached(split, piece)
        if (split, piece) not in self._kept:
            self._kept[split, piece] = list(super().read_uncached(split, piece))
        return iter(self._kept[split, piece])

    @property
    def has_init_hook(self) -> bool:
        """Whether the generator of some split has one."""
        return any(self._generator(split).init_hook for split in self.globs)

    def forget_settings(self) -> None:
        """Makes the next read run `init_hook` again, since a generator may keep state in them."""
        with _HOOK_LOCK:
            self._settings.clear()

    def _generator(self, split: str) -> Generator:
        generator = self._generators[split]
        if isinstance(generator, str):
            try:
                generator = pkgutil.resolve_name(generator)
            except (ImportError, AttributeError, ValueError) as error:
                raise TaskcacheError(
                    f"Cannot find the provider '{generator}', as 'module.name': {error}"
                ) from None
        if not isinstance(generator, Generator):
            raise TaskcacheError(
                f"{generator!r} is not a provider. Decorate it with @tasks.provider(...)."
            )
        return generator

    def _prepared(self, split: str) -> types.SimpleNamespace:
        with _HOOK_LOCK:
            if split not in self._settings:
                generator, args = self._generator(split), self._args[split]
                known = {"file_list": self.list_shards(split), "is_train": is_training(split)}
                settings = types.SimpleNamespace(
                    **{**args, **known, "input_types": generator.input_types}
                )
                if generator.init_hook:
                    with gin.config_scope(self.gin_scope):
                        generator.init_hook(settings, **known, **args)
                settings.input_types = provider_rows.named_types(settings.input_types)
                self._settings[split] = settings
            return self._settings[split]

    def _samples(self, split: str, settings: Any, path: str) -> Iterator[Any]:
        samples, end = iter(self._generator(split)(settings, path)), object()

        def scoped() -> Any:
            with gin.config_scope(self.gin_scope):
                return next(samples, end)

        if not self.gin_scope:
            return samples
        return itertools.takewhile(
            lambda sample: sample is not end, (scoped() for _ in itertools.count())
        )

    def _read(self, split: str, piece: Piece, bad_rows: BadRows) -> Iterator[NumberedChunk]:
        settings = self._prepared(split)
        fields = settings.input_types
        if (schema := provider_rows.chunk_of(fields, []).schema) != self.schema:
            raise TaskcacheError(
                f"The fields of the split '{split}' are not those"
                f" declared:\n{schema}\nagainst\n{self.schema}"
            )
        rows: dict[int, list[Any]] = {}
        held = number = 0
        try:
            for number, sample in enumerate(self._samples(split, settings, piece.file.path), 1):
                try:
                    rows[number] = provider_rows.checked_row(fields, sample)
                except BadValueError as error:
                    bad_rows.add(f"row {number}".__str__, str(error))
                    continue
                size = sum(map(provider_rows.size_in_bytes, rows[number]))
                if size > lines.MAX_EXAMPLE_BYTES:
                    raise lines.too_long(f"{piece.file.path}, row {number}")
                held += size
                if len(rows) >= _CHUNK_ROWS or held >= lines.BLOCK_BYTES:
                    yield _numbered(fields, rows)
                    rows, held = {}, 0
        except Exception as error:
            if not isinstance(error, TaskcacheError):
                error.add_note(
                    f"The provider had yielded {number} rows of the file {piece.file.path}."
                )
            raise
        yield _numbered(fields, rows)


def _numbered(fields: Mapping[str, InputType], rows: dict[int, list[Any]]) -> NumberedChunk:
    chunk = provider_rows.chunk_of(fields, list(rows.values()))
    return NumberedChunk(chunk, np.array(list(rows), np.int64))


def _generators_by_split(generator: Any, splits: list[str]) -> Mapping[str, Generator | str]:
    if not isinstance(generator, Mapping):
        return dict.fromkeys(splits, generator)
    if generator.keys() != set(splits):
        raise TaskcacheError(f"There are generators for {list(generator)}, and files for {splits}.")
    return generator


def _args_by_split(args: Mapping[str, Any], splits: list[str]) -> dict[str, dict[str, Any]]:
    if not any(name in splits and isinstance(value, Mapping) for name, value in args.items()):
        return {split: dict(args) for split in splits}
    if not args.keys() <= set(splits):
        raise TaskcacheError(
            f"args has the keys {list(args)}. Give keywords, or keywords for each of {splits}."
        )
    return {split: dict(args.get(split, {})) for split in splits}


def _beside(list_path: str, name: str) -> str:
    path = name if is_url(name) else os.path.join(os.path.dirname(list_path), name)
    return glob.escape(path)
