import sys

import pytest

from baton import cli
from baton.errors import SetupError
from baton.launch.devices import share_devices
from baton.launch.serve import serve
from baton.settings.definition import describe, show_default
from baton.settings.sources import load_configuration
from tests.commands import run


@pytest.fixture
def load(tmp_path):
    def load(yaml=None, environ=None, overrides=(), **flags):
        file = None
        if yaml is not None:
            file = tmp_path / "baton.yaml"
            file.write_bytes(yaml if isinstance(yaml, bytes) else yaml.encode())
        return load_configuration({"model": "m"} | flags, list(overrides), file, environ or {})

    return load


@pytest.fixture
def parse(monkeypatch):
    """The settings that a command line comes to."""

    def parse(*words):
        def stop(process, flags, overrides, file):
            given = {name: str(value) for name, value in flags.items() if value}
            raise SystemExit(load_configuration(given, overrides or [], file, {}).shared)

        monkeypatch.setattr(cli, "_configure", stop)
        monkeypatch.setattr(sys, "argv", ["baton", *words])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    return parse


def test_flags_win_over_variables_and_variables_over_the_file(load):
    settings = load(
        "port: 1\nthreads: 1\nblock_size: 1",
        {"BATON_PORT": "2", "BATON_THREADS": "2", "PORT": "9"},
        port="3",
    ).shared
    assert (settings.port, settings.threads, settings.block_size) == (3, 2, 1)


def test_a_role_overrides_the_shared_value(load):
    roles = load(
        "prefill:\n  threads: 3\nthreads: 2\nmax_num_seqs: 5",
        overrides=["decode.max-num-seqs=7"],
    ).by_role
    assert (roles["prefill"].threads, roles["prefill"].max_num_seqs) == (3, 5)
    assert (roles["decode"].threads, roles["decode"].max_num_seqs) == (2, 7)


def test_one_roles_context_limit_holds_for_the_other_unless_that_sets_its_own(load):
    def limits(*overrides):
        return [s.max_model_len for s in load(overrides=overrides).by_role.values()]

    assert limits("prefill.max_model_len=9217") == [9217, 9217]
    assert limits("decode.max_model_len=500") == [500, 500]
    assert limits("prefill.max_model_len=9217", "decode.max_model_len=50000") == [9217, 50000]


@pytest.mark.parametrize(("own", "expected"), [(500, [500, 500]), (9000, [4096, 9000])])
def test_one_roles_context_limit_lowers_a_shared_one_but_does_not_lift_it(load, own, expected):
    roles = load(max_model_len="4096", overrides=[f"decode.max_model_len={own}"]).by_role
    assert [settings.max_model_len for settings in roles.values()] == expected


def test_letter_case_counts_in_a_key_and_not_in_a_choice(load):
    settings = load("device: CUDA:1\ndtype: Float16\napi_key: Ab-C").shared
    assert (settings.device, settings.dtype, settings.api_key) == ("cuda:1", "float16", "Ab-C")


@pytest.mark.parametrize("line", ["dtype: float16", "kv_cache_dtype: float32", "queue_timeout: 9"])
def test_what_cannot_work_for_one_role_alone_is_refused(load, line):
    with pytest.raises(SetupError, match="holds for the whole server"):
        load(f"prefill:\n  {line}")


def test_a_gateway_has_no_flag_that_it_would_ignore():
    result = run("gateway", "some/model", "--block-size", 8)
    assert result.returncode == 2 and "--block-size" in result.stderr


def test_an_empty_key_variable_draws_a_warning(load, caplog):
    assert load(environ={"BATON_API_KEY": "", "BATON_PORT": ""}) == load()
    assert caplog.messages == ["BATON_API_KEY is empty, and guards nothing."]


