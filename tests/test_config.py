import inspect
import json
import math
import subprocess
import sys

import pytest
import yaml
from omegaconf import OmegaConf
from running import cli, write_config
from samples import write

from featstats_pl.base.documents import as_document
from featstats_pl.base.errors import ConfigError
from featstats_pl.base.redaction.secrets import without_secrets
from featstats_pl.config.load import TRAINING_ARGUMENTS, as_yaml, load_config
from featstats_pl.config.schema import TrainerConfig

CAIMAN = """
input_val:
  audio_dataset: &val_dataset
    sample_rate: &rate 16000
    trim_silence: false
  filterbank_features: &features
    {sample_rate: *rate, window_size: 0.02, window_stride: 0.01, n_fft: 512, n_filt: 64, dither: 0.00001}
input_train:
  audio_dataset:
    !!merge <<: *val_dataset
    trim_silence: true
    max_duration: MAX_DURATION
    max_transcript_len: 450
    speed_perturbation: {min_rate: 0.9, max_rate: 1.1, p: 1.0}
  filterbank_features: *features
  spec_augment: {freq_masks: 2, min_freq: 0, max_freq: 20, time_masks: 10, min_time: 0, max_time: 0.03}
rnnt: {in_feats: 240}
"""


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("frontend.n_mel=64", "frontend: unknown key 'n_mel'. Did you mean 'n_mels'"),
        ("dta.seed=1", "Did you mean 'data'"),
        ("data.sources.0.pth=a", "data.sources.0: unknown key 'pth'. Did you mean 'path'"),
        ("trainer.device=2", "Did you mean 'devices'"),
        ("frontend.preset=kalid", "Did you mean 'kaldi'"),
        ("frontend={prest: kaldi}", "Did you mean 'preset'"),
        ("data.num_workers=many", "data.num_workers: .*integer.*'many'"),
        ("data.max_duration=-1", "data.max_duration: should be greater than 0"),
        ("data.max_duration=nan", "data.max_duration"),
        ("frontend.win_length=0.025", "frontend.win_length: should be in samples"),
        ("data.batch={lengths: [a, b], layout: BT}", "data.batch.lengths: should"),
        ("frontend.hop_length=1000", "hop_length <= win_length"),
        ("frontend.model=a", "exactly one of"),
        ("data.max_bad_share=0.1", "needs data.on_error: skip"),
        ("data.class_path=a.B", "Keep one"),
        ("data.sources.3.path=a", "a list of 1"),
        ("data.seed", "key=value"),
    ],
)
def test_a_mistake_is_named(override, words):
    with pytest.raises(ConfigError, match=words):
        load_config(write_config("a", frontend={"preset": "caiman"}), [override])


def test_a_brace_range_without_quotes_gets_the_remedy():
    with pytest.raises(ConfigError, match=r"a.yaml:2: .* Quote a path"):
        load_config(write("a.yaml", "data:\n  sources: [{path: shard-{0..2}.tar}]"))


@pytest.mark.parametrize("text", ["007", "no", "*.tar", "{000..127}.tar", "[ab]*.tar", "1.10", "a=b", "a: b"])
def test_an_override_stays_the_text_that_was_typed(text):
    config = load_config(write_config("a"), [f"output.dir={text}", f"data.sources[0].path={text}"])
    assert config.output.dir == text and config.data.sources[0].path == [text]


def test_a_url_is_not_taken_for_a_local_output_folder():
    with pytest.raises(ConfigError, match=r"output\.dir: .*not a URL") as refused:
        load_config(write_config("a", output={"dir": "s3://user:hunter22@bucket/stats"}))
    assert "hunter22" not in str(refused.value)


def test_an_override_adds_to_a_front_end_given_by_its_name_alone():
    frontend = load_config(write_config("a", frontend="kaldi"), ["frontend.n_mels=40"]).frontend
    assert (frontend.preset, frontend.n_mels) == ("kaldi", 40)


def test_overrides_of_the_users_arguments_get_yaml_types():
    write_config(data={"class_path": "a.B", "batch": {"layout": "BT"}})
    config = load_config("stats.yaml", ["data.init_args.a=1e-5", "data.init_args.b=false", "data.init_args.c=007"])
    assert config.data.init_args == {"a": 1e-5, "b": False, "c": "007"}


def test_a_training_config_with_interpolation_and_a_long_list():
    model = {"folder": "shards", "other": "${hydra:unknown}"}
    paths = ["${model.folder}/0.tar", *(f"{n}.tar" for n in range(12000))]
    config = load_config(
        write_config({"path": paths}, model=model, trainer={"max_epochs": 3, "precision": "bf16-mixed"})
    )
    assert config.data.sources[0].path[:2] == ["shards/0.tar", "0.tar"] and len(config.data.sources[0].path) == 12001


