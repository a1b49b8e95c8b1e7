"""The tool's commands and flags."""

from absl import flags

COMMANDS = {
    "build": "cache the tasks that are not cached or have changed (the default)",
    "clean": "list the builds that these definitions have replaced, or --delete them",
    "list": "show tasks, mixtures and their builds",
    "preview": "show a few examples as text, tokens and ids, without building",
    "report": "show what a mixture will deliver",
    "verify": "check every checksum and count of the caches",
}


def define() -> flags.FlagValues:
    """Flags of our own, since seqio's tool defines the same names among absl's global ones."""
    values = flags.FlagValues()
    values.set_gnu_getopt()

    def add(define: object, name: str, default: object, text: str, **more: object) -> None:
        define(name, default, text, flag_values=values, **more)  # type: ignore[operator]

    add(flags.DEFINE_list, "tasks", [], "Names or regexes of tasks or mixtures. By default, all.")
    add(
        flags.DEFINE_list,
        "excluded_tasks",
        [],
        "Names or regexes of tasks, or names of mixtures, to leave out.",
    )
    add(
        flags.DEFINE_multi_string,
        "gin_file",
        [],
        "A gin file of definitions. With none and no module, the demo.",
    )
    add(flags.DEFINE_multi_string, "gin_bindings", [], "A gin statement, applied after the files.")
    add(flags.DEFINE_list, "gin_search_paths", [], "More folders in which to look for gin files.")
    add(
        flags.DEFINE_multi_string,
        "module_import",
        [],
        "A module, or a .py file, that registers tasks.",
    )
    add(
        flags.DEFINE_string,
        "output_cache_dir",
        None,
        "Where to write. By default $TASKCACHE_DIR or ~/.cache/taskcache.",
    )
    add(
        flags.DEFINE_list,
        "tasks_additional_cache_dirs",
        [],
        "More folders whose caches count as done.",
    )
    add(
        flags.DEFINE_bool,
        "ignore_other_caches",
        False,
        "Write to the output folder even if another has the task.",
    )
    add(
        flags.DEFINE_bool,
        "overwrite",
        False,
        "Build anew in the output folder, changed or not.",
    )
    add(
        flags.DEFINE_bool,
        "allow_missing_files",
        False,
        "Build without source files that the latest build had.",
    )
    add(
        flags.DEFINE_bool,
        "seqio_view",
        True,
        "Keep files that stock seqio reads. In a bucket, --noseqio_view halves the storage.",
    )
    add(flags.DEFINE_bool, "delete", False, "clean: delete the replaced builds.")
    add(
        flags.DEFINE_integer,
        "min_shards",
        0,
        "The fewest shards for a split. 0: by the data's size.",
    )
    add(
        flags.DEFINE_integer,
        "max_shards",
        0,
        "The most shards for a split; it wins over --min_shards. 0: no limit.",
    )
    add(
        flags.DEFINE_integer,
        "base_seed",
        None,
        "Seeds the shuffle and the random steps. A new cache gets 0 by default.",
    )
    add(flags.DEFINE_string, "tfds_data_dir", None, "Overrides the folder of every TFDS source.")
    add(
        flags.DEFINE_bool,
        "enable_char_counts",
        False,
        "Count characters too, also in caches that exist.",
    )
    add(
        flags.DEFINE_integer,
        "workers",
        None,
        "How many cores to use. By default, all that memory allows.",
        lower_bound=1,
    )
    add(
        flags.DEFINE_list,
        "pipeline_options",
        [],
        "Apache Beam's options. If given, the build runs on Beam.",
    )
    add(
        flags.DEFINE_string,
        "split",
        None,
        "preview, report: the split. By default 'train', or else the first.",
    )
    add(
        flags.DEFINE_list,
        "sequence_length",
        [],
        "preview, report: as inputs=512,targets=128, or one number for all.",
    )
    add(
        flags.DEFINE_integer,
        "examples",
        3,
        "preview: how many examples of each task.",
        lower_bound=1,
    )
    add(
        flags.DEFINE_float,
        "budget",
        None,
        "report: how many tokens training will take, as 1e9.",
        lower_bound=1,
    )
    add(flags.DEFINE_bool, "json", False, "report: print JSON.")
    add(flags.DEFINE_string, "html", None, "report: also write this self-contained page.")
    return values


def usage(values: flags.FlagValues) -> str:
    """The text of `--help`."""
    commands = "\n".join(f"  {name:<9}{text}" for name, text in COMMANDS.items())
    listed = "\n".join(
        f"  --{name}\n      {' '.join(values[name].help.replace('.;', ';').split())}"
        for name in values
    )
    return (
        "Caches tasks in seqio's format.\n\nUsage: python -m cache_tool [COMMAND]"
        f" [FLAGS]\n\n{commands}\n\n{listed}"
    )
