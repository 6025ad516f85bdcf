"""Which change invalidates which stage. Every stage is taken to give a new output for a new key."""

import pytest

from vrec_platform import fingerprint
from vrec_platform.planning import planned
from vrec_platform.recipe import overridden, read_recipe
from vrec_platform.records import Record

EVALUATION = {"evaluate_valid", "evaluate_test"}
FROM_JOINT = {"joint", "thoughts", *EVALUATION}
FROM_PRETRAIN = {"pretrain", *FROM_JOINT}
FROM_WARMUP = {"warmup", "collect", *FROM_PRETRAIN}
FROM_SASREC = {"sasrec", "groups", *FROM_PRETRAIN}


def keys(*overrides, **prepared):
    pipeline = planned(overridden(read_recipe("quickstart"), overrides))
    for step in pipeline.steps():
        files = {name: name for name in ("items", "train", "valid", "test")} | prepared
        files = files if step.name == "prepare" else {"output": step.key}
        origin = {"name": step.name, "key": step.key, "settings": {}, "inputs": {}, "seconds": 0}
        pipeline.records[step.name] = Record(files=files, report={"categories": 6}, **origin)
    return {name: record.key for name, record in pipeline.records.items()}


def changed(before, after):
    return {name for name in before if before[name] != after[name]}


@pytest.mark.parametrize(
    ("override", "stages"),
    [
        ("name=other", set()),
        ("train={zero_stage: 3, activation_checkpointing: true, threads: 1}", set()),
        ("evaluation.batch_size=7", set()),
        ("evaluation.diagnostics=false", {"evaluate_test"}),
        ("evaluation.cutoffs=[1,10]", EVALUATION),
        ("loss.beta=0.9", FROM_JOINT),
        ("loss.gamma=0", FROM_JOINT),
        ("joint.learning_rate=0.1", FROM_JOINT),
        ("loss.alpha=0.5", FROM_PRETRAIN),
        ("verifier.depth=1", FROM_PRETRAIN),
        ("pretrain.min_positive_share=0.5", {"collect", *FROM_PRETRAIN}),
        ("sasrec.model.width=32", FROM_SASREC),
        ("model.reasoning_steps=2", FROM_WARMUP),
        ("model.softmax=vocabulary", FROM_WARMUP),
        ("model.prompt.cue=!", {"tokens", *FROM_WARMUP}),
        ("seed=1", FROM_SASREC | FROM_WARMUP),
        ("train.precision=bf16", FROM_SASREC | FROM_WARMUP),
        ("train.workers=2", FROM_SASREC | FROM_WARMUP),  # each worker draws its own dropout
        ("data.history_length=3", {"prepare"}),  # the later stages depend on its rows, not on its settings
    ],
)
def test_a_setting(override, stages):
    assert changed(keys(), keys(override)) == stages


def test_without_dropout_the_number_of_workers_does_not_count():
    plain = ("model.dropout=0", "sasrec.model.dropout=0")
    assert keys(*plain) == keys(*plain, "train.workers=2", "train.micro_batch_size=3")


def test_only_the_test_evaluation_depends_on_the_test_rows():
    assert changed(keys(), keys(test="other")) == {"evaluate_test"}
    assert changed(keys(), keys(train="other")) == FROM_SASREC | FROM_WARMUP
    assert changed(keys(), keys(items="other")) == keys().keys() - {"prepare"}


def test_a_data_file_counts_by_its_contents_and_not_its_place(tmp_path):
    def key(folder, last_time):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "items.csv").write_text("item,title\na,A\n")
        (tmp_path / folder / "log.csv").write_text(f"user,item,time\nu,a,1\nu,a,{last_time}\n")
        return keys(f"data.path={tmp_path / folder}/log.csv", f"data.items={tmp_path / folder}/items.csv")[
            "prepare"
        ]

    assert key("here", 2) == key("there", 2) != key("here", 3)


@pytest.fixture
def edit(monkeypatch):
    def append(file, text):
        monkeypatch.setitem(fingerprint.sources(), file, fingerprint.sources()[file] + text)
        monkeypatch.setattr("vrec_platform.planning.require_unchanged_sources", lambda: None)
        fingerprint._parsed.cache_clear()

    yield append
    fingerprint._parsed.cache_clear()


@pytest.mark.parametrize(
    ("file", "text", "stages"),
    [
        ("vrec/model/losses.py", '\n# A comment.\n"""A docstring."""\n', set()),
        ("vrec/model/losses.py", "\nEDIT = 1\n", {"tokens", *FROM_WARMUP}),
        ("vrec/methods/vrec/groups.py", "\nEDIT = 1\n", {"groups", *FROM_PRETRAIN}),
        ("vrec/inference.py", "\nEDIT = 1\n", FROM_SASREC | FROM_WARMUP),
        ("vrec/evaluation/significance.py", "\nEDIT = 1\n", EVALUATION),
        ("vrec_platform/report/canvas.py", "\nEDIT = 1\n", {"thoughts"}),
        ("vrec/data/examples.py", "\nEDIT = 1\n", {"prepare"}),
        ("vrec_platform/train/batches.py", "\nEDIT = 1\n", FROM_SASREC | FROM_WARMUP),
        ("vrec/methods/transitions.py", "\nEDIT = 1\n", set()),
        ("vrec_platform/cli.py", "\nEDIT = 1\n", set()),
    ],
)
def test_an_edit_of_the_code(edit, file, text, stages):
    before = keys()
    edit(file, text)
    assert changed(before, keys()) == stages


def test_a_library_upgrade(edit, monkeypatch):
    before, version = keys(), fingerprint.version
    monkeypatch.setattr(fingerprint, "version", lambda name: "99" if name == "deepspeed" else version(name))
    edit("vrec_platform/cli.py", "")
    assert changed(before, keys()) == FROM_SASREC | FROM_WARMUP
