import functools
import os

import gin
import pytest
import seqio
import tensorflow as tf

import tasks
from tasks.config import names
from tests import helpers
from tests.helpers import text_task, texts, write, write_code

WIKI = ["Task.vocabulary = 'bytes'", "wiki/Task.source = @Text()", "wiki/Text.files = 'a.txt'"]
get = seqio.get_mixture_or_task


@pytest.fixture(autouse=True)
def files(project):
    write("a.txt", ["aa"])
    write("b.txt", ["bb"])
    with gin.config.interactive_mode():
        yield


def read(name, **options):
    return texts(get(name).get_dataset(None, shuffle=False, num_epochs=1, **options))


def test_included_files_add_up():
    write("conf/base.gin", b"\xef\xbb\xbf" + "\r\n".join(WIKI).encode())
    write_code(
        "conf/main.gin",
        """
        include 'base.gin'
        news/Task:
          source = @Text()
        news/Text.files = {'train': ['b.txt']}
        all/Mixture.tasks = [('wiki', 3), (@news/Task(), 1)]
    """,
    )
    tasks.load(["main.gin"], gin_search_paths=["conf"])
    assert get("all").shares() == {"wiki": 0.75, "news": 0.25}
    assert sorted(read("all")) == ["aa", "bb"]


def test_defining_reads_nothing():
    tasks.load(
        gin_bindings=[
            *WIKI,
            "Task.vocabulary = 'none.model'",
            "wiki/Text.files = 'none'",
            "m/Mixture.tasks = [('later', 1)]",
        ]
    )
    tasks.register(
        tasks.Task("hub", seqio.TextLineDataSource({"train": "none"}), vocabulary="no-such/model")
    )
    assert set(seqio.TaskRegistry.names()) == {"wiki", "hub"}


def test_seqios_sources_preprocessors_features_and_metrics():
    example = seqio.dict_to_tfexample({"q": "why", "score": [0.5]})
    with tf.io.TFRecordWriter("data.tfrecord") as file:
        file.write(example.SerializeToString())
    write_code("my_metrics.py", "def exact(targets, predictions, scale=1): return {'exact': scale}")
    write_code(
        "t.gin",
        """
        import my_metrics
        t/Task.source = @seqio.TFExampleDataSource()
        t/TFExampleDataSource.split_to_filepattern = {'train': 'data.tfrecord'}
        t/TFExampleDataSource.feature_description = {'q': @text/tf.io.FixedLenFeature()}
        text/tf.io.FixedLenFeature.shape = []
        text/tf.io.FixedLenFeature.dtype = %tf.string
        STEPS = [@rekey, @seqio.preprocessors.tokenize, @CacheDatasetPlaceholder(), @append_eos]
        t/Task.preprocessors = %STEPS
        t/rekey.key_map = {'inputs': 'q', 'targets': 'q'}
        t/tokenize.copy_pretokenized = False
        t/Task.output_features = {'inputs': @bare/Feature(), 'targets': @Feature()}
        Feature.vocabulary = @ByteVocabulary()
        bare/Feature.add_eos = False
        t/Task.metric_fns = [@my_metrics.exact]
        t/exact.scale = 100
    """,
    )
    tasks.load("t.gin")
    why = helpers.BYTES.encode("why")
    assert helpers.plain(get("t").get_dataset(None)) == [{"inputs": why, "targets": [*why, 1]}]
    assert get("t").predict_metric_fns[0]([], []) == {"exact": 100}


def test_a_scope_overrides_a_python_task_in_place_and_no_other(sentence_model):
    task, other = text_task("x", ["xx"]), text_task("y", ["yy"])
    mixture = tasks.Mixture("m", [task, other], tasks.rates.Examples(temperature=2))
    tasks.register(mixture)
    tasks.load(
        gin_bindings=[
            "x/Text.files = 'b.txt'",
            "m/Examples.temperature = 5",
            "Examples.scale = 2",
            "Task.shuffle_buffer_size = 7",
        ]
    )
    assert (get("x"), read("x"), read("y")) == (task, ["bb"], ["yy"])
    rate = mixture.rate_per_task_name["x"]
    assert (rate.temperature, rate.scale, task.shuffle_buffer_size) == (5, 2, 7)
    tasks.load(
        gin_bindings=["Task.vocabulary = 'never.model'", f"y/Task.vocabulary = '{sentence_model}'"]
    )
    assert (read("x"), other.vocabulary.name) == (["bb"], sentence_model)


