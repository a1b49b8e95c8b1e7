"""The stages that make a segment of one split."""

import collections
import dataclasses
import itertools
import json
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, Self

import numpy as np
import seqio
from zlib_ng import zlib_ng

from cache_tool.building import duplicates, pass_one, pass_two, runs
from cache_tool.building.duplicates import Spool
from cache_tool.building.failures import locating_errors
from cache_tool.building.findings import Findings, dropped_from_json
from cache_tool.building.jobs import Job, Stage
from cache_tool.building.observing import Observations
from cache_tool.building.pass_one import UnitJob
from cache_tool.building.runs import Run
from cache_tool.building.units import Unit
from cache_tool.building.workspace import UNFINISHED, Workspace
from tasks.bridge.descriptions import TaskDescription
from tasks.cache import index, layout, stats, storage
from tasks.cache.build import Build
from tasks.cache.manifest import Hashes, Segment, SplitManifest, id_of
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
    # Changes whenever units or temporary files do, so that no release resumes another's work.
    work_version: int = 5


@dataclasses.dataclass(frozen=True)
class FinishedSplit:
    """What a build holds of a split."""

    manifest: SplitManifest
    info: dict[str, Any]
    stats: dict[str, int]

    @classmethod
    def of(cls, build: Build, split: str) -> Self:
        """One of a build's."""
        return cls(build.manifest.splits[split], build.info(split), build.stats(split))


