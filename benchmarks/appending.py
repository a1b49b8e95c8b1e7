"""Adding one file to 100, against building all 101, with GPT-2's tokenizer and imports apart."""

import glob
import json
import pathlib
import shutil

from benchmarks import harness, inputs


def build(pattern: str, appends: bool) -> tuple[float, dict[str, int]]:
    import cache_tool

    cache_tool.startup.take_over_process()
    files = sorted(glob.glob(pattern))

    def run_on(some: list[str]) -> float:
        statements = ["t/Task.source = @Text()", f"t/Text.files = {some!r}"]
        statements.append(f"t/Task.vocabulary = {inputs.GPT2!r}")
        pathlib.Path("one.gin").write_text("\n".join(statements))
        flags = ["--gin_file=one.gin", "--output_cache_dir=one_cache"]
        seconds, status = harness.timed(lambda: cache_tool.main(flags), 1)
        assert status == 0
        return seconds

    runs = []
    for _ in range(2):
        shutil.rmtree("one_cache", ignore_errors=True)
        if appends:
            run_on(files[:-1])
        runs.append(run_on(files))
    return min(runs), json.loads(pathlib.Path("one_cache/t/stats.train.json").read_text())


def run() -> None:
    pattern = inputs.repeated(10, 101)
    appended, whole = (harness.call(build, pattern, appends) for appends in (True, False))
    harness.compare("appending 1% to ten times gcide", appended, "a full build", whole)
