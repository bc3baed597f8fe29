"""The model as clients see it: turns their requests into generations for the router.

The methods that are not coroutines render and tokenize, so they must run off the event loop.
"""

import dataclasses
import operator
import time
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from baton.api.adapters import Adapters
from baton.api.conversation import ChatMessage, Conversation
from baton.api.echo import make_echo
from baton.api.errors import CONTEXT_OVERFLOW, ApiError
from baton.api.grammar_trials import GrammarTrials
from baton.api.grammars import Constraint, arguments_of, check_grammar, constrain_reply, find_answer
from baton.api.markup.config import ParserConfig
from baton.api.markup.formats import FORCED
from baton.api.params import MAX_GENERATIONS, MAX_TOTAL_TOKENS, GenerationParams, Prompt
from baton.api.prepared import PreparedRequest
from baton.api.sampling import check_ids, make_sampling, read_defaults
from baton.api.template import ChatTemplate
from baton.core.protocol.messages import Generation, Labels
from baton.core.protocol.outcomes import describe_context
from baton.core.protocol.step import Adapter
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.tokenizer import Tokenizer
from baton.settings import Settings

_MAX_TOKEN_LENGTH = 32  # Real text rarely averages more characters than this for a token.


class Logprobs(NamedTuple):
    """How many alternatives a reply gives for each token; None for no logprobs at all."""

    of_output: int | None = None
    of_prompt: int | None = None

    @property
    def most(self) -> int | None:
        return max((count for count in self if count is not None), default=None)


_NO_LOGPROBS = Logprobs()


