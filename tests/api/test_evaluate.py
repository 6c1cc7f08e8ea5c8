"""``mlx_lm.evaluate`` under ``install`` and ``run``, with the real lm_eval."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import mlx_cache
from mlx_cache.bench.score import make_questions
from mlx_cache.cli import main
from tests.support import ROOT, save_model, tokenizer

pytest.importorskip("lm_eval")
from mlx_lm import evaluate

QUESTIONS = make_questions(tokenizer(), 3, 1)[1]
ASKED = [SimpleNamespace(args=(q.prompt[-200:], c)) for q in QUESTIONS[:1] for c in q.choices[:2]]
# lm-eval would otherwise read its thousands of task files first.
ONLY_LOCAL_TASKS = """
from functools import partialmethod
from lm_eval.tasks import TaskManager
TaskManager.__init__ = partialmethod(TaskManager.__init__, include_defaults=False)
"""
TASK = """
task: places
dataset_path: json
dataset_kwargs: {data_files: {train: rows.jsonl, test: rows.jsonl}}
output_type: multiple_choice
test_split: test
fewshot_split: train
fewshot_config: {sampler: first_n}
doc_to_text: prompt
doc_to_choice: choices
doc_to_target: answer
metric_list: [{metric: acc}, {metric: brier_score, higher_is_better: false}]
"""


def harness(name, folder):
    return evaluate.MLXLM(str(save_model(name, folder)), use_chat_template=False)


def assert_same(ours, theirs):
    np.testing.assert_allclose(np.array(ours, float), np.array(theirs, float), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_next", "plamo3"])
def test_the_scores_are_stocks_and_the_hook_comes_off(name, tmp_path):
    subject, methods = harness(name, tmp_path), dict(vars(evaluate.MLXLM))
    expected = subject.loglikelihood(ASKED)
    with mlx_cache.install() as cache:
        for _ in range(2):
            assert_same(subject.loglikelihood(ASKED), expected)
    if name == "plamo3":
        assert cache.last_reuse.reason.startswith("bypassed: past token")
    else:
        assert cache.last_reuse.cached_tokens == 199
    assert dict(vars(evaluate.MLXLM)) == methods


def test_a_hybrid_prefills_the_shared_examples_once(tmp_path):
    subject, examples = harness("qwen3_next", tmp_path), QUESTIONS[0].prompt[:400]
    asked = [SimpleNamespace(args=(examples + letter * 40, "!")) for letter in "abcde"]
    with mlx_cache.install() as cache:
        subject.loglikelihood(asked)
    counts = cache.stats()
    assert counts["prompt_tokens"] == 5 * 440
    assert counts["prompt_tokens"] - counts["cached_tokens"] <= 1.2 * (400 + 5 * 40)


def test_another_mlx_lm_evaluates_without_the_cache(tmp_path, monkeypatch):
    subject, stock = harness("llama", tmp_path), evaluate.MLXLM._process_prompt
    expected = subject.loglikelihood(ASKED)
    monkeypatch.setattr(evaluate.MLXLM, "_process_prompt", lambda self, ids: stock(self, ids))
    with pytest.warns(UserWarning, match="needs MLXLM._process_prompt"):
        cache = mlx_cache.install()
    with cache:
        assert subject.loglikelihood(ASKED) == expected
    assert cache.stats()["requests"] == 0


@pytest.mark.full
def test_run_caches_the_command_and_gives_stocks_results(tmp_path):
    model = save_model("qwen3_next", tmp_path / "model")
    rows = [q._asdict() | {"prompt": q.prompt.rpartition("\n\n")[2]} for q in QUESTIONS]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "places.yaml").write_text(TASK)
    words = ["--model", model.name, "--tasks", "places.yaml"]
    words += ["--num-shots", "1", "--no-apply-chat-template"]
    (tmp_path / "sitecustomize.py").write_text(ONLY_LOCAL_TASKS)
    paths = os.pathsep.join([str(tmp_path), str(ROOT)])
    env = os.environ | {"PYTHONPATH": paths, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    results = []
    for front in ("mlx_lm evaluate", "mlx_cache run --cache-dir cache -m mlx_lm.evaluate"):
        command = [sys.executable, "-m", *front.split(), *words]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
        results.append(json.loads(done.stdout.partition("Results:")[2]))
    theirs, ours = results
    assert ours["acc,none"] == theirs["acc,none"]
    assert ours["brier_score,none"] == pytest.approx(theirs["brier_score,none"], abs=1e-4)
    assert re.search(r"mlx-cache: reused [1-9]\d+ of .* in 3 requests\n$", done.stderr)


@pytest.mark.full
def test_the_benchmark_runs(tmp_path):
    words = ["--tiny", "llama", "--questions", "2", "--prefix-tokens", "1"]
    words += ["--json", str(tmp_path / "out.json")]
    assert main(["bench", "score", *words]) == 0
    [race] = json.loads((tmp_path / "out.json").read_text())["tables"]
    assert [row["same scores"] for row in race["rows"]] == [True, True]
