"""`baton run-batch` as its users meet it."""

import json
import signal

import pytest

from baton.batch.files import Results, read_requests
from baton.errors import SetupError
from tests.client import eventually
from tests.forked import Command, run


def line(name, url="/v1/completions", **body):
    body = {"prompt": name, "max_tokens": 4, "ignore_eos": True} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body}) + "\n"


def read(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


def test_each_line_gets_a_result_in_order(tiny_model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [line("a"), "{oops\n", line("b", model="other"), line("c", "/flush_cache"), line("a")]
    lines += [line("d", "/v1/responses", prompt=None, input="Hi"), line("e", stream=True)]
    source.write_text("".join(lines), encoding="utf-8-sig", newline="\r\n")
    done = run("run-batch", "-i", source, "-o", target, "--model", tiny_model)
    assert done.returncode == 0 and "7 of 7 requests, of which 4 failed" in done.stderr
    results = read(target)
    assert [result["custom_id"] for result in results] == ["a", None, "b", "c", "a", "d", "e"]
    statuses = [result["response"] and result["response"]["status_code"] for result in results]
    assert statuses == [200, None, 404, None, 200, 200, None]
    assert results[0]["response"]["body"]["usage"]["completion_tokens"] == 4
    assert results[1]["error"]["message"].startswith("Line 2: it is not JSON")


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGINT], ids=["killed", "Ctrl-C"])
async def test_a_rerun_goes_on_where_the_last_stopped(tiny_model, tmp_path, signum):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("first") + line("slow", max_tokens=16_000))
    flags = ("run-batch", tiny_model, "-i", source, "-o", target, "--num-prefill", 0)

    async def has_one():
        return target.exists() and target.read_text().endswith("\n")

    with Command(*flags, "--max-num-seqs", 1) as command:
        await eventually(has_one, 120)
        command.process.send_signal(signum)
        assert await command.exit_status() != 0
    (first,) = read(target)
    target.write_text(target.read_text() + '{"id": "batch_req_12')
    source.write_text(line("new") + line("first") + line("slow"))
    assert run(*flags).returncode == 0
    new, kept, slow = read(target)
    assert (new["error"], kept, slow["error"]) == (None, first, None)


@pytest.mark.parametrize(
    "content", [line("a"), "Notes\n", "# Notes\n", '{"id": "batch_req_1", "error": null}\n']
)
def test_a_file_with_anything_else_is_not_overwritten(tmp_path, content):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("a"))
    target.write_text(content)
    with pytest.raises(SetupError, match="line 1, is no result of these requests"):
        Results(target, read_requests(source))
    assert target.read_text() == content


@pytest.mark.parametrize(
    ("content", "problem"),
    [("", "has no request"), (f"[{line('a')}]", "a JSON array"), ('{"prompt": "a"}', "Line 1: it")],
)
def test_a_file_without_a_request_is_refused(tmp_path, content, problem):
    (source := tmp_path / "in.jsonl").write_text(content)
    with pytest.raises(SetupError, match=problem):
        read_requests(source)


def test_the_output_file_keeps_its_permissions(tmp_path):
    (source := tmp_path / "in.jsonl").write_text(line("a"))
    (target := tmp_path / "out.jsonl").touch(0o600)
    Results(target, read_requests(source))
    assert target.stat().st_mode & 0o777 == 0o600
