"""Only what is known to be harmless is recorded, of URLs, commands and arguments."""

import json
import logging
import time
from pathlib import Path

import pytest
from running import cli, fit, skipped, stats, write_config
from samples import write

from featstats_pl import FeatstatsError
from featstats_pl.base.redaction.secrets import redact, redact_message, without_secrets
from featstats_pl.config.load import load_config

URLS = [
    "http://bob:HUNTER2@host/a.tar",
    "http://HUNTER2@host/a.tar",
    "s3://KEY:ab/HUNTER2@bucket/a.tar",
    "http://bob:it's@a/#HUNTER2@host/a.tar",
    "http://bob:two HUNTER2@host/a.tar",
    "http://host/it's.tar?sig=HUNTER2",
    "http://host/a.tar?name=UTF-8''a&unheard_of=HUNTER2",
    "http://host/my file.tar?name=a b&k=HUNTER2",
    "http://bob:x@host/a.tar?by=a@b&k=HUNTER2",
    "http://host/a.tar?HUNTER2",
    "http://host/a.tar#HUNTER2",
    "http://proxy/http://bob:HUNTER2@host/a.tar",
]
COMMANDS = [
    "pipe:curl -u bob:HUNTER2 http://host/a.tar",
    "pipe:curl -ubob:HUNTER2 $URL",
    "pipe:curl --cookie 'id=HUNTER2' -b HUNTER2 -H \"X-Unheard-Of: HUNTER2\" 'http://host/a.tar?k=HUNTER2'",
    "pipe:curl http://host/a.tar?a=1&k=HUNTER2",
    "KEY=HUNTER2 fetch --key=HUNTER2 a.wav |",
    "sshpass -p HUNTER2 ssh host cat a.wav | sox - -t wav - |",
    "echo HUNTER2 | decrypt it's HUNTER2 |",
    "cat <<< HUNTER2 | decrypt a.wav |",
]


@pytest.mark.parametrize("place", URLS + COMMANDS)
def test_a_place_is_shown_without_its_secret(place):
    shown = redact(place)
    assert "HUNTER2" not in shown
    assert redact(shown) == shown
    if place in URLS:
        assert shown.endswith(".tar")
        assert "HUNTER2" not in redact_message(f"cannot read '{place}': gone, as is {place}.")


@pytest.mark.parametrize(
    "place",
    [
        "speech/it's #1?.flac",
        "http://127.0.0.1:80/a@b.tar",
        "hf://datasets/team/corpus@main/a#1.flac",
        "pipe:aws s3 cp s3://bucket/a-{0..9}.tar -",
        "pipe:curl -s -L --fail 'https://host/a.tar'",
        "/kaldi/sph2pipe -f wav -p -c 1 sw02001.sph | sox -t wav - -r 16k -t wav - |",
    ],
)
def test_what_is_harmless_stays_as_it_is(place):
    assert redact(place) == place


def test_ids_stay_distinct_and_survive_a_new_signature():
    for form in ("http://h/a.tar?versionId={}", "http://h/a.wav?sr={}", "http://h/get?token={}", "get -n utt_00{} |"):
        assert redact(form.format(1)) != redact(form.format(2))
    for form in ("http://h/a.tar?v=1&X-Amz-Date={0}&X-Amz-Signature={0}", "http://h/a.tar?se={0}&sig={0}"):
        assert redact(form.format(1)) == redact(form.format(2))


@pytest.mark.parametrize("piece", ["a://", "a://b:", "://b:1 ", "a://b?c ?d", "'a-", " --a"])
def test_a_long_text_takes_linear_time(piece):
    started = time.process_time()
    for shown in (redact, redact_message):
        assert "HUNTER2" not in shown(piece * 20_000 + " s3://key:HUNTER2@a?b")
    assert time.process_time() - started < 10


def test_arguments_are_recorded_if_harmless_and_else_told_apart():
    harmless = {"split": "train_v2x9", "norm": "slaney", "dtype": "float32", "vocab": "a/bpe5000x.model", "n": [1, 0.5]}
    assert without_secrets(harmless) == harmless
    first, second = (
        without_secrets({"key": secret, "dsn": f"user=a pw={secret}", "more": [{"X-Unheard-Of": secret}]})
        for secret in ("HUNTER2", "HUNTER3")
    )
    assert "HUNTER" not in json.dumps(first) and first != second
    assert without_secrets(first) == first


def assert_no_secret(*runs):
    contents = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    assert not any(b"HUNTER2" in content for content in [*contents, *(run.said.encode() for run in runs)])


def test_a_failing_command_tells_why_but_not_its_secrets(clips):
    write("fetch.sh", 'echo "no such user $2 $KEY $MY_TOKEN" >&2; exit 3')
    commands = [f"u{n} KEY=HUNTER2 cat speech/u{n:02}.flac |" for n in range(3)]
    write("wav.scp", "\n".join([*commands, "bad KEY=HUNTER2 sh fetch.sh -u swordfish |"]))
    write_config({"path": "wav.scp", "allow_pipes": True}, data={"on_error": "skip", "max_bad_share": 0.5})
    runs = [cli("fit", "--config", "stats.yaml", env={"MY_TOKEN": "marlin"}).ok()]
    assert "status 3: no such user *** *** ***" in skipped()[0]["reason"]
    runs += [fit("data.on_error=fail", "data.max_bad_share=null").failed(1, "fetch.sh", "set data.on_error: skip")]
    runs += [cli("fit", "pipe:curl -b HUNTER2 a.tar", "--preset", "kaldi").failed(2, "allow_pipes")]
    assert_no_secret(*runs)


def test_arguments_reach_neither_the_result_nor_a_traceback(clips):
    write(
        "mine.py",
        "import user_code\n"
        "def Remote(licence, hf_token, fail=False):\n"
        "    assert not fail, f'{licence} and {hf_token} are refused'\n"
        "    return user_code.Energies(3)\n",
    )
    given = {"licence": "aHUNTER2", "hf_token": "bHUNTER2"}
    write_config("speech", frontend={"class_path": "mine.Remote", "init_args": given})
    runs = [fit().ok(), fit("--print-config").ok(), fit("frontend.init_args.fail=true")]
    assert "*** and *** are refused" in runs[-1].said
    assert sorted(stats()["config"]["left_out"]) == ["frontend.init_args.hf_token", "frontend.init_args.licence"]
    runs += [cli("check", "out", "frontend.init_args.licence=aHUNTER2").failed(2, "init_args.hf_token")]
    runs += [cli("check", "out", *(f"frontend.init_args.{name}={value}" for name, value in given.items())).ok()]
    assert_no_secret(*runs)


def test_the_python_api_logs_and_raises_without_secrets(caplog):
    logging.getLogger("featstats_pl.sources.plan").warning("%s is empty", URLS[0])
    assert caplog.messages == ["http://host/a.tar is empty"]
    with pytest.raises(FeatstatsError) as caught:
        load_config({"data": {"sources": ["a"], "seed": "http://bob:HUNTER2" + "x" * 80 + "@host"}})
    assert "HUNTER2" not in str(caught.value)
