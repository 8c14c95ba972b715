"""Remote shards, from servers that these tests start on loopback."""

import base64
import gzip
import json
import re
import threading
import time
import zlib
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from running import cli, fit, skipped, start_python, stats, write_config
from samples import assert_caiman, encoded, write
from test_shards import zip_bytes

from featstats_pl.io.fetch import fetch

SIGNED = "/shard-1.tar?name=a%3B+b%2A%3DUTF-8%27%27s.tar&type=x%2Fy&by=a@b&Signature=exact"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET(with_body=False)

    def do_GET(self, with_body=True):
        server, path = self.server, self.server.folder / self.path.partition("?")[0].lstrip("/")
        if self.path == "/moved.tar":
            self.send_response(302)
            self.send_header("Location", SIGNED)
            return self.end_headers()
        if "Signature=exact" in self.path and self.path != SIGNED:
            return self.send_error(403)
        if server.password and self.headers["Authorization"] != f"Basic {base64.b64encode(server.password).decode()}":
            return self.send_error(401)
        if time.time() < server.busy_until:
            server.gets["refused"] += 1
            self.send_response(429)
            self.send_header("Retry-After", server.retry_after)
            return self.end_headers()
        if not path.exists():
            return self.send_error(404)
        data = path.read_bytes()
        asked = re.match(r"bytes=(\d+)", self.headers["Range"] or "") if server.ranges else None
        start = int(asked[1]) if asked else 0
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        if server.lengths:
            self.send_header("Content-Length", str(len(data) - start))
        self.send_header("ETag", f'"{zlib.crc32(data)}"')
        self.end_headers()
        if with_body:
            server.gets[path.name] += 1
            self.wfile.write(data[start : server.drop_at(path.name, start, server.gets[path.name])])


@pytest.fixture
def server(shards):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.gets, server.ranges, server.lengths, server.password = Path.cwd(), Counter(), True, True, None
    server.drop_at, server.handle_error = lambda name, start, attempt: None, lambda *_: None
    server.busy_until = 0
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("ranges", [True, False])
def test_a_dropped_connection_continues_and_counts_once(server, shards, ranges):
    write("shard-2.tar", gzip.compress(Path("shard-2.tar").read_bytes()))
    server.ranges = ranges
    server.drop_at = lambda name, start, attempt: start + 40_000 if ranges or attempt < 3 else None
    write_config(f"{server.url}/shard-{{0..2}}.tar")
    fit(ranks=2).ok()
    assert_caiman(stats(), shards)
    assert server.gets["shard-0.tar"] >= 3
    server.gets.clear()
    fit().ok()
    assert not server.gets


def test_a_stream_that_keeps_breaking_is_given_up_and_tried_again_next_run(server, shards):
    server.drop_at = lambda name, start, attempt: 200_000 if name == "shard-0.tar" else None
    write_config(f"{server.url}/shard-{{0..2}}.tar", data={"on_error": "skip"})
    fit().ok()
    assert_caiman(stats(), shards[7:])
    assert "in 6 tries" in skipped()[0]["reason"] and server.gets["shard-0.tar"] <= 8
    server.drop_at = lambda *_: None
    fit().ok()
    assert_caiman(stats(), shards)


def test_a_cut_stream_of_unknown_length_is_not_taken_for_whole(server):
    server.lengths, server.drop_at = False, lambda *_: 102_400
    write_config(f"{server.url}/shard-0.tar")
    fit().failed(1, "shard-0.tar", "truncated")


@pytest.mark.parametrize("as_date", [False, True])
def test_no_request_is_made_before_the_time_that_the_server_gives(server, as_date):
    server.busy_until = time.time() + 0.9
    server.retry_after = formatdate(server.busy_until + 1, usegmt=True) if as_date else "1"
    assert fetch(f"{server.url}/shard-1.tar").data == Path("shard-1.tar").read_bytes()
    assert server.gets["refused"] <= 1