CLEAN = (
    "version: 1\nmax_num_seqs: 8\napi_key: 0123\nkv_cache_memory: 2GiB\nprefill:\n  threads: 3\n"
)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("  ", "\t").replace(": ", ":\t"),
        CLEAN.replace(" ", "\xa0").replace("\n", "\xa0\r\n"),
        CLEAN.replace("max_num_seqs", "Max-Num-Seqs").replace("prefill", "PREFILL"),
        CLEAN.replace("version: 1\n", "") + "decode:\nrevision: null\n",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(load, variant):
    assert load(variant) == load(CLEAN)
    assert (load(CLEAN).shared.api_key, load(CLEAN).shared.kv_cache_memory) == ("0123", 2 << 30)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({"yaml": "\nmax_num_seq: 1"}, r"max_num_seq \(.*line 2\) \(did you mean max_num_seqs\?"),
        ({"yaml": "prefil:\n  threads: 1"}, r"Unknown setting: prefil .*\(did you mean prefill\?"),
        ({"environ": {"BATON_BLOCKSIZE": "1"}}, r"BATON_BLOCKSIZE \(did you mean block_size\?"),
        ({"overrides": ["decode.thread=1"]}, r"--set decode.thread \(did you mean threads\?"),
        ({"overrides": ["threads=1"]}, "should look like prefill.NAME=VALUE"),
        ({"overrides": ["decode.port=1"]}, "holds for the whole server"),
        ({"block_size": "0"}, "Bad value '0' for --block-size: should be greater"),
        ({"peer_timeout": "nan"}, "Bad value 'nan' for --peer-timeout"),
        ({"device": "tpu"}, "should be auto, cpu, cuda or cuda:N"),
        ({"api_key": ""}, "Bad value for --api-key"),
        ({"yaml": "port: [1]"}, "takes a single value"),
        ({"yaml": "port: 1\nPort: 2"}, r"line 2\) is set twice"),
        ({"yaml": "port: 1\n\thost: x"}, "line 2, is not valid YAML"),
        ({"yaml": "port: 1\n# café".encode("cp1252")}, "line 2, is not text in UTF-8"),
        ({"yaml": "port: 1\0"}, "is not text in UTF-8 or UTF-16"),
        ({"yaml": "api_key: #1secret"}, r"api_key \(.*line 1\) is empty"),
        ({"yaml": "lora_modules: [a]"}, r"'a' for lora_modules .* should be NAME=PATH"),
        ({"yaml": "lora_modules:\n  a:"}, "should be NAME=PATH"),
        ({"yaml": "lora_modules:\n- {name: a}"}, "takes lines of NAME: PATH"),
        ({"environ": {"BATON_LORA_MODULES": "a=x,a=y"}}, "BATON_LORA_MODULES: a has two paths"),
        ({"yaml": "- port"}, "expected NAME: VALUE"),
        ({"yaml": "version: 2"}, "this Baton reads version 1"),
    ],
)
def test_a_bad_setting_is_named_with_its_source(load, sources, message):
    with pytest.raises(SetupError, match=message):
        load(**sources)


def test_variables_that_kubernetes_adds_for_a_service_are_not_errors(load):
    environ = {"BATON_SERVICE_HOST": "10.0.0.1", "BATON_PORT": "tcp://10.0.0.1:8000"}
    assert load(environ=environ | {"BATON_PORT_8000_TCP_PORT": "8000"}) == load()


def test_gpus_are_shared_out_and_several_workers_take_one_where_there_are_too_few():
    assert share_devices(["auto"] * 3, num_gpus=2) == ["cuda:0", "cuda:1", "cuda:0"]
    assert share_devices(["cuda", "cuda:0", "cpu"], num_gpus=2) == ["cuda:1", "cuda:0", "cpu"]
    assert share_devices(["auto", "auto"], num_gpus=0) == ["cpu", "cpu"]


def test_a_sharded_worker_takes_the_row_of_gpus_that_is_used_least():
    assert share_devices(["auto"] * 3, 4, sizes=[2, 1, 1]) == ["cuda:0", "cuda:2", "cuda:3"]
    assert share_devices(["auto", "cuda:0"], 4, sizes=[2, 2]) == ["cuda:2", "cuda:0"]
    assert share_devices(["auto", "auto"], 4, sizes=[2, 3]) == ["cuda:0", "cuda:1"]
    assert share_devices(["auto"], 0, sizes=[3]) == ["cpu"]
    with pytest.raises(SetupError, match="3 ranks needs 3 GPUs; torch sees 2"):
        share_devices(["auto"], 2, sizes=[3])


SWEEP = "/runs/lr=0.1,r=8"  # as Hydra names a run's folder


@pytest.mark.parametrize(
    "line",
    [
        f"serve m --lora-modules a=/x org/b={SWEEP} --port 1",
        f"serve --lora-modules a=/x org/b={SWEEP} m --port 1",
        f"serve --lora-modules a=/x --port 1 --lora-modules=org/b={SWEEP} -- m",
        f"worker m --lora-modules=a=/x org/b={SWEEP} --role decode --port 1",
        f"gateway m --port 1 --lora-modules a=/x --lora-modules org/b={SWEEP}",
    ],
)
def test_adapters_come_as_several_words_or_a_repeated_flag(parse, line):
    settings = parse(*line.split())
    assert (settings.model, settings.port) == ("m", 1)
    assert settings.lora_modules == {"a": "/x", "org/b": SWEEP}


def test_a_single_adapter_keeps_the_commas_in_its_path(parse, load):
    assert parse("serve", "m", "--lora-modules", f"a={SWEEP}").lora_modules == {"a": SWEEP}
    assert load(f"lora_modules:\n  a: {SWEEP}").shared.lora_modules == {"a": SWEEP}


@pytest.mark.parametrize(
    ("words", "problem"), [([], "requires an argument"), (["/x"], "should be NAME=PATH")]
)
def test_the_adapter_flag_needs_a_pair(parse, capsys, words, problem):
    assert parse("serve", "m", "--lora-modules", *words) in (1, 2)
    assert problem in capsys.readouterr().err


