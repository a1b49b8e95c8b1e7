"""The stages that build one split."""

import dataclasses
import itertools
import os
from collections.abc import Generator
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
from zlib_ng import zlib_ng

from cache_tool.building import pass_one, pass_two, runs
from cache_tool.building.failures import locating_errors
from cache_tool.building.jobs import Job
from cache_tool.building.pass_one import Findings
from cache_tool.building.runs import Run
from cache_tool.building.units import Unit
from tasks.bridge.descriptions import (
    TaskDescription,
)
from tasks.cache import layout, storage
from tasks.core.splits import is_training
from tasks.errors import TaskcacheError
from tasks.sources.base import FileSource

# With fewer examples to a shard, shards are cut by count, so that none is empty by chance.
_FEW_EXAMPLES = 256


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags that decide what is written."""

    seed: int
    count_characters: bool
    min_shards: int
    max_shards: int


@dataclasses.dataclass(frozen=True)
class Stage:
    """Jobs that may run side by side, and must all finish before the next stage is known."""

    name: str
    jobs: list[Job]


class SplitBuild:
    """Writes a split's files into `output`, with its temporary ones in `work`.

    After each level of runs a checkpoint is written, and the level before it is deleted.
    """

    def __init__(
        self,
        task: TaskDescription,
        split: str,
        units: list[Unit],
        options: Options,
        work: str,
        output: str,
    ) -> None:
        self._task, self._split, self._units, self._options = task, split, units, options
        self._work, self._output = work, output
        self._checkpoint = os.path.join(work, "checkpoint.json")
        self._state: dict[str, Any] = (
            storage.read_json(self._checkpoint) if tf.io.gfile.exists(self._checkpoint) else {}
        )

    @property
    def findings(self) -> Findings:
        """What pass one learnt."""
        return Findings.from_json(self._state["findings"])

    @property
    def manifest(self) -> layout.SplitManifest:
        """What was written, once the stages are through."""
        return layout.SplitManifest(**self._state["manifest"])

    def stages(self) -> Generator[Stage, None, None]:
        """Each stage's jobs must be done when the next is asked for."""
        if not self._state:
            yield from self._preprocess()
        while "manifest" not in self._state:
            lanes = [[Run(*run) for run in lane] for lane in self._state["lanes"]]
            yield from (
                self._merge(lanes) if len(lanes) > pass_two.FAN_IN else self._write_shards(lanes)
            )

    def _folder(self, level: int) -> str:
        folder = os.path.join(self._work, f"level-{level}")
        tf.io.gfile.makedirs(folder)
        return folder

    def _save(self, finished_levels: range, **changes: Any) -> None:
        self._state |= changes
        storage.write_json(self._checkpoint, self._state)
        for level in finished_levels:
            storage.remove(os.path.join(self._work, f"level-{level}"))

    def _preprocess(self) -> Generator[Stage, None, None]:
        task, split, options, folder = self._task.name, self._split, self._options, self._folder(0)
        in_python = isinstance(self._task.source, FileSource) and self._task.source.runs_python
        jobs = [
            pass_one.UnitJob(
                f"{folder}/{n}",
                unit.size,
                task,
                split,
                n,
                unit,
                options.seed,
                options.count_characters,
                in_python,
            )
            for n, unit in enumerate(self._units)
        ]
        yield Stage("preprocessing", list(jobs))
        findings = Findings()
        found: list[Run] = []
        with locating_errors(task, split):
            for job in jobs:
                result = job.result()
                findings.add(Findings.from_json(result["findings"]))
                found += (Run(*run) for run in result["runs"])
            if not found:
                skipped = (
                    f" All {findings.skipped.total():,} rows were bad." if findings.skipped else ""
                )
                raise TaskcacheError(
                    f"No examples are left: {self._why_empty()}, or the steps drop them"
                    f" all.{skipped}"
                )
        lanes = [[run] for run in found]
        if not is_training(split):
            shifts = itertools.accumulate((run.examples for run in found), initial=0)
            lanes = [
                [
                    dataclasses.replace(run, shift=shift)
                    for run, shift in zip(found, shifts, strict=False)
                ]
            ]
        self._save(
            range(0),
            level=0,
            findings=findings.to_json(),
            lanes=[list(map(dataclasses.astuple, lane)) for lane in lanes],
        )

    def _why_empty(self) -> str:
        source = self._task.source
        holdout = source.holdout if isinstance(source, FileSource) else None
        if holdout and self._split in holdout:
            return (
                f"the holdout of {holdout[self._split]} drew none of this task's few (raise it, or"
                " exclude the task)"
            )
        return "the source is empty"

    def _merge(self, lanes: list[pass_two.Lane]) -> Generator[Stage, None, None]:
        level = self._state["level"] + 1
        jobs = pass_two.merge_jobs(lanes, self._folder(level))
        yield Stage("merging", [job for lane in jobs for job in lane])
        self._save(
            range(level),
            level=level,
            lanes=[[run for job in lane if (run := job.result())] for lane in jobs],
        )

    def _write_shards(self, lanes: list[pass_two.Lane]) -> Generator[Stage, None, None]:
        split, findings, level = self._split, self.findings, self._state["level"] + 1
        everything = [run for lane in lanes for run in lane]
        size, examples = sum(run.bytes for run in everything), findings.tally.sums["examples"]
        count = pass_two.shard_count(size, self._options.min_shards, self._options.max_shards)
        bounds = pass_two.even_bounds(0, runs.KEY_SPACE if is_training(split) else examples, count)
        if is_training(split) and count > 1 and examples < _FEW_EXAMPLES * count:
            keys = np.sort(
                np.concatenate([runs.merged([run], 0, runs.KEY_SPACE)[0] for run in everything])
            )
            bounds[1:-1] = keys[pass_two.even_bounds(0, examples, count)[1:-1]].tolist()
        folder = self._folder(level)
        jobs = [
            pass_two.ShardJob(
                f"{folder}/{index}",
                size // count,
                pass_two.within(lanes, low, high),
                low,
                high,
                os.path.join(self._output, layout.shard_name(split, index, count)),
            )
            for index, (low, high) in enumerate(itertools.pairwise(bounds))
        ]
        yield Stage("writing shards", list(jobs))
        by_shard = [
            np.array([(index, *block) for block in job.result()], layout.BLOCK)
            for index, job in enumerate(jobs)
        ]
        blocks = np.concatenate(by_shard)
        if (written := int(blocks["examples"].sum())) != examples:
            raise TaskcacheError(
                f"{examples:,} examples were read and {written:,} written.", task=self._task.name
            )
        lengths = {
            name: np.array(sorted(counts.items()), "<i8")
            for name, counts in findings.tally.lengths.items()
        }
        index = layout.Index(blocks, lengths).to_bytes()
        storage.write(os.path.join(self._output, layout.index_name(split)), index)
        storage.write_json(
            os.path.join(self._output, layout.stats_name(split)), findings.tally.stats()
        )
        info = {
            "features": findings.features,
            "num_shards": count,
            "seqio_version": seqio.__version__,
        }
        manifest = layout.SplitManifest(
            examples,
            [int(shard["bytes"].sum()) for shard in by_shard],
            storage.write_json(os.path.join(self._output, layout.info_name(split)), info),
            zlib_ng.crc32(index),
            sum(int(histogram.prod(axis=1).sum()) for histogram in lengths.values()),
            {
                name: count
                for name, count in findings.tally.unknown_tokens.items()
                if name in lengths
            },
            findings.skipped.total(),
        )
        self._save(range(level + 1), manifest=dataclasses.asdict(manifest), lanes=[])