class SplitBuild:
    """Makes a segment of some units, which follows those of `earlier`.

    After each level of runs a checkpoint is written, and the level before it is deleted.
    """

    def __init__(
        self,
        task: TaskDescription,
        split: str,
        units: list[Unit],
        options: Options,
        workspace: Workspace,
        portable: Callable[[str], str],
        earlier: FinishedSplit | None,
        word_runs: str | None,
    ) -> None:
        """`portable` gives a source file's path as it is recorded. `word_runs` is for `UnitJob`."""
        self._task = task
        self._split = split
        self._units = units
        self._options = options
        self._workspace = workspace
        self._portable = portable
        self._earlier = earlier
        self._word_runs = word_runs
        self._work = os.path.join(workspace.folder, f"split-{split}")
        self._checkpoint = os.path.join(self._work, "checkpoint.json")
        is_begun = storage.exists(self._checkpoint)
        self._state: dict[str, Any] = storage.read_json(self._checkpoint) if is_begun else {}

    @property
    def skipped(self) -> collections.Counter[str]:
        """By file, how many bad rows were left out."""
        return self._findings.rows.skipped

    def observations(self) -> Observations:
        """What the user's code read in the jobs that have finished."""
        if self._state:
            return self._findings.observed
        done = storage.sizes_in(self._folder(0))
        paths = (os.path.join(self._folder(0), name) for name in done if name.endswith(".json"))
        findings = (Findings.from_json(storage.read_json(path)["findings"]) for path in paths)
        return [each for found in findings for each in found.observed]

    def stages(self) -> Generator[Stage, None, None]:
        """Each stage's jobs must be done when the next is asked for."""
        if not self._state:
            yield from self._preprocess()
        while self._state["lanes"]:
            lanes = [[Run(*run) for run in lane] for lane in self._state["lanes"]]
            if len(lanes) > pass_two.FAN_IN:
                yield from self._merge(lanes)
            else:
                yield from self._write_segment(lanes)

    def result(self) -> FinishedSplit:
        """The whole split, once the stages are through."""
        findings = self._findings
        tally = findings.tally
        before = self._earlier.manifest if self._earlier else SplitManifest(0, [], 0, 0, {}, 0)
        added = [Segment(**self._state["segment"])] if "segment" in self._state else []
        segments = [*before.segments, *added]
        info = {
            "features": findings.features,
            "num_shards": sum(len(segment.shard_bytes) for segment in segments),
            "seqio_version": seqio.__version__,
        }
        findings.dropped.update(dropped_from_json(before.dropped))
        unknown = collections.Counter(before.unknown_tokens)
        unknown.update({k: n for k, n in tally.unknown_tokens.items() if k in tally.lengths})
        ids = sum(length * n for counts in tally.lengths.values() for length, n in counts.items())
        manifest = SplitManifest(
            examples=before.examples + tally.sums["examples"],
            segments=segments,
            info_crc32=zlib_ng.crc32(storage.json_bytes(info)),
            ids=before.ids + ids,
            unknown_tokens=dict(unknown),
            skipped_rows=before.skipped_rows + findings.rows.skipped.total(),
            dropped=findings.to_json()["dropped"],
            hashes=[*before.hashes, *(Hashes(**each) for each in self._state["hashes"])],
        )
        counts = tally.added_to(self._earlier.stats) if self._earlier else tally.stats()
        return FinishedSplit(manifest, info, counts)

    @property
    def _findings(self) -> Findings:
        return Findings.from_json(self._state["findings"])

    def _folder(self, level: int) -> str:
        return os.path.join(self._work, f"level-{level}")

    def _save(self, finished_levels: range, **changes: Any) -> None:
        self._state |= changes
        storage.write(self._checkpoint, json.dumps(self._state).encode())
        for level in finished_levels:
            storage.remove_folder(self._folder(level))

    def _unit_jobs(self) -> list[pass_one.UnitJob]:
        source, earlier = self._task.source, self._earlier
        counts = stats.has_characters(earlier.stats) if earlier else self._options.count_characters
        return [
            pass_one.UnitJob(
                path=f"{self._folder(0)}/{unit.number}",
                size=unit.size,
                task=self._task.name,
                split=self._split,
                unit=unit,
                seed=self._options.seed,
                count_characters=counts,
                word_runs=self._word_runs,
                needs_process=isinstance(source, FileSource) and source.runs_python,
            )
            for unit in self._units
        ]

    def _preprocess(self) -> Generator[Stage, None, None]:
        jobs = self._unit_jobs()
        yield Stage("preprocessing", list(jobs))
        findings = Findings(features=self._earlier.info["features"] if self._earlier else None)
        found, spools = self._results(jobs, findings)
        hashes: list[Hashes] = []
        if spools:
            earlier = self._earlier.manifest.hashes if self._earlier else []
            work = os.path.join(self._folder(0), "copies")
            copies, own = yield from duplicates.stages(found, earlier, self._workspace, work)
            hashes.append(own)
            later = [job.for_spool(spool, copies) for job, spool in spools]
            yield Stage("preprocessing after deduplicate", list(later))
            found, _ = self._results(later, findings)
        if not found and not self._earlier:
            with locating_errors(self._task.name, self._split):
                raise self._no_examples(findings)
        lanes = [[run] for run in found]
        if found and not is_training(self._split):
            shifts = itertools.accumulate((run.examples for run in found), initial=0)
            pairs = zip(found, shifts, strict=False)
            lanes = [[dataclasses.replace(run, shift=shift) for run, shift in pairs]]
        self._save(
            range(0),
            level=0,
            findings=findings.to_json(),
            lanes=[list(map(dataclasses.astuple, lane)) for lane in lanes],
            content=id_of([(run.bytes, run.crc32) for run in found]),
            hashes=list(map(dataclasses.asdict, hashes)),
        )
        for _, spool in spools:
            storage.remove(spool.path)

    def _results(
        self, jobs: Sequence[UnitJob], findings: Findings
    ) -> tuple[list[Run], list[tuple[UnitJob, Spool]]]:
        """The runs and spools of finished jobs. Their findings are added to `findings`."""
        found: list[Run] = []
        spools: list[tuple[UnitJob, Spool]] = []
        with locating_errors(self._task.name, self._split):
            for job, result in zip(jobs, Job.results(jobs), strict=True):
                findings.add(Findings.from_json(result["findings"]))
                found += (Run(*run) for run in result["runs"])
                spools += ((job, Spool(*spool)) for spool in result["spools"])
            findings.rows.check_mostly_good()
        findings.rows.good.clear()
        findings.rows.causes.clear()
        return found, spools

    def _no_examples(self, findings: Findings) -> TaskcacheError:
        source = self._task.source
        holdout = source.holdout if isinstance(source, FileSource) else None
        why = "the source is empty"
        if holdout and self._split in holdout:
            why = (
                f"the holdout of {holdout[self._split]} drew none of this task's few (raise it, or"
                " exclude the task)"
            )
        if findings.dropped.total():
            counts = (f"{name}: {n:,}" for (_, name), n in sorted(findings.dropped.items()))
            return TaskcacheError(
                f"No examples are left: the steps drop them all ({', '.join(counts)})."
            )
        skipped = findings.rows.skipped.total()
        bad = f" All {skipped:,} rows were bad." if skipped else ""
        return TaskcacheError(f"No examples are left: {why}, or the steps drop them all.{bad}")

    def _merge(self, lanes: list[pass_two.Lane]) -> Generator[Stage, None, None]:
        level = self._state["level"] + 1
        jobs = pass_two.merge_jobs(lanes, self._folder(level))
        yield Stage("merging", [job for lane in jobs for job in lane])
        merged = [list(filter(None, Job.results(lane))) for lane in jobs]
        self._save(range(level), level=level, lanes=merged)

    def _write_segment(self, lanes: list[pass_two.Lane]) -> Generator[Stage, None, None]:
        tally, level = self._findings.tally, self._state["level"] + 1
        earlier_shards = self._earlier.manifest.shard_bytes if self._earlier else []
        size = sum(run.bytes for lane in lanes for run in lane)
        bounds = self._shard_bounds(lanes, size, len(earlier_shards))
        shard_size = size // (len(bounds) - 1)
        block_bytes = pass_two.block_bytes(shard_size, size, sum(earlier_shards))
        origins = json.dumps(self._pieces()).encode()
        id = id_of(
            [
                self._state["content"],
                bounds,
                block_bytes,
                origins.decode(),
                self._options.work_version,
            ]
        )
        folder = layout.segment_folder(self._workspace.task_folder, id)
        self._workspace.mark(UNFINISHED, layout.SEGMENTS, id)
        jobs = [
            pass_two.ShardJob(
                path=f"{self._folder(level)}/{number}",
                size=shard_size,
                sources=pass_two.within(lanes, low, high),
                low=low,
                high=high,
                block_bytes=block_bytes,
                shard=os.path.join(folder, layout.segment_shard_name(number)),
                rows=os.path.join(folder, layout.segment_rows_name(number)),
            )
            for number, (low, high) in enumerate(itertools.pairwise(bounds))
        ]
        yield Stage("writing shards", list(jobs))
        by_shard = [
            np.array([(number, *block) for block in result], index.BLOCK)
            for number, result in enumerate(Job.results(jobs))
        ]
        blocks = np.concatenate(by_shard)
        if (written := int(blocks["examples"].sum())) != (examples := tally.sums["examples"]):
            raise TaskcacheError(
                f"{examples:,} examples were read and {written:,} written.", task=self._task.name
            )
        lengths = {name: np.array(sorted(n.items()), "<i8") for name, n in tally.lengths.items()}
        table = index.Index(blocks, lengths).to_bytes()
        self._workspace.write(os.path.join(folder, layout.SEGMENT_INDEX), table)
        self._workspace.write(os.path.join(folder, layout.SEGMENT_ORIGINS), origins)
        shard_bytes = [int(shard["bytes"].sum()) for shard in by_shard]
        segment = Segment(id, shard_bytes, zlib_ng.crc32(table), zlib_ng.crc32(origins))
        self._save(range(level + 1), segment=dataclasses.asdict(segment), lanes=[])

    def _shard_bounds(self, lanes: list[pass_two.Lane], size: int, earlier: int) -> list[int]:
        """The keys at which shards start, and the last ends. `earlier` counts older shards."""
        examples = self._findings.tally.sums["examples"]
        count = pass_two.shard_count(
            size, self._options.min_shards - earlier, self._options.max_shards - earlier
        )
        if not is_training(self._split):
            return pass_two.even_bounds(0, examples, count)
        bounds = pass_two.even_bounds(0, runs.KEY_SPACE, count)
        if count > 1 and examples < _FEW_EXAMPLES * count:
            parts = (runs.merged([run], 0, runs.KEY_SPACE) for lane in lanes for run in lane)
            keys = np.sort(np.concatenate([runs.keys_of(part) for part in parts]))
            bounds[1:-1] = keys[pass_two.even_bounds(0, examples, count)[1:-1]].tolist()
        return bounds

    def _pieces(self) -> list[tuple[str, int]]:
        """Each piece's file, and how many of its lines come before the piece."""
        lines_in = self._findings.lines_in_pieces
        lines: collections.Counter[str] = collections.Counter()
        pieces = []
        paths = (path for unit in self._units for path in unit.paths)
        for number, path in enumerate(paths, 1):
            pieces.append((self._portable(path), lines[path]))
            lines[path] += lines_in.get(str(number), 0)
        return pieces