@pytest.mark.parametrize(
    "sources",
    [
        {"environ": {"BATON_LORA_MODULES": "a=/x,org/b=/y,z"}},
        {"environ": {"BATON_LORA_MODULES": "a = /x, org/b = /y,z,"}},
        {"yaml": "lora_modules:\n  a: /x\n  org/b: /y,z"},
        {"yaml": "lora_modules:\n  - a=/x\n  - org/b=/y,z"},
        {"yaml": "lora_modules: a=/x,org/b=/y,z"},
    ],
)
def test_adapters_come_from_a_variable_or_a_file(load, sources):
    assert load(**sources).by_role["decode"].lora_modules == {"a": "/x", "org/b": "/y,z"}


async def test_without_ray_the_flag_says_what_to_install(load, tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    configuration = load(model=str(tiny_model), port="0", distributed_executor_backend="ray")
    with pytest.raises(SetupError, match=r"pip install 'baton-serve\[ray\]'"):
        await serve(configuration)


VLLM_LINE = (
    "--model m --served-model-name a b -tp 2 -pp=2 --max_num_seqs 8 --dtype half "
    "--max-model-len 32k --max-num-batched-tokens 2K --enable-prefix-caching --enable-lora "
    "--enable-chunked-prefill --enable-auto-tool-choice --tool-call-parser qwen3_xml "
    "--reasoning-parser deepseek_r1 --generation-config vllm --max-lora-rank 64 "
    '--trust-remote-code --allowed-origins ["https://A.example/"] --speculative-config '
    '{"method":"draft_model","model":"d","num_speculative_tokens":3}'
)
VLLM_YAML = """
model: m
served-model-name: [a, b]
tensor-parallel-size: 2
pipeline-parallel-size: 2
max-num-seqs: 8
dtype: half
max-model-len: 32k
max-num-batched-tokens: 2K
enable-prefix-caching: true
trust-remote-code: true
tool-call-parser: qwen3_coder
reasoning-parser: qwen3
generation-config: vllm
allowed-origins:
  - https://a.example
speculative-config:
  method: draft_model
  model: d
  num_speculative_tokens: 3
"""


def test_vllm_s_command_line_and_yaml_give_the_same_settings(parse, load, caplog):
    settings = parse("serve", *VLLM_LINE.split())
    assert settings == load(VLLM_YAML).shared
    assert (settings.served_names, settings.num_ranks, settings.dtype) == (["a", "b"], 4, "float16")
    assert (settings.max_model_len, settings.max_num_batched_tokens) == (32000, 2048)
    assert (settings.speculative_model, settings.max_drafts) == ("d", 3)
    assert caplog.text.count("never runs a checkpoint's code") == 2


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--served-model-name a m", ["a"]),
        ("--served-model-name a b m --port 1", ["a", "b"]),
        ("m --served-model-name a b", ["a", "b"]),
        ("--served-model-name a --served-model-name b m", ["b"]),
        ("--allowed-origins http://a http://b m --api-key -x", ["m"]),
        ("--speculative-config.method ngram --max-model-len -1 m", ["m"]),
    ],
)
def test_the_model_may_follow_a_list(parse, line, names):
    settings = parse("serve", *line.split())
    assert (settings.model, settings.served_names) == ("m", names)


def test_all_unknown_names_are_reported_at_once_with_only_close_suggestions(load):
    result = run("serve", "m", "--swap-space", "4", "--max-num-seq=2", "--enforce_eager")
    assert (result.returncode, result.stderr) == (
        2,
        "baton: Unknown options: --swap-space, --max-num-seq (did you mean --max-num-seqs?), "
        "--enforce_eager.\n",
    )
    with pytest.raises(SetupError, match=r"seed \(\S+ line 1\), limits \(\S+ line 2\)\.$"):
        load("seed: 1\nlimits: {image: 0}")


@pytest.mark.parametrize(
    ("yaml", "problem"),
    [
        ("enable-prefix-caching: false", "cannot turn it off"),
        ("no-enable-chunked-prefill: true", "cannot turn it off"),
        ("speculative-config: {method: medusa}", "ngram or draft_model, not medusa"),
        ("speculative-config: '[1]'", "should be like"),
        ("speculative-config: {disable_by_batch_size: 4}", "has no disable_by_batch_size"),
        ("load-format: dummy", "should be auto or"),
        ("allowed-origins: example.com", "like https://"),
    ],
)
def test_what_baton_cannot_do_of_vllm_s_settings_is_refused(load, yaml, problem):
    with pytest.raises(SetupError, match=problem):
        load(yaml)


def test_vllm_s_flags_override_a_file(parse, tmp_path):
    (file := tmp_path / "s.yaml").write_text("model: m\nmax-model-len: 99\nspeculative-model: d")
    flags = "--max-model-len auto --speculative-config.method ngram --served-model-name a b"
    settings = parse("serve", "--config", str(file), *flags.split(), "--speculative-tokens", "7")
    assert (settings.model, settings.served_names) == ("m", ["a", "b"])
    assert (settings.max_model_len, settings.speculative_model) == (None, None)
    assert settings.max_drafts == 7
    assert parse("serve", "--config", str(file), "--served-model-name", "a", "o/m").model == "o/m"


def test_the_help_gives_choices_and_sizes_as_they_are_typed():
    assert describe("quantization").endswith("One of int8, int4.")
    assert show_default("weight_cache_size") == "64GiB"