def test_a_scope_overrides_a_plain_seqio_task(sentence_model):
    steps = [functools.partial(seqio.preprocessors.tokenize, copy_pretokenized=True)]
    task = seqio.TaskRegistry.add(
        "p",
        tasks.Text("a.txt"),
        {"targets": seqio.Feature(tasks.vocabulary(sentence_model))},
        steps,
    )
    tasks.load(gin_bindings=["p/Task.vocabulary = 'bytes'", "p/tokenize.copy_pretokenized = False"])
    assert helpers.plain(task.get_dataset(None)) == [{"targets": helpers.BYTES.encode("aa")}]


def test_bindings_reach_the_users_steps_and_their_helpers(tool):
    write_code(
        "my_steps.py",
        """
        import gin, seqio, tasks

        @gin.configurable
        def ending(text="."):
            return text

        @gin.configurable
        @seqio.map_over_dataset
        def wrap(example, start=""):
            return {"targets": start + example["targets"] + ending()}

        steps = [wrap, seqio.preprocessors.tokenize, seqio.CacheDatasetPlaceholder()]
        tasks.register(tasks.Task(name, tasks.Text("a.txt"), preprocessors=steps, vocabulary="bytes") for name in "xy")
    """,
    )
    flags = [
        "--module_import=my_steps",
        "--gin_bindings=x/wrap.start = '<'",
        "--gin_bindings=x/ending.text = '>'",
    ]
    tool(*flags)
    assert read("x") == read("x", use_cached=True) == ["<aa>"]
    assert read("y") == read("y", use_cached=True) == ["aa."]
    err = tool(*flags, "--gin_bindings=x/ending.text = '!'").err
    assert "x: rebuilding: the step 'wrap' has changed" in err and "y:" not in err
    assert read("x", use_cached=True) == ["<aa!"]


def test_a_task_for_each_file(tool):
    for name in ("pt-BR", "de", "2nd.ed"):
        write(f"langs/{name}.txt", [name])
    statements = [
        "hb/TaskPerFile.source = @Text()",
        "hb/Text.files = 'langs/*.txt'",
        "hb/Task.vocabulary = 'bytes'",
    ]
    statements += ["hb_de/Text.files = 'b.txt'", "m/Mixture.tasks = [('hb_.*', 1)]"]
    tool(f"--gin_file={write('hb.gin', statements)}")
    assert {name: read(name) for name in get("m").shares()} == {
        "hb_2nd_ed": ["2nd.ed"],
        "hb_de": ["bb"],
        "hb_pt_BR": ["pt-BR"],
    }
    os.rename("langs", "gone")
    helpers.forget_definitions()
    tasks.load("hb.gin")
    assert sorted(read("m", use_cached=True)) == ["2nd.ed", "bb", "pt-BR"]


def test_a_task_for_each_folder_from_python():
    for path in ("en/train.txt", "en/dev.txt", "fr/train.txt"):
        write(path, [path])
    tasks.register(
        tasks.TaskPerFile(
            "w", tasks.Text({"train": "*/train.txt", "dev": "*/dev.txt"}), vocabulary="bytes"
        )
    )
    assert (get("w_en").splits, read("w_en", split="dev"), get("w_fr").splits) == (
        ("train", "dev"),
        ["en/dev.txt"],
        ("train",),
    )


