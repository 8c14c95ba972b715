"""The manual stays in step with the code, and its examples run."""

import ast
import doctest
import re
import shlex
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import yaml
from running import ROOT, Running, cli, start_python, stats

import featstats_pl
import train_hooks
from featstats_pl.base import limits
from featstats_pl.config import augment, schema
from featstats_pl.config.frontend import FORMS
from featstats_pl.config.inherited import INHERITED
from featstats_pl.config.load import load_config
from featstats_pl.config.presets import PRESETS
from featstats_pl.output.formats.table import FORMATS
from featstats_pl.sources.kinds import SOURCES

PAGES = {path.name: path for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]}
SECTIONS = {
    "data": schema.DataConfig,
    "data.augment": augment.Augment,
    "stats": schema.StatsConfig,
    "output": schema.OutputConfig,
    "dump": schema.DumpConfig,
    "trainer": schema.TrainerConfig,
}
INLINE = {
    "data.augment.speed": augment.Speed,
    "data.augment.trim_silence": augment.TrimSilence,
    "data.augment.noise": augment.Noise,
    "data.augment.reverb": augment.Reverb,
    "data.augment.crop": augment.Crop,
    "data.augment.spec_augment": augment.SpecAugmentConfig,
    "data.batch": schema.BatchConfig,
    "stats.tokens": schema.TokensConfig,
    "kmeans": schema.KMeansConfig,
}


def rows(page, after=""):
    """A table's rows, by the name in their first cell."""
    found = re.findall(r"^\| `([^`]+)`[^|]*\|(.*)\|$", PAGES[page].read_text().split(after or "\0")[-1], re.MULTILINE)
    return {name: [cell.strip() for cell in rest.split("|")] for name, rest in found}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def test_the_config_reference_has_every_key_with_its_default():
    with_keys = [page for page, path in PAGES.items() if "## Keys" in path.read_text()]
    documented = {key: cells for page in with_keys for key, cells in rows(page, "## Keys").items()}
    fields = {f"{name}.{key}": field for name, model in SECTIONS.items() for key, field in model.model_fields.items()}
    assert set(documented) == {*fields, *INHERITED, "frontend", "centroids", "kmeans"} - set(SECTIONS)
    for key in documented.keys() & fields.keys():
        default = None if fields[key].default_factory else fields[key].default
        assert yaml.safe_load(documented[key][0].strip("`")) == (None if default == "" else default), key
    for key, model in INLINE.items():
        named = {
            name: float(value) if value else None
            for name, value in re.findall(r"`(\w+)` ?(-?[\d.]*\d)?", documented[key][1])
        }
        assert named == {n: None if f.is_required() else f.default for n, f in model.model_fields.items()}, key


def test_every_source_preset_option_format_and_limit_is_documented():
    options = {name: set(re.findall(r"`(\w+)`", cells[1])) for name, cells in rows("sources.md", "| Labels |").items()}
    assert options == {name: set(kind.options) for name, kind in SOURCES.items()}
    assert set(rows("formats.md")) == set(FORMATS) and set(PRESETS) <= set(rows("frontends.md"))
    for option in {option for form in FORMS.values() for option in form.model_fields}:
        assert re.search(rf"\b{option}\b", PAGES["frontends.md"].read_text()), option
    for name in (
        "LINE_CHARACTERS",
        "DECODED_HOURS",
        "BRACE_EXPANSION",
        "YAML_DEPTH",
        "YAML_ALIAS_NODES",
        "FEATURE_WIDTH",
    ):
        assert f"| {getattr(limits, name):,} " in PAGES["install.md"].read_text(), name


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere_and_configs_load(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
    for block in blocks(page, "yaml"):
        load_config(yaml.safe_load(block))


@pytest.fixture
def checkout():
    Path("examples").mkdir()
    for name in ("configs", "examples/speech", "examples/make_inputs.py"):
        Path(name).symlink_to(ROOT / name)


def run_commands(page):
    for line in "".join(blocks(page, "bash")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        (start_python(*arguments).wait() if program == "python" else cli(*arguments)).ok()


def run_code(page):
    """A page's blocks follow on from one another."""
    exec("\n".join(blocks(page, "python")), {"__name__": "example"})


@pytest.mark.parametrize("page", ["config.md", "result.md", "clusters.md"])
def test_the_commands_run(checkout, page):
    run_commands(page)
    assert 18 in [stats(path.parent)["utterances"] for path in Path("stats").rglob("stats.json")]


TESTED_APART = ("README.md", "tokens.md")  # their code needs what their commands write


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in TESTED_APART])
def test_the_python_runs(checkout, page):
    cli("fit", "--config", "configs/stats.yaml", "output.report=false").ok()
    keys = re.findall(r"^\|[^|]*", PAGES["result.md"].read_text().split("## stats.json")[1], re.M)
    assert set(stats("stats")) == set(re.findall(r"`(\w+)`", "".join(keys)))
    Running(run_code, [page]).wait().ok()


