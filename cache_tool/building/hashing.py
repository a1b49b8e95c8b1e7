"""Has the workers hash a build's source files."""

import dataclasses
import os
import uuid
from collections.abc import Iterator, Sequence

from cache_tool.building.jobs import Job, Part, Stage
from tasks.sources.files import File
from tasks.staleness import file_hashes
from tasks.staleness.file_hashes import FileHashes

_JOB_BYTES = 32 << 20
_OPEN_BYTES = 64 << 10  # Opening a file takes about as long as reading this much.


@dataclasses.dataclass(frozen=True)
class HashJob(Job):
    """The result has the hashes of each file."""

    files: tuple[File, ...]

    def parts(self) -> Iterator[Part]:
        yield (lambda: list(map(file_hashes.read_hashes, self.files))), self.size


def stages(found: Sequence[File], hashes: FileHashes, work: str) -> Iterator[Stage]:
    """Afterwards `hashes` knows all the files."""
    groups: list[list[File]] = []
    held = _JOB_BYTES
    for file in hashes.unknown(found):
        if held >= _JOB_BYTES:
            groups.append([])
            held = 0
        groups[-1].append(file)
        held += file.size + _OPEN_BYTES
    # An earlier run's results may be of other content.
    folder = os.path.join(work, f"hashes-{uuid.uuid4().hex}")
    jobs = [
        HashJob(f"{folder}/{number}", sum(file.size for file in group), tuple(group))
        for number, group in enumerate(groups)
    ]
    yield Stage("hashing", list(jobs))
    for job, result in zip(jobs, Job.results(jobs), strict=True):
        for file, of_file in zip(job.files, result, strict=True):
            hashes.take_in(file, of_file)
