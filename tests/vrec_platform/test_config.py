"""Recipes, overrides, and the mistakes that are refused before any work."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrec.errors import VrecError
from vrec_platform.config import Config
from vrec_platform.overrides import flattened, format_value, nested, parse_value
from vrec_platform.planning import planned
from vrec_platform.recipe import PACKAGED, overridden, read_recipe


def config(recipe, *overrides):
    return Config.from_values(overridden(read_recipe(recipe), overrides))


@pytest.mark.parametrize("file", sorted(PACKAGED.rglob("*.yaml")), ids=lambda file: file.stem)
def test_every_recipe_is_valid_and_survives_being_saved(file):
    original = config(file, "data.path=somewhere")
    saved = {key: format_value(value) for key, value in flattened(original.values()).items()}
    assert (
        Config.from_values(nested({key: parse_value(key, text) for key, text in saved.items()})) == original
    )


@given(
    st.text(st.characters(exclude_categories=["Cs"]))
    | st.sampled_from(["null", "[a", '"b"\n', "{title}\x85"])
)
def test_any_text_survives_being_saved(text):
    assert parse_value("key", format_value(text)) == text


def test_each_setting_reads_its_own_value(tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "extends: vrec\nname: 007\nexperiment: no\nwarmup.learning_rate: 1e-3\n"
    )
    loaded = config(
        tmp_path / "recipe.yaml", "data.path=2024: #1", "verifier.aspects=[title]", "verifier.router=false"
    )
    assert (loaded.run.name, loaded.run.experiment, loaded.run.data.path) == ("007", "no", "2024: #1")
    assert (loaded.method.warmup.learning_rate, loaded.method.verifier.router) == (0.001, False)
    assert [aspect.source for aspect in loaded.method.verifier.aspects] == ["title"]


def test_a_preset_overrides_the_recipe_and_yields_to_overrides():
    method = config("quickstart", "loss.beta=0.1", "preset=released").method
    assert (method.model.softmax, method.loss.gamma, method.loss.beta) == ("vocabulary", 1, 0.1)


def test_the_vocabulary_softmax_is_for_the_papers_recipes_and_for_generating_codes():
    for file in PACKAGED.rglob("*.yaml"):
        if softmax := flattened(config(file, "data.path=somewhere").values()).get("model.softmax"):
            as_published = file.parent.name == "paper" or file.stem in ("tiger", "letter")
            assert softmax == ("vocabulary" if as_published else "catalogue"), file


def test_a_pretrained_backbone_brings_its_own_prompt():
    assert config("quickstart").method.model.prompt.instruction == ""
    assert "Instruction" in config("quickstart", "model.backbone=some/model").method.model.prompt.instruction


@pytest.mark.parametrize(
    ("override", "message"),
    [
        (
            "model.reasoning_step=2",
            r"model\.reasoning_step is not a setting\. Did you mean model\.reasoning_steps",
        ),
        ("modle.softmax=catalogue", r"modle\.softmax is not a setting\. Did you mean model\.softmax"),
        ("beta=1", r"Did you mean loss\.beta"),
        (
            "model.reasoning_steps=-1",
            r"model\.reasoning_steps cannot be '-1': it must be greater than or equal to 0",
        ),
        ("model.softmax=full", "'vocabulary' or 'catalogue'"),
        ("joint.learning_rate=nan", r"joint\.learning_rate cannot be 'nan'"),
        ("model=4", "model is a section"),
        ("evaluation.cutoffs=[5,20]", r"Set decoding\.beams=20"),
        ("evaluation.cutoffs=[5", "not valid YAML"),
        ("decoding.length_penalty=1", "must be 0 when"),
        ("data.path=missing.csv", r"data\.path: missing\.csv does not exist"),
        ("model.backbone=./missing", r"model\.backbone"),
        ("train={device: cuda, workers: 999}", r"train\.workers: 999 workers need as many GPUs"),
        ("method=vrek", "Choose one of: .*vrec"),
        ("preset=best", "This method has: released"),
        ("seed", "Write key=value"),
    ],
)
def test_a_mistake_names_the_setting_and_the_remedy(override, message):
    with pytest.raises(VrecError, match=message):
        planned(overridden(read_recipe("quickstart"), [override]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: vrec\nseed: 1\nseed: 2\n", "(?s)seed is set twice.*line 3"),
        ("method: [vrec\n", "line 2"),
        ("- vrec\n", "key: value"),
        ("extends: recipe.yaml\n", "extends itself"),
        ("method: vrec\n", r"data\.path is not set"),
    ],
)
def test_a_bad_recipe_is_explained(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(VrecError, match=message):
        config(tmp_path / "recipe.yaml")