@pytest.mark.parametrize("store", ["s3", "gs", "hf"])
def test_a_store_is_listed_and_read_and_an_object_that_is_replaced_is_bad(store):
    """In a fresh interpreter, since the clients read their endpoints from the environment when they are imported."""
    assert "all checked" in start_python("-m", "loopback_stores", store).wait().ok().said


def test_remote_zips_and_listed_urls(server, shards):
    write("a.zip", zip_bytes((f"{n}.flac", encoded(shards[n])) for n in range(3)))
    write("b.flac", encoded(shards[3]))
    write_config(f"{server.url}/a.zip", write("list.txt", f"{server.url}/b.flac"))
    fit().ok()
    assert_caiman(stats(), shards[:4])


def test_credentials_reach_neither_logs_nor_results(server):
    server.password = b"ann:hunter2"
    write("shard-1.tar", b"damaged")
    url = server.url.replace("://", "://ann:hunter2@") + "/shard-{}.tar?X-Amz-Signature=s3cret&other=1"
    write_config(url.format("{0..2}"), data={"on_error": "skip"}, output={"report": True})
    runs = [fit().ok(), fit("--print-config").ok(), fit("--dry-run").ok()]
    assert (stats()["utterances"], stats()["skipped"]) == (10, 1)
    runs += [fit("data.on_error=fail").failed(1, "shard-1.tar"), fit(f"data.sources={url.format(9)}").failed(1, "404")]
    files = [path.read_bytes() for path in Path("out").rglob("*") if path.is_file()]
    for content in [*files, *(run.said.encode() for run in runs)]:
        assert b"hunter2" not in content and b"s3cret" not in content


def test_s3(shards, monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        endpoint = f"http://127.0.0.1:{moto.get_host_and_port()[1]}"
        dummy = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy", "DEFAULT_REGION": "us-east-1"}
        for name, value in {**dummy, "ENDPOINT_URL": endpoint, "EC2_METADATA_DISABLED": "true"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="corpus")
        for number in range(3):
            client.upload_file(f"shard-{number}.tar", "corpus", f"train/{number}.tar")
        write_config("s3://corpus/train/*.tar", data={"num_workers": 2})
        fit(ranks=2).ok()
        assert_caiman(stats(), shards)
        client.upload_file("shard-1.tar", "corpus", "train/2.tar")
        assert "2 of 3 shards" in fit().ok().said
        assert_caiman(stats(), shards[:8] + shards[7:8])
        fit("data.sources=s3://corpus/train/{0..3}.tar").failed(1, "Input not found", "train/3.tar")
    finally:
        moto.stop()


def test_a_signed_url_is_requested_byte_for_byte_also_after_a_redirect(server):
    for path in ("/moved.tar", SIGNED):
        assert fetch(server.url + path).data == Path("shard-1.tar").read_bytes()
    server.password = b"ann:p@ss/w"
    assert fetch(server.url.replace("://", "://ann:p%40ss%2Fw@") + SIGNED).data == Path("shard-1.tar").read_bytes()


def test_a_run_is_repeated_only_with_its_whole_url_and_a_new_signature_keeps_its_progress(server):
    url = server.url + "/shard-1.tar?versionId={}&X-Amz-Signature={}"
    write_config(url.format(1, "first"))
    fit().ok()
    for command in (("fit", "--config", "out"), ("check", "out")):
        cli(*command).failed(2, "data.sources.0.path.0", "command line")
    write("printed.yaml", fit("--print-config").ok().said)
    cli("fit", "--config", "printed.yaml").failed(2, "data.sources.0.path.0")
    assert "Reused" in cli("fit", "--config", "out", url.format(1, "second")).ok().said
    assert "Reused" not in cli("fit", "--config", "out", f"data.sources[0].path={url.format(2, 'x')}").ok().said
    recorded = stats()
    recorded["config"]["data"]["sources"][0]["path"] = [server.url + "/shard-1.tar"]
    del recorded["config"]["left_out"]  # as format version 2 recorded it
    write("out/stats.json", json.dumps(recorded))
    cli("fit", "--config", "out").failed(2, "data.sources.0.path.0")
