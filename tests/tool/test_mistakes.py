"""The slips of a first day, and what each is told."""

import gin
import pytest
import seqio

import tasks
from tests.helpers import prose, text_task, write, write_code

GIN = [
    "import steps",
    "Task.vocabulary = 'bytes'",
    "lang/Task.source = @Text()",
    "lang/Text.files = 'a.txt'",
    "lang/Task.preprocessors = [@steps.mark, @tokenize, @CacheDatasetPlaceholder()]",
    "all/Mixture.tasks = [('lang', 1)]",
]


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("lnag/steps.mark.prefix = 'y'", "Did you mean 'lang'?"),
        ("all/steps.mark.prefix = 'y'", "'all' does not use mark"),
        (
            "lang/Task.preprocessors = [@steps.mark, @CacheDatasetPlaceholder()]",
            "Task 'lang': No step tokenizes",
        ),
        ("lang/Task.preprocessors = [@tokenize()]", "Write @tokenize, without ()"),
        ("lang/Task.preprocessors = [@other.qqq]", "Is its module imported?"),
        ("lang/Text.files = data/a.txt", "Put text in quotes"),
        ("lang/Text.holdout = {'validation': 0.0001}", "the holdout of 0.0001 drew none"),
        ("Phases.starts = {0: 'all'}", "NAME/Phases.starts"),
    ],
)
def test_in_gin(tool, binding, message):
    write("a.txt", prose(5))
    write(
        "steps.py",
        [
            "import seqio",
            "@seqio.map_over_dataset",
            "def mark(x, prefix='x'): return {'targets': prefix + x['targets']}",
        ],
    )
    with gin.config.interactive_mode():
        tool(f"--gin_file={write('a.gin', GIN)}", f"--gin_bindings={binding}", fails=message)


def test_a_step_without_its_decorator_names_the_task_and_the_decorator():
    task = text_task(
        "t",
        ["x"],
        preprocessors=[lambda x: {"targets": x["targets"]}, seqio.preprocessors.tokenize],
    )
    with pytest.raises(tasks.TaskcacheError, match=r"(?s)Task 't'.*@seqio.map_over_dataset"):
        task.get_dataset()


def test_input_for_inputs_is_not_left_out_silently():
    source = tasks.Table(write("a.csv", ["q,a", "why,so"]), {"input": "q", "targets": "a"})
    with pytest.raises(tasks.TaskcacheError, match="Name it 'inputs'"):
        tasks.Task("t", source, vocabulary="bytes").get_dataset()


def test_a_script_that_reads_when_imported(tool):
    write("a.txt", ["x"])
    code = """
        import tasks
        tasks.Task("t", tasks.Text("a.txt"), vocabulary="bytes").get_dataset(use_cached=True)
    """
    tool(f"--module_import={write_code('train.py', code)}", fails="if __name__ == '__main__':")


@pytest.mark.parametrize("rate", [1, tasks.rates.Tokens()])
def test_one_command_rebuilds_every_stale_member(tool, rate):
    mixture = tasks.Mixture("m", [text_task(name, ["x"]) for name in "abc"], rate)
    tool()
    write("a.txt", ["new"])
    write("c.txt", ["new"])
    with pytest.raises(
        tasks.TaskcacheError, match="Rebuild it and 1 more:  python -m cache_tool --tasks=a,c "
    ):
        mixture.get_dataset(use_cached=True)


def test_the_summary_tells_of_different_vocabularies(tool, sentence_model):
    tasks.register(
        tasks.Mixture(
            "m", [text_task("a", ["x"]), text_task("b", ["x"], vocabulary=sentence_model)], 1
        )
    )
    assert "different vocabularies" in tool().out


def test_preview_shows_sentinels(tool):
    steps = [seqio.preprocessors.tokenize, tasks.preprocessors.span_corruption]
    text_task("t", prose(20), preprocessors=steps, vocabulary=tasks.vocabulary("bytes", 100))
    assert "text:   '<extra_id_0>" in tool("preview").out