@pytest.mark.parametrize(
    ("name", "scope"), [("a:b", "a_colon_b"), ("c4_v2.2", "c4_v2_dot_2"), ("2wiki", "_2wiki")]
)
def test_names_that_gin_cannot_spell(name, scope):
    assert names.scope_of(name) == scope
    tasks.load(gin_bindings=[*WIKI, f"wiki/Task.name = '{name}'", f"{scope}/Text.files = 'b.txt'"])
    assert read(name) == ["bb"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        (
            "wikki/Text.encoding = 'latin-1'",
            "line 4: the binding wikki/Text.encoding has no effect.*Did you mean 'wiki'",
        ),
        ("wikki/Task.vocabulary = 'bytes'", "Did you mean 'wiki'"),
        ("wiki/Table.files = 'x'", "'wiki' does not use Table"),
        ("wiki/tokenize.with_eos = True", "'wiki' does not use tokenize"),
        ("Tokens.temperature = 2", "no task or mixture uses Tokens"),
        ("Taks.vocabulary = 'bytes'", "Did you mean 'Task'"),
        ("wiki/Text.file = 'x'", "Did you mean 'files'"),
        ("wiki/Task.source = @Txt()", "Did you mean 'Text'"),
        ("wiki/Task.source = @Text", "source must be a data source"),
        ("new/Task.source = @Text()", "needs a binding for Text.files"),
        ("wiki/Text.files = %FILES", "%FILES has no value"),
        ("wiki/Text.files = ['a'", "not closed"),
        ("import my_taks", "no module 'my_taks'"),
        ("include 'absent.gin'", "Cannot find"),
        ("include 'x.gin'", "includes itself"),
    ],
)
def test_mistakes_are_errors_and_change_nothing(statement, message):
    with pytest.raises(tasks.TaskcacheError, match=message):
        tasks.load(write("x.gin", [*WIKI, statement]))
    assert not seqio.TaskRegistry.names()
    tasks.load(gin_bindings=WIKI)


def test_a_load_that_fails_keeps_the_bindings_of_earlier_ones():
    tasks.load(gin_bindings=WIKI)
    with pytest.raises(tasks.TaskcacheError, match="has no effect"):
        tasks.load(gin_bindings=["wiki/Text.files = 'b.txt'", "wikki/Text.files = 'b.txt'"])
    assert gin.query_parameter("wiki/Text.files") == "a.txt"
    tasks.load()
    assert read("wiki") == ["aa"]


def test_replacing_a_reference_leaves_its_bindings_in_peace():
    tasks.load("configs/demo.gin", ["demo/Mixture.default_rate = 1"])
    assert set(get("demo").shares().values()) == {0.25}


def test_another_programs_bindings_pass():
    write_code(
        "t5x.gin",
        """
        from __gin__ import dynamic_registration
        import __main__ as train_script
        import seqio
        import tasks
        from t5x import utils

        TRAIN_STEPS = %gin.REQUIRED
        VOCABULARY = @tasks.vocabulary()
        tasks.vocabulary.name = 'bytes'
        train_script.train:
          train_dataset_cfg = @train/utils.DatasetConfig()
          total_steps = %TRAIN_STEPS
        train/utils.DatasetConfig.mixture_or_task_name = 'wiki'
        seqio.Evaluator.num_examples = 3
        wiki/tasks.Task.source = @tasks.Text()
        wiki/tasks.Task.vocabulary = %VOCABULARY
        wiki/tasks.Text.files = 'a.txt'
    """,
    )
    tasks.load(
        "t5x.gin", ["infer_eval/DatasetConfig.batch_size = 8", "Trainer.num_microbatches = 2"]
    )
    assert read("wiki") == ["aa"]


def test_bindings_that_another_program_parsed_and_locked():
    gin.parse_config_files_and_bindings([], WIKI)
    tasks.load()
    assert read("wiki") == ["aa"]
    assert gin.config_is_locked()


def test_the_shipped_example_loads():
    tasks.load("configs/squad.gin")
    assert list(get("squad").splits) == ["train", "validation", "test"]


def test_scopes_of_a_family_and_its_member_reach_generators_and_callable_objects():
    write_code(
        "my_family.py",
        """
        import gin, seqio, tasks

        @gin.configurable
        def marks(first="-", second="-"):
            return first + second

        @tasks.provider({"targets": tasks.input_types.text()})
        def lines(settings, file_name):
            yield marks()

        class Step:
            def __call__(self, dataset):
                return dataset.map(lambda example: {"targets": example["targets"] + marks()})

        steps = [Step(), seqio.preprocessors.tokenize]
        tasks.register(tasks.TaskPerFile("f", tasks.Provider(lines, "?.txt"), preprocessors=steps, vocabulary="bytes"))
    """,
    )
    tasks.load(gin_bindings=["f/marks.first = '1'", "f_a/marks.second = '2'"], modules="my_family")
    assert (read("f_a"), read("f_b")) == (["1212"], ["1-1-"])
