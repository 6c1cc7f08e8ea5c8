import os
import subprocess
import sys

import mlx_lm
import pytest

from mlx_cache.cli import main
from tests.support import ROOT, save_model

pytestmark = pytest.mark.usefixtures("children_without_torch")

QUESTION = "Which pier did the boats leave from?"
PLAIN = """
import atexit, sys, sibling
assert not {"mlx", "mlx_lm", "transformers"} & set(sys.modules)
atexit.register(print, "last", file=sys.stderr)
print(__name__, __file__, sys.argv, sys.path[0])
sys.exit(3) if sys.argv[1:] else 1 / 0
"""
FRAMEWORKS = f"""
import sys
from langchain_community.llms.mlx_pipeline import MLXPipeline
from smolagents import MLXModel

asked = [{{"role": "user", "content": [{{"type": "text", "text": {QUESTION!r}}}]}}]
print(ascii(MLXModel(sys.argv[1], max_tokens=6)(asked).content))
pipeline = MLXPipeline.from_model_id(sys.argv[1], pipeline_kwargs={{"max_tokens": 6}})
print(ascii(pipeline.invoke({QUESTION!r})))
"""


@pytest.fixture
def python(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), os.pathsep)
    monkeypatch.setenv("MLX_CACHE_DIR", str(tmp_path / "cache"))

    def run(*words):
        command = [sys.executable, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)

    return run


@pytest.mark.parametrize(
    "words",
    [
        ["app/program.py", "-m", "x", "--", "--help", "--cache-dir", "--re", "a b"],
        ["-m", "program", "-h", "--", "--remote"],
        ["app/program.py"],
    ],
)
def test_a_program_keeps_its_arguments_output_and_exit_code(words, python, tmp_path):
    folder = tmp_path if words[0] == "-m" else tmp_path / "app"
    folder.mkdir(exist_ok=True)
    (folder / "program.py").write_text(PLAIN)
    (folder / "sibling.py").touch()
    theirs, ours = python(*words), python("-m", "mlx_cache", "run", "--disk-limit", "1GB", *words)
    assert theirs.stdout.startswith("__main__")
    assert (ours.returncode, ours.stdout) == (theirs.returncode, theirs.stdout)
    last_line = "mlx-cache: nothing was cached: this process imported neither mlx-lm nor mlx-vlm\n"
    assert ours.stderr == theirs.stderr + last_line


def test_the_word_python_may_stand_before_the_program(python, tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text("import sys; print(sys.argv[1:])")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), os.pathsep)
    for words in (["python", "program.py"], ["python3", "-m", "program"]):
        assert python("-m", "mlx_cache", "run", *words, "-m").stdout == "['-m']\n"
    (tmp_path / "python").touch(0o700)
    refused = python("-m", "mlx_cache", "run", "./python", "program.py")
    assert (refused.returncode, "run uses its own Python" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        ("mlx_lm", "this process did not call mlx-lm's generating functions"),
        ("mlx_vlm", "this process did not call mlx-vlm's generate"),
        ("mlx_vlm.server", "mlx_vlm.server runs batches of its own"),
        ("mlx_cache.api.cache_engine", "no call went through run's cache"),
    ],
)
def test_a_program_that_never_reaches_the_cache_is_told_why(module, cause, python, tmp_path):
    (tmp_path / "program.py").write_text(f"import sys; sys.modules[{module!r}] = sys")
    done = python("-m", "mlx_cache", "run", "program.py")
    assert done.stderr.startswith(f"mlx-cache: nothing was cached: {cause}")


@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("sys.exit(2)", "the program ended before"),
        ("1 / 0", "the program ended before"),
        ("sys.modules['mlx_lm.evaluate'] = sys", "no task scored choices"),
    ],
)
def test_the_last_line_does_not_blame_a_loop_that_never_ran(ending, cause, python, tmp_path):
    (tmp_path / "program.py").write_text(f"import sys; sys.modules['mlx_lm'] = sys; {ending}")
    assert f"nothing was cached: {cause}" in python("-m", "mlx_cache", "run", "program.py").stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["absent.py"], "cannot read absent.py"),
        (["-m", "absent.module"], "no module named 'absent.module'"),
        (["--memory-limit", "lots", "absent.py"], "--memory-limit"),
        ([sys.executable, "-u", "absent.py"], "not Python's option -u"),
    ],
)
def test_a_mistake_is_named(words, cause, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert main(["run", *words]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.full
def test_smolagents_and_langchain_give_mlx_lms_text_and_hit_in_the_second_process(python, tmp_path):
    for framework in ("smolagents", "langchain_community"):
        pytest.importorskip(framework)
    name = save_model("qwen3_next", tmp_path / "model")
    model, tokenizer = mlx_lm.load(str(name))
    asked = [{"role": "user", "content": QUESTION}]
    prompts = [tokenizer.apply_chat_template(asked, add_generation_prompt=True)]
    prompts.append(tokenizer.encode(QUESTION))
    texts = [ascii(mlx_lm.generate(model, tokenizer, prompt, max_tokens=6)) for prompt in prompts]
    (tmp_path / "agents.py").write_text(FRAMEWORKS)
    total = sum(map(len, prompts))
    for cached in (0, total - 2):
        done = python("-m", "mlx_cache", "run", "agents.py", name)
        assert done.stdout.splitlines() == texts, done.stderr
        summary = f"mlx-cache: reused {cached} of {total} prompt tokens in 2 requests"
        assert done.stderr.splitlines()[-1].startswith(summary)


@pytest.mark.slow
def test_mlx_lms_own_command_is_cached_and_a_relative_folder_stays_put(python, tmp_path):
    words = ["--model", save_model("llama", tmp_path / "model"), "--prompt", "Hi", "-m", 2]
    (tmp_path / "app").mkdir()
    source = "import os\nfrom mlx_lm.generate import main\nos.chdir('app')\nmain()"
    (tmp_path / "app/__main__.py").write_text(source)
    for program, cached in [(["app"], 0), (["-m", "mlx_lm.generate"], 20)]:
        done = python("-m", "mlx_cache", "run", "--cache-dir", "relative", *program, *words)
        assert f"reused {cached} of 21 prompt tokens" in done.stderr