def test_the_bundled_configs_run(checkout):
    start_python("examples/make_inputs.py").wait().ok()
    for config in ("latents", "torchaudio_rnnt", "tokens", "dump"):
        command = ["dump", "--preset", "kaldi"] if config == "dump" else ["fit"]  # its own model is a download
        cli(*command, "--config", f"configs/{config}.yaml", f"output.dir={config}", "output.report=false").ok()
        assert stats(config)["utterances"] == 18


def test_the_readme_takes_a_folder_to_statistics_a_model_and_tokens(checkout):
    run_commands("README.md")
    assert (stats("stats")["utterances"], stats("stats")["filtered"]) == (32, 4)
    assert len(Path("stats/findings/clipping.txt").read_text().split()) == 4
    assert len(Path("tokens/0_1.km").read_text().splitlines()) == 36
    Running(run_code, ["README.md"]).wait().ok()


def run_examples():
    runner = doctest.DocTestRunner(verbose=False)
    for package in (featstats_pl, train_hooks):
        for name in package.__all__:
            examples = doctest.DocTestParser().get_doctest(getattr(package, name).__doc__, {}, name, None, None)
            failed, tried = runner.run(examples)
            assert tried and not failed, name


def test_every_public_name_has_an_example_that_runs(checkout):
    cli("fit", "--config", "configs/stats.yaml", "output.report=false").ok()
    Running(run_examples, []).wait().ok()


SOURCE = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for package in ("featstats_pl", "train_hooks")
    for path in ROOT.glob(f"{package}/**/*.py")
}


def imports_of(module):
    """Of ours, also under TYPE_CHECKING and in functions."""
    statements = [
        node for node in ast.walk(SOURCE[module]) if isinstance(node, ast.ImportFrom) and node.module in SOURCE
    ]
    names = [(f"{node.module}.{alias.name}", node.module) for node in statements for alias in node.names]
    return {name if name in SOURCE else home for name, home in names}


def test_no_files_import_one_another():
    assert len(list(TopologicalSorter({module: imports_of(module) for module in SOURCE}).static_order())) == len(SOURCE)


def test_each_package_imports_only_those_listed_above_it():
    order = [name.rstrip("/") for name in rows("architecture.md", "## The packages") if name.endswith("/")]
    assert set(order) == {path.parent.name for path in ROOT.glob("featstats_pl/*/__init__.py")}
    for place, package in enumerate(order):
        allowed = tuple(f"featstats_pl.{one}." for one in [*order[: place + 1], "migrations"])
        for module in (name for name in SOURCE if name.startswith(f"featstats_pl.{package}.")):
            assert all(f"{name}.".startswith(allowed) for name in imports_of(module)), module


def test_migrations_are_loaded_only_on_meeting_old_data():
    for module, tree in SOURCE.items():
        at_the_top = [node.module for node in tree.body if isinstance(node, ast.ImportFrom)]
        assert "migrations" in module or not any("migrations" in name for name in at_the_top), module


def test_a_class_name_means_one_thing():
    classes = [node for tree in SOURCE.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in Counter(node.name.lstrip("_") for node in classes).items() if count > 1] == []


def test_the_architecture_names_files_that_exist():
    named = re.findall(r"`([\w/]+/\w+\.py)`", PAGES["architecture.md"].read_text())
    assert (
        named
        and [name for name in named if not (ROOT / name).exists() and not (ROOT / "featstats_pl" / name).exists()] == []
    )