class ServedModel:
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer | None = None
    ) -> None:
        config = read_config(checkpoint)
        self.names = settings.served_names
        self.name = self.names[0]
        self.adapters = Adapters(self.names, config, settings.lora_modules or {})
        self.created = int(time.time())
        self.tokenizer = tokenizer or Tokenizer(checkpoint, config.vocab_size)
        self.template = ChatTemplate(self.tokenizer, settings)
        self.fingerprint = {
            "tokenizer": self.tokenizer.digest,
            "vocabulary size": str(config.vocab_size),
        }
        self._trials = GrammarTrials(self.tokenizer.describe_for_grammars)
        self._has_state = config.cache("float32").state_bytes > 0
        self._max_positions = config.max_positions
        self._parses_reasoning = settings.reasoning_parser != "none"
        self._streams_arguments = settings.stream_tool_arguments
        self._defaults = read_defaults(settings.generation_config, checkpoint)

    def prepare_chat(
        self,
        conversation: Conversation,
        params: GenerationParams,
        labels: Labels,
        logprobs: Logprobs = _NO_LOGPROBS,
        *,
        separates_reasoning: bool = True,
        includes_reasoning: bool = True,
    ) -> PreparedRequest:
        adapter, template = self.adapters.find(params.model), self.template
        _check_tool_choice(conversation)
        must_call, tools = conversation.tool_choice.mode == "required", conversation.offered_tools
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        if must_call:  # A stop could cut the call short.
            params = params.model_copy(update={"stop": [], "stop_token_ids": []})
        elif tools and (stop_token := template.tool_format.stop_token) and not params.ignore_eos:
            stop_ids = [*params.stop_token_ids, *self.tokenizer.ids_of((stop_token,))]
            params = params.model_copy(update={"stop_token_ids": stop_ids})
        text = template.render(conversation)
        prompts = self._encode_all([text], "messages", params, logprobs.of_prompt, is_chat=True)
        answer = find_answer(params, conversation)
        may_think = self._parses_reasoning and separates_reasoning
        is_thinking = may_think and template.opens_thought(text)
        may_open_thought = (
            may_think
            and template.is_for_reasoning
            and conversation.starts_a_turn
            and not template.closes_thought(text)
        )
        is_strict = any(tool.function.strict for tool in tools)
        is_enforced = bool(tools and not must_call and (is_strict or answer))
        config = ParserConfig(
            reasoning=template.reasoning_format,
            may_think=may_open_thought if answer else may_think,
            is_thinking=is_thinking,
            shows_thought=includes_reasoning,
            tool_format=FORCED if must_call else template.tool_format if tools else None,
            tools={
                tool.function.name: arguments_of(tool) if is_enforced else tool.function.parameters
                for tool in tools
            },
            is_enforced=is_enforced,
            many_calls=conversation.allows_many_calls,
            id_length=template.tool_format.id_length,
        )
        constraint = constrain_reply(
            answer, config, self.tokenizer.control_tokens, may_open_thought=may_open_thought
        )
        prepared = self._prepare(prompts, params, labels, adapter, constraint, logprobs)
        length = self._measure_system_prompt(conversation, prompts[0], params)
        return dataclasses.replace(
            prepared,
            generations=[replace(own, system_length=length) for own in prepared.generations],
            parser_config=config,
            # The first space matters if the reply continues a message or must match a grammar.
            strips_first_space=not (conversation.continue_final_message or answer),
        )

    def prepare_prompts(
        self,
        sent: list[Prompt],
        params: GenerationParams,
        labels: Labels,
        logprobs: Logprobs,
        *,
        echo: bool,
    ) -> PreparedRequest:
        adapter = self.adapters.find(params.model)
        if len(sent) * params.n > MAX_GENERATIONS:
            problem = f"n: a request may have {MAX_GENERATIONS:,} choices, over all prompts."
            raise ApiError(400, problem, param="n")
        num_scores = (logprobs.of_prompt or 0) + (logprobs.of_output or 0) * echo
        prompts = self._encode_all(sent, "prompt", params, num_scores, is_chat=False)
        constraint = find_answer(params, None)
        prepared = self._prepare(prompts, params, labels, adapter, constraint, logprobs, echo=echo)
        if not echo:
            return prepared
        shown = prompts if params.truncate_prompt_tokens else sent
        echoes = tuple(
            make_echo(prompt, ids, self.tokenizer, skip_special=params.skip_special_tokens)
            for prompt, ids in zip(shown, prompts, strict=True)
        )
        return dataclasses.replace(prepared, echoes=echoes)

    async def check_grammar(self, prepared: PreparedRequest) -> None:
        """Test-compiles the request's grammar before any worker sees it.

        The wait occupies no thread.
        """
        if prepared.constraint:
            await check_grammar(*prepared.constraint, self._trials)

    def encode(self, prompt: Prompt, param: str, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer.is_far_beyond(prompt, self._max_positions):
                raise ApiError(
                    400,
                    f"{describe_context(self._max_positions)} The prompt ({len(prompt):,} "
                    "characters) cannot fit into that.",
                    param=param,
                    code=CONTEXT_OVERFLOW,
                )
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        self.check_ids(prompt, param)
        return prompt

    def encode_chat(self, conversation: Conversation, add_special_tokens: bool | None) -> list[int]:
        return self.encode(self.template.render(conversation), "messages", bool(add_special_tokens))

    def check_ids(self, ids: Collection[int], param: str) -> None:
        check_ids(ids, param, self.tokenizer.vocab_size)

    def _measure_system_prompt(
        self, conversation: Conversation, prompt: list[int], params: GenerationParams
    ) -> int:
        """The tokens that another chat with these instructions and tools would share.

        Only a model with recurrent state needs to know, so as to keep a snapshot there.
        """
        system = list(takewhile(lambda own: own.role == "system", conversation.messages))
        if not (self._has_state and (system or conversation.tools)):
            return 0
        question = ChatMessage.model_construct(role="user", content="?")
        update = {"messages": [*system, question], "continue_final_message": False}
        try:
            other = self.encode_chat(
                conversation.model_copy(update=update), params.add_special_tokens
            )
        except ApiError:
            return 0
        return sum(takewhile(bool, map(operator.eq, prompt, other)))

    def _encode_end(self, prompt: Prompt, param: str, add_special: bool, count: int) -> list[int]:
        """The prompt's last tokens. Of a huge text, only the end is tokenized."""
        if isinstance(prompt, str):
            end = prompt[-_MAX_TOKEN_LENGTH * min(count + 1024, 2 * self._max_positions) :]
            prompt = self.tokenizer.encode(end, add_special_tokens=add_special)
        return self.encode(prompt[-count:], param, add_special)

    def _encode_all(
        self,
        sent: list[Prompt],
        param: str,
        params: GenerationParams,
        num_scores: int | None,
        *,
        is_chat: bool,
    ) -> list[list[int]]:
        add_special = (
            not is_chat if params.add_special_tokens is None else params.add_special_tokens
        )
        prompts, total, num_copies = [], 0, params.n * (1 + (num_scores or 0))
        for prompt in sent:
            if count := params.truncate_prompt_tokens:
                ids = self._encode_end(prompt, param, add_special, count)
            else:
                ids = self.encode(prompt, param, add_special)
            prompts.append(ids)
            if not ids:
                raise ApiError(400, f"{param}: the prompt has no tokens.", param=param)
            if (total := total + len(ids) * num_copies) > MAX_TOTAL_TOKENS:
                problem = (
                    f"{param}: the prompts' tokens, times n and times the logprobs that are "
                    f"echoed, exceed {MAX_TOTAL_TOKENS:,}; split the request."
                )
                raise ApiError(400, problem, param=param)
        return prompts

    def _prepare(
        self,
        prompts: list[list[int]],
        params: GenerationParams,
        labels: Labels,
        adapter: Adapter | None,
        constraint: Constraint | None,
        logprobs: Logprobs,
        *,
        echo: bool = False,
    ) -> PreparedRequest:
        grammar, vocab_size = constraint.grammar if constraint else None, self.tokenizer.vocab_size
        sampling = make_sampling(params, self._defaults, vocab_size, logprobs.most, grammar)
        if len(sampling.allowed_ids) * len(prompts) * params.n > MAX_TOTAL_TOKENS:
            problem = f"allowed_token_ids: times the choices, they exceed {MAX_TOTAL_TOKENS:,}."
            raise ApiError(400, problem, param="allowed_token_ids")
        is_scored = logprobs.of_prompt is not None or (echo and logprobs.of_output is not None)
        self.check_ids(params.stop_token_ids, "stop_token_ids")
        stop_ids = frozenset(params.stop_token_ids)
        if sampling.grammar:  # A completed grammar allows only EOS, so ignore_eos cannot apply.
            stop_ids |= self.tokenizer.eos_ids or {*self.tokenizer.grammar_vocabulary().eos_tokens}
        elif not params.ignore_eos:
            stop_ids |= self.tokenizer.eos_ids
        generations = [
            Generation(
                labels=labels,
                prompt=prompt,
                max_tokens=params.max_tokens,
                sampling=replace(sampling, choice=choice),
                stop_ids=stop_ids,
                priority=params.priority,
                salt=params.cache_salt,
                wants_prompt_logprobs=is_scored and choice == 0,
                adapter=adapter,
            )
            for prompt in prompts
            for choice in range(params.n)
        ]
        return PreparedRequest(
            id=labels.response_id,
            created=int(time.time()),
            model=adapter.name if adapter else self.name,
            generations=generations,
            n=params.n,
            stream=params.stream,
            stop_strings=params.stop,
            keeps_stop=params.include_stop_str_in_output,
            skips_special_tokens=params.skip_special_tokens,
            constraint=constraint,
            router_hints=params.router_hints,
            num_logprobs=logprobs.of_output,
            num_prompt_logprobs=logprobs.of_prompt,
            streams_arguments=self._streams_arguments,
        )


def _check_tool_choice(conversation: Conversation) -> None:
    choice, known = conversation.tool_choice, {tool.function.name for tool in conversation.tools}
    for name in choice.names or []:
        if name not in known:
            raise ApiError(400, f"tool_choice: {name!r:.200} is not in tools.", param="tool_choice")
    if choice.mode == "required" and not conversation.offered_tools:
        raise ApiError(400, "tool_choice: there is no tool to require.", param="tool_choice")
