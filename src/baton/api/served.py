"""The model as clients see it: turns their requests into generations for the router.

The methods that are not coroutines render and tokenize, so they must run off the event loop.
"""

import dataclasses
import operator
import secrets
import time
from collections.abc import Collection
from itertools import takewhile

from msgspec.structs import replace

from baton.api.adapters import Adapters
from baton.api.assistant import THINK, ParserConfig
from baton.api.conversation import ChatMessage, Conversation
from baton.api.echo import make_echo
from baton.api.errors import ApiError
from baton.api.grammar_trials import GrammarTrials
from baton.api.grammars import Constraint, check_grammar, find_constraint
from baton.api.params import MAX_GENERATIONS, MAX_TOTAL_TOKENS, GenerationParams, Prompt
from baton.api.prepared import PreparedRequest
from baton.api.template import ChatTemplate
from baton.api.tool_formats import FORCED
from baton.core.protocol.messages import Generation, Labels
from baton.core.protocol.step import Adapter, Sampling
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.tokenizer import Tokenizer
from baton.settings import Settings


class ServedModel:
    def __init__(
        self, settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer | None = None
    ) -> None:
        config = read_config(checkpoint)
        self.name = settings.served_model_name or settings.model
        self.adapters = Adapters(self.name, config, settings.lora_modules or {})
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
        # "qwen3" and "deepseek_r1" are vLLM's names, and select the same parser as "auto".
        self._parses_reasoning = settings.reasoning_parser != "none"
        self._defaults = checkpoint.read_json("generation_config.json")

    def prepare_chat(
        self,
        conversation: Conversation,
        params: GenerationParams,
        labels: Labels,
        *,
        logprobs: int | None = None,
        separates_reasoning: bool = True,
        includes_reasoning: bool = True,
    ) -> PreparedRequest:
        adapter = self.adapters.find(params.model)
        _check_tool_choice(conversation)
        must_call = conversation.tool_choice.mode == "required"
        if must_call:  # A stop could cut the call short, so stops are validated and then dropped.
            self.check_ids(params.stop_token_ids, "stop_token_ids")
            params = params.model_copy(update={"stop": [], "stop_token_ids": []})
        text = self.template.render(conversation)
        prompts = self._encode_all([text], "messages", bool(params.add_special_tokens), params.n)
        constraint = find_constraint(params, conversation)
        # Under a grammar, the model writes no reasoning, and no tool calls but the required ones.
        may_think = self._parses_reasoning and separates_reasoning and not constraint
        may_call = conversation.offered_tools and not constraint
        tool_format = self.template.tool_format
        config = ParserConfig(
            may_think=may_think,
            is_thinking=may_think and text.rstrip().endswith(THINK),
            shows_thought=includes_reasoning,
            tool_format=FORCED if must_call else tool_format if may_call else None,
            tool_names=frozenset(tool.function.name for tool in conversation.offered_tools),
            many_calls=conversation.allows_many_calls,
            id_length=tool_format.id_length,
        )
        prepared = self._prepare(prompts, params, labels, adapter, constraint, logprobs)
        length = self._measure_system_prompt(conversation, prompts[0], params)
        return dataclasses.replace(
            prepared,
            generations=[replace(own, system_length=length) for own in prepared.generations],
            parser_config=config,
            # The first space matters if the reply continues a message or must match a grammar.
            strips_first_space=not (conversation.continue_final_message or constraint),
        )

    def prepare_prompts(
        self,
        sent: list[Prompt],
        params: GenerationParams,
        labels: Labels,
        *,
        logprobs: int | None = None,
        echo: bool = False,
    ) -> PreparedRequest:
        adapter = self.adapters.find(params.model)
        if len(sent) * params.n > MAX_GENERATIONS:
            problem = f"n: a request may have {MAX_GENERATIONS:,} choices, over all prompts."
            raise ApiError(400, problem, param="n")
        num_copies = params.n * (1 + (logprobs or 0) * echo)
        prompts = self._encode_all(
            sent, "prompt", params.add_special_tokens is not False, num_copies
        )
        constraint = find_constraint(params)
        prepared = self._prepare(prompts, params, labels, adapter, constraint, logprobs, echo=echo)
        if not echo:
            return prepared
        echoes = tuple(
            make_echo(prompt, ids, self.tokenizer, skip_special=params.skip_special_tokens)
            for prompt, ids in zip(sent, prompts, strict=True)
        )
        return dataclasses.replace(prepared, echoes=echoes)

    async def check_grammar(self, prepared: PreparedRequest) -> None:
        """Every request must pass this before a worker sees it. The wait occupies no thread."""
        if prepared.constraint:
            await check_grammar(*prepared.constraint, self._trials)

    def encode(self, prompt: Prompt, param: str, add_special_tokens: bool) -> list[int]:
        if isinstance(prompt, str):
            if self.tokenizer.is_far_beyond(prompt, self._max_positions):
                raise ApiError(
                    400,
                    f"The prompt ({len(prompt):,} characters) cannot fit into the model's "
                    f"{self._max_positions:,} tokens.",
                    param=param,
                    code="context_length_exceeded",
                )
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        self.check_ids(prompt, param)
        return prompt

    def check_ids(self, ids: Collection[int], param: str) -> None:
        last = self.tokenizer.vocab_size - 1
        for id in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= id <= last:
                problem = f"{param}: token id {id!s:.30} is not between 0 and {last}."
                raise ApiError(400, problem, param=param)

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
            text = self.template.render(conversation.model_copy(update=update))
            other = self.encode(text, "messages", bool(params.add_special_tokens))
        except ApiError:
            return 0
        return sum(takewhile(bool, map(operator.eq, prompt, other)))

    def _encode_all(
        self, sent: list[Prompt], param: str, add_special_tokens: bool, num_copies: int
    ) -> list[list[int]]:
        prompts, total = [], 0
        for prompt in sent:
            prompts.append(ids := self.encode(prompt, param, add_special_tokens))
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
        logprobs: int | None,
        *,
        echo: bool = False,
    ) -> PreparedRequest:
        sampling = self._sampling(params, logprobs, constraint.grammar if constraint else None)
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
                wants_prompt_logprobs=echo and logprobs is not None and choice == 0,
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
        )

    def _sampling(
        self, params: GenerationParams, logprobs: int | None, grammar: str | None
    ) -> Sampling:
        def given(name: str, fallback: float) -> float:
            values = (getattr(params, name), self._defaults.get(name))
            return float(next((value for value in values if value is not None), fallback))

        bias = {int(id): value for id, value in params.logit_bias.items()}
        self.check_ids(bias, "logit_bias")
        top_k = given("top_k", 0)
        return Sampling(
            temperature=given("temperature", 1),
            top_p=given("top_p", 1),
            top_k=int(top_k) if 0 < top_k < self.tokenizer.vocab_size else 0,
            min_p=given("min_p", 0),
            seed=secrets.randbits(63) if params.seed is None or params.seed == -1 else params.seed,
            logprobs=logprobs,
            presence_penalty=float(params.presence_penalty),
            frequency_penalty=float(params.frequency_penalty),
            repetition_penalty=given("repetition_penalty", 1),
            logit_bias=tuple((id, float(value)) for id, value in bias.items()),
            min_tokens=params.min_tokens,
            grammar=grammar,
        )


def _check_tool_choice(conversation: Conversation) -> None:
    choice, known = conversation.tool_choice, {tool.function.name for tool in conversation.tools}
    for name in choice.names or []:
        if name not in known:
            raise ApiError(400, f"tool_choice: {name!r:.200} is not in tools.", param="tool_choice")
    if choice.mode == "required" and not conversation.offered_tools:
        raise ApiError(400, "tool_choice: there is no tool to require.", param="tool_choice")
