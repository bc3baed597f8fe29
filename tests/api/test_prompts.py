"""What the model is really shown. The worst faults here raise no error."""

import json

import pytest

from baton.api.errors import ApiError
from baton.api.markup.formats import TOOL_FORMATS as FORMATS
from baton.api.markup.spelling import spell_calls, spell_example
from baton.errors import SetupError

USER = {"role": "user", "content": "Hi"}
SYSTEM = {"role": "system", "content": "Be brief"}
RESULT = {"role": "tool", "tool_call_id": "call_1", "content": "sunny"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("weather", "clock")]

# Like the templates of models that were trained on tools, it iterates over the arguments.
KNOWS_TOOLS = (
    "{% for t in tools or [] %}({{ t.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }} {{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}{% endfor %}]"
    "{% endfor %}"
)


def calling(*arguments, content=None):
    calls = [{"id": "call_1", "function": {"name": "weather", "arguments": a}} for a in arguments]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def test_a_plain_chat_has_one_bos_and_ends_with_the_assistants_turn(model):
    expected = "<s><turn>system\nBe brief</s><turn>user\nHi</s><turn>assistant\n"
    assert model.prompt(SYSTEM, USER) == expected
    assert model.prompt(SYSTEM, USER, add_special_tokens=True) == expected
    for prompt in ("A", "<s>A"):
        assert model.prepare(prompt=prompt).generations[0].prompt == [0, 35]


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_every_shape_of_content_gives_the_prompt_of_the_plain_form(model, role):
    def prompt(content, **fields):
        return model.prompt(USER, {"role": role, "content": content, **fields})

    assert prompt([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]) == prompt("a\nb")
    assert prompt(None) == prompt([]) == prompt([{"type": "text", "text": None}]) == prompt("")
    assert prompt("a", tool_calls=[], name=None, annotations=[], audio=None) == prompt("a")
    assert prompt({"degrees": 20}) == prompt('{"degrees": 20}')
    assert prompt("\ud83d") == prompt("\ufffd")
    assert f"<turn>{role}\n</s>" in prompt(None)


@pytest.mark.parametrize(
    "result",
    [
        [{"city": "Zürich", "degrees": 20}],
        [{"text": "Hello", "sender": "Ada"}],
        [{"type": "file", "name": "a.txt"}],
        {"city": "Zürich"},
        [1, 2],
    ],
    ids=repr,
)
def test_a_tools_json_result_is_shown_whole(model, result):
    shown = model.prompt(USER, RESULT | {"content": result})
    assert json.dumps(result, ensure_ascii=False) in shown


@pytest.mark.parametrize(
    ("role", "content"),
    [
        ("user", [{"image_url": "data:,"}]),
        ("user", [{"type": "text", "content": "Hi"}]),
        ("user", {"type": "image_url", "image_url": {"url": "data:,"}}),
        ("tool", [{"type": "image_url", "image_url": {"url": "data:,"}}]),
    ],
    ids=repr,
)
def test_a_part_that_cannot_be_shown_is_refused_and_not_dropped(model, role, content):
    with pytest.raises(ApiError, match="only parts like"):
        model.prompt({"role": role, "content": content})


def test_developer_is_system(model):
    assert model.prompt(SYSTEM | {"role": "developer"}, USER) == model.prompt(SYSTEM, USER)


def test_empty_and_null_fields_are_as_if_absent(model):
    def made(**fields):
        prepared = model.prepare(messages=[USER], seed=1, **fields)
        return prepared.parser_config, [
            (g.prompt, g.sampling, g.max_tokens) for g in prepared.generations
        ]

    empty = {"tools": [], "tool_choice": "auto", "stream_options": {}, "stop": "", "logit_bias": {}}
    assert made(**empty, structured_outputs={}, unknown=1, functions=[]) == made()
    assert made(**dict.fromkeys([*empty, "n", "max_tokens", "top_p", "suffix"])) == made()


def test_a_seed_of_minus_one_is_no_seed(model):
    def seeds(seed):
        return {model.prepare(prompt="A", seed=seed).generations[0].sampling.seed for _ in range(2)}

    assert (len(seeds(-1)), seeds(0), seeds(-2)) == (2, {0}, {-2})


def test_whole_numbers_may_be_written_with_a_point(model):
    def made(number):
        names = ["n", "max_tokens", "min_tokens", "top_k", "seed", "priority", "logprobs"]
        prepared = model.prepare(prompt="A", **dict.fromkeys(names, number))
        return repr([(g.sampling, g.max_tokens, g.priority) for g in prepared.generations])

    assert made(2.0) == made(2)