def test_we_know_all_of_trainers_arguments():
    from lightning import Trainer

    assert set(inspect.signature(Trainer).parameters) <= TRAINING_ARGUMENTS | set(TrainerConfig.model_fields)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("data: {seed: 1}\ndata: {seed: 2}", "a.yaml:2: .*'data' is given twice"),
        ("data:\n\tseed: 1", "a.yaml:2: .*spaces, not tabs"),
        ("data: " + "[" * 100, "nested more than"),
        ("a: &a [*a]", "no finished anchor"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)), "aliases expand"),
        ("data: !!python/object/apply:os.mkdir [made]", "constructor"),
        ("", "mapping"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_that_is_ambiguous_or_unbounded_is_refused(text, words):
    with pytest.raises(ConfigError, match=words):
        load_config(write("a.yaml", text))


def test_a_caiman_model_config_gives_the_defaults():
    document = {"from_caiman": write("model.yaml", CAIMAN), "data": {"sources": ["a"]}}
    with pytest.raises(ConfigError, match="placeholder MAX_DURATION"):
        load_config(document)
    config = load_config(document, ["data.max_duration=20", "frontend.n_mels=80"])
    frontend, augment = config.frontend, config.data.augment
    assert (frontend.win_length, frontend.hop_length, frontend.pad_start, frontend.n_mels) == (320, 160, 160, 80)
    assert config.data.filters == {"max_duration": 20, "max_transcript_len": 450} and frontend.dither == 1e-5
    assert (augment.speed.min_rate, augment.trim_silence.threshold_db, augment.spec_augment.max_time) == (
        0.9,
        -60,
        0.03,
    )


def test_the_printed_config_is_resolved_and_loads_again():
    said = (
        cli(
            "fit",
            "frontend.sample_rate=8000",
            "--config",
            write_config("a", frontend={"preset": "kaldi"}),
            "--print-config",
            "data.seed=3",
        )
        .ok()
        .said
    )
    printed = yaml.safe_load(said)
    assert (printed["frontend"]["win_length"], printed["data"]["seed"]) == (200, 3)
    assert (
        load_config(printed).model_dump()
        == load_config("stats.yaml", ["frontend.sample_rate=8000", "data.seed=3"]).model_dump()
    )


def test_bad_usage_gives_status_2():
    cli("fit", "--config", "absent.yaml").failed(2, "absent.yaml")
    cli("fit", "--config", write_config("a"), "output.formats=caiman,wennet").failed(2, "Did you mean 'wenet'")
    assert cli("fit", "--config", write_config("a"), "--part", "4/4").status == 2
    assert cli("export", "out", "--formats", "kaldi", "extra").status == 2


@pytest.mark.parametrize(
    ("module", "absent"), [("cli", "numpy"), ("commands.actions", "torch"), ("passes.fit", "train_hooks")]
)
def test_imports_go_one_way(module, absent):
    code = f"import sys, featstats_pl.{module}; sys.exit('{absent}' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_mask_key_that_caiman_leaves_out_means_no_masks(caplog):
    masks = "freq_masks: 2, min_freq: 0, max_freq: 20, time_masks: 10, min_time: 0, max_time: 0.03"
    write("model.yaml", CAIMAN.replace(masks, "freq_masks: 1, noise_magnitude: 0"))
    document = {"from_caiman": "model.yaml", "data": {"sources": ["a"], "max_duration": 20}}
    found = load_config(document).data.augment.spec_augment
    assert (found.freq_masks, found.max_freq, found.time_masks) == (1, 10, 0) and not caplog.text
    write("model.yaml", CAIMAN.replace(masks, "time_masks: 3, noise_magnitude: 0.5"))
    found = load_config(document).data.augment.spec_augment
    assert (found.freq_masks, found.time_masks, found.max_time) == (0, 3, 10) and "noise_magnitude" in caplog.text


@pytest.mark.parametrize("text", ["plain", "${HOME}/a", "a\\${b}", "a\\\\${b}\\", "${", "${a:${b}} $ {", "???"])
def test_a_config_survives_as_a_document(text):
    given = {"class_path": "a.B", "init_args": {"limit": -math.inf}, "batch": {"layout": "BT"}}
    config = load_config({"data": given, "frontend": "kaldi"})
    config.data.init_args["names"] = [text, {"deep": text}]
    document = json.loads(json.dumps(as_document(config), allow_nan=False))
    again = load_config(document)
    assert again == config and again.model_fields_set == {"data", "frontend"} and "seed" not in document["data"]
    for other in (load_config(config, ["data.seed=1"]), load_config(yaml.safe_load(as_yaml(config)))):
        assert other.data.init_args == config.data.init_args


def test_secrets_are_dropped_and_tokens_are_not():
    secrets = dict.fromkeys(
        ["token", "hf_token", "aws_secret_access_key", "dbPassword", "api_key", "auth", "licenseKey"], "hush"
    )
    others = {"tokens": {"tokenizer": "a.b"}, "pad_token": "<pad>", "key": "audio", "token_list": "a.txt"}
    document = {"init_args": [secrets | others], "path": ["https://me:hush@host/a.tar?signature=hush"]}
    assert without_secrets(document) == {"init_args": [others], "path": ["https://host/a.tar"]}


def test_a_dictconfig_is_resolved_in_the_config_around_it():
    ours = {
        "data": {"sources": ["${root}/a", r"\${b}"], "seed": "${seed}"},
        "output": {"dir": r"\${c}"},
        "frontend": "${preset}",
        "trainer": {"_target_": "lightning.Trainer", "max_epochs": "???", "devices": 2},
        "model": {"size": "${nowhere}"},
    }
    whole = OmegaConf.create({"root": "/data", "seed": 7, "preset": "kaldi", "stats": ours})
    for given in (whole.stats, {key: whole.stats[key] for key in ours}):
        config = load_config(given, ["data.sources.0={path: /other}", "frontend.n_mels=40"])
        assert [source.path for source in config.data.sources] == [["/other"], ["${b}"]]
        assert (config.data.seed, config.output.dir, config.trainer.devices) == (7, "${c}", 2)
    assert load_config(whole.stats).data.sources[0].path == ["/data/a"]
    whole.root = "???"
    with pytest.raises(ConfigError, match=r"stats.data.sources\[0\]: .*root"):
        load_config(whole.stats)
