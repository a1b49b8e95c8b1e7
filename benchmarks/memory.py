"""Peak memory and time of building and reading 3.5 GB of text, against a tenth of it."""

import shutil

from benchmarks import harness, inputs, throughput


def read() -> tuple[float, int]:
    harness.import_library()

    import seqio

    import tasks

    tasks.load("one.gin")
    seqio.add_global_cache_dirs(["one_cache"])
    loader = tasks.Loader(
        "t",
        {"targets": 512},
        seqio.LMFeatureConverter(),
        use_cached=True,
        shuffle=True,
        num_epochs=1,
        batch_size=32,
    )
    return harness.timed(lambda: sum(1 for _ in loader), 1)


def run() -> None:
    small, large = (
        [
            harness.call(throughput.build, "Text", inputs.repeated(times, 80), inputs.GPT2, [], 1),
            harness.call(read),
        ]
        for times in (10, 100)
    )
    shutil.rmtree("one_cache")
    for index, label in enumerate(("building 3.5 GB", "reading 3.5 GB")):
        harness.compare(label, large[index], "350 MB", small[index], None)