def test_the_last_message_can_be_continued(model):
    begun = {"role": "assistant", "content": "Once"}
    assert model.prompt(USER, begun, continue_final_message=True).endswith("assistant\nOnce")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        (r'{"path": "C:\keys\u12"}', r" path=C:\keys\u12"),
        ({"city": "Oslo"}, " city=Oslo"),
        ("", ""),
        ("null", ""),
        (None, ""),
        ([1], " _raw=[1]"),
        ('{"city": "Os', ' _raw={"city": "Os'),
    ],
)
def test_the_template_always_gets_arguments_as_a_mapping(with_template, arguments, shown):
    prompt = with_template(KNOWS_TOOLS).prompt(USER, calling(arguments))
    assert prompt == f"[user:Hi][assistant:call_1 weather{shown}]"


def test_calls_in_history_may_be_numbered(with_template):
    numbered = {"role": "assistant", "tool_calls": [{"id": 0, "function": {"name": "weather"}}]}
    prompt = with_template(KNOWS_TOOLS).prompt(numbered, RESULT | {"tool_call_id": 0})
    assert prompt == "[assistant:0 weather][tool0:sunny]"


def test_tool_choice_decides_which_tools_are_shown(with_template):
    model = with_template(KNOWS_TOOLS)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    choices = ["auto", "required", "none", TOOLS[0], allowed]
    shown = [
        model.prompt(USER, tools=TOOLS, tool_choice=c).removesuffix("[user:Hi]") for c in choices
    ]
    assert shown == ["(weather)(clock)", "(weather)(clock)", "", "(weather)", "(clock)"]


@pytest.mark.parametrize("parser", FORMATS)
def test_a_template_without_tools_is_given_them_in_the_parsers_format(with_template, parser):
    source = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
    model = with_template(source, tool_call_parser=parser)
    prompt = model.prompt(SYSTEM, USER, calling('{"city": "Oslo"}'), RESULT, tools=TOOLS)
    form = FORMATS[parser]
    assert prompt.startswith(
        '[system:Be brief\n\nYou can call these functions:\n{"name": "weather"'
    )
    assert f"write:\n{spell_example(form)}]" in prompt and "NAME" in prompt
    assert f"[assistant:{spell_calls(form, [('weather', {'city': 'Oslo'})])}]" in prompt
    assert prompt.endswith("[tool:sunny]")


@pytest.mark.parametrize("otherwise", ["", "{{ raise_exception('Unknown role') }}"])
def test_a_role_that_the_template_lacks_is_not_dropped(with_template, otherwise):
    model = with_template(
        "{% for m in messages %}{% if m.role in ['user', 'assistant'] %}"
        "[{{ m.role }}:{{ m.content }}]{% else %}" + otherwise + "{% endif %}{% endfor %}"
    )
    prompt = model.prompt(SYSTEM, USER, calling("{}", "{}"), RESULT, RESULT)
    result = "<tool_response>\nsunny\n</tool_response>"
    assert prompt.startswith("[user:Be brief\n\nHi][assistant:<tool_call>")
    assert prompt.endswith(f"[user:{result}\n\n{result}]")


def test_history_is_fitted_to_what_llama_and_mistral_templates_insist_on(with_template):
    llama = with_template("{# <|start_header_id|> #}" + KNOWS_TOOLS)
    assert llama.served.template.tool_format is FORMATS["llama3_json"]
    expected = "[user:Hi][assistant:Wait]" + "[assistant:call_1 weather]" * 2
    assert llama.prompt(USER, calling("", "", content="Wait")) == expected

    mistral = with_template("{# [TOOL_CALLS] #}" + KNOWS_TOOLS)
    assert mistral.served.template.tool_format is FORMATS["mistral"]
    prompt = mistral.prompt(USER, calling(""), RESULT)
    id = prompt.removeprefix("[user:Hi][assistant:")[:9]
    assert id.isalnum() and prompt.endswith(f"{id} weather][tool{id}:sunny]")


def test_template_variables_can_open_a_thought(with_template):
    model = with_template("{{ messages[0].content }}{% if enable_thinking %}<think>\n{% endif %}")
    for wanted in (False, True):
        prepared = model.prepare(messages=[USER], chat_template_kwargs={"enable_thinking": wanted})
        assert prepared.parser_config.is_thinking == wanted


@pytest.mark.parametrize(
    "expression",
    ["''.__class__.__mro__", "cycler.__init__.__globals__.os", "messages.clear()", "range(10**9)"],
)
def test_templates_run_in_a_sandbox(with_template, expression):
    with pytest.raises(ApiError, match=r"unsafe|sandbox") as raised:
        with_template("{{ " + expression + " }}").prompt(USER)
    assert raised.value.status == 400


def test_a_request_cannot_bring_a_template_of_its_own(model):
    assert "{{ 6 * 7 }}" in model.prompt({"role": "user", "content": "{{ 6 * 7 }}"})
    own = {"chat_template": "{{ 6 * 7 }}"}
    for fields in (own, {"chat_template_kwargs": own}):
        with pytest.raises(ApiError, match="chat_template"):
            model.prompt(USER, **fields)


def test_a_broken_template_file_is_refused_at_the_start(with_template):
    with pytest.raises(SetupError, match="line 2"):
        with_template("\n{% if %}")
