"""Runs the examples of a page of the manual, in order, in the working folder.

A `python` block that starts with a file's name is written to that file, and the others are run. The
`gin` blocks are cached. On a page with files, so are the commands of `sh` blocks. Each `text` block
must be among what was printed.
"""

import contextlib
import io
import itertools
import json
import re
import runpy

from tests import helpers
from tests.helpers import prose, write

# Its workers are forked, since importing the libraries in each would take minutes in all.
_TORCHRUN = """
import gc
gc.disable()
import json, os, socket, sys, torch.distributed.run, transformers, tasks, tasks.batching.kernels
transformers.LlamaForCausalLM
compute_loss = transformers.Trainer.compute_loss

def noting_labels(self, model, inputs, *args, **kwargs):
    with open("labels" + os.environ["RANK"], "a") as file:
        print(json.dumps(inputs["labels"][inputs["labels"] >= 0].tolist()), file=file)
    loss = compute_loss(self, model, inputs, *args, **kwargs)
    assert loss.isfinite() and not self.model.config.use_cache
    return loss

transformers.Trainer.compute_loss = noting_labels
sys.stdout.reconfigure(line_buffering=True)
sys.path.append(sys.argv[1] + "/examples")
for _, processes, script, *arguments in [command.split() for command in sys.argv[2:]]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    launch = [processes, "--start-method=fork", "--run-path", *address]
    torch.distributed.run.main([*launch, f"{sys.argv[1]}/{script}", *arguments])
"""


def write_files():
    """Those that pages take for given."""
    for index, language in enumerate(("en", "de", "pt-BR")):
        write(f"languages/{language}.txt", prose(1500)[index :: index + 1])
    write("questions.csv", ["question,answer", "why,because"])
    write("news.jsonl", [json.dumps({"body": {"text": line}}) for line in prose(100)])
    pages = [{"text": line, "score": n % 10 / 10} for n, line in enumerate(prose(90) * 2)]
    write("web.jsonl", list(map(json.dumps, pages)))
    write("my_filters.py", ["def is_long(example, least): return len(example['targets']) >= least"])
    step = 'def add_prefix(example, prefix): return {"targets": prefix + example["targets"]}'
    write("my_steps.py", ["import seqio", "@seqio.map_over_dataset", step])


def run(page, tool):
    """Returns what was printed."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    by_language = {kind: [code for each, code in blocks if each == kind] for kind, _ in blocks}
    printed, script = "", []
    if statements := by_language.get("gin"):
        assert (
            "built" in tool(f"--gin_file={write('my.gin', statements)}", "--enable_char_counts").out
        )
        helpers.forget_definitions()
    for code in by_language.get("python", ()):
        name = re.match(r"# (\w+\.py)\n", code)
        write(name[1], code) if name else script.append(code)
    has_files = script != by_language.get("python", [])
    commands = "".join(by_language.get("sh", ())).splitlines() if has_files else []
    for is_torchrun, some in itertools.groupby(commands, lambda line: line.startswith("torchrun")):
        if is_torchrun:
            environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            printed += helpers.python("-c", _TORCHRUN, str(helpers.ROOT), *some, env=environment)[0]
        for program, *arguments in map(str.split, some):
            if arguments[:2] == ["-m", "cache_tool"]:
                printed += tool(*arguments[2:]).out
            elif program == "python":
                runpy.run_path(*arguments)
    if page.name == "README.md":  # In a process of its own, which ends with its loader open.
        out, err = helpers.python(write("page.py", script))
        assert "Traceback" not in err
    else:
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            runpy.run_path(write("page.py", script))
        out = stream.getvalue()
    for shown in by_language.get("text", ()):
        assert shown in printed + out
    return printed + out
