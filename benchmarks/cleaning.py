"""What each way to clean web-like JSON Lines adds to a build with GPT-2, imports apart."""

import json
import pathlib
import re
import shutil

from benchmarks import harness, inputs

_QUESTIONS = 2000


def _is_long(example):
    return len(example["targets"]) > 200


def _has_varied_words(example):
    """About as slow as the rules of a quality filter."""
    words = re.findall(r"\w+", example["targets"].lower())
    return len(set(zip(words, words[1:], words[2:], strict=False))) > 0.3 * len(words)


def _has_varied_words_thrice(example):
    return all(_has_varied_words(example) for _ in range(3))


def define(case: str) -> None:
    """Worker processes call this too, from the module that `build` writes."""
    import tasks
    from tasks import preprocessors

    prepare = {
        "plain": [],
        "trivial": [preprocessors.python_filter(_is_long)],
        "slow": [preprocessors.python_filter(_has_varied_words_thrice)],
        "deduplicate": [preprocessors.deduplicate],
        "decontaminate": [preprocessors.decontaminate(["quiz"])],
    }[case]
    tasks.register(
        tasks.Task(
            "web",
            tasks.JsonLines(inputs.WEB),
            vocabulary=inputs.GPT2,
            prepare=prepare,
            keep_text=False,
        ),
        tasks.Task("quiz", tasks.Text({"test": "quiz.txt"}), vocabulary="bytes"),
    )


def build(case: str, *flags: str) -> tuple[float, int]:
    import cache_tool

    cache_tool.startup.take_over_process()
    code = f"from benchmarks import cleaning\ncleaning.define({case!r})\n"
    pathlib.Path("cleaned.py").write_text(code)
    flags += ("--module_import=cleaned", "--tasks=web", "--output_cache_dir=cleaned_cache")
    runs = []
    for _ in range(1 if case == "slow" else 3):
        shutil.rmtree("cleaned_cache", ignore_errors=True)
        seconds, status = harness.timed(lambda: cache_tool.main(flags), 1)
        assert status == 0
        runs.append(seconds)
    return min(runs), json.loads(pathlib.Path("cleaned_cache/web/stats.train.json").read_text())[
        "examples"
    ]


def decontaminate_with_datatrove():
    """Its filter alone, on one core, with an index made as its own indexer makes it."""
    import numpy as np
    from datatrove.data import Document
    from datatrove.pipeline.decont import NGramsDecontConfig, NGramsDecontFilter
    from datatrove.utils.hashing import create_hash_func
    from datatrove.utils.text import ngrams, simplify_text

    config = NGramsDecontConfig(n_grams=13)
    step, hash_of = NGramsDecontFilter("quiz_index", config), create_hash_func(config.hash_config)
    # Its default, spaCy's tokenizer, is several times slower than splitting at spaces.
    step.tokenizer.word_tokenize = str.split
    questions = pathlib.Path("quiz.txt").read_text().splitlines()
    split = (simplify_text(question, config.norm_config).split() for question in questions)
    hashes = [hash_of(" ".join(run)) for words in split for run in ngrams(words, 13)]
    pathlib.Path("quiz_index").mkdir(exist_ok=True)
    np.array(hashes, config.hash_config.np_descr).tofile("quiz_index/quiz.index.hashes")
    documents = [Document(text, str(number)) for number, text in enumerate(inputs.web_texts())]
    return harness.timed(lambda: sum(1 for _ in step.run(iter(documents))), 1)


def run() -> None:
    texts = list(inputs.web_texts())
    entries = pathlib.Path("corpus/gcide_one/train.txt").read_text().split("\n")
    questions = [entry for entry in entries if len(entry) > 200][::20][:_QUESTIONS]
    pathlib.Path("quiz.txt").write_text("\n".join(each[:200] for each in questions))
    kept = {
        "trivial": sum(_is_long({"targets": text}) for text in texts),
        "deduplicate": len(set(texts)),
    }
    for case, count in kept.items():
        cleaned, plain = harness.in_turns(
            lambda case=case: harness.call(build, case), lambda: harness.call(build, "plain")
        )
        plain.result = count
        harness.compare(f"a build with '{case}'", cleaned, "without", plain)
    all_cores, one = (harness.call(build, "slow", *flags) for flags in ([], ["--workers=1"]))
    harness.compare(f"a slow filter on {harness.CORES} cores", all_cores, "on one", one)
    python = harness.environment("datatrove", *inputs.DATATROVE)
    theirs = harness.call(decontaminate_with_datatrove, python=python)
    theirs.seconds /= harness.CORES  # As if it scaled perfectly.
    ours = harness.call(build, "decontaminate")
    harness.compare("a whole build that decontaminates", ours, "datatrove", theirs, None)
    ours.seconds -= plain.seconds
    harness.compare("what decontaminating adds to it", ours, "datatrove", theirs, None)
    print(f"Of {len(texts):,} documents we keep {ours.result:,}, and datatrove {theirs.result:,}.")
