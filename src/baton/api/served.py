"""The model as clients see it: turns their requests into generations for the router.

The methods that are not coroutines render and tokenize, so they belong off the event loop.
"""

import secrets
import time
import uuid
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from baton.api.adapters import Adapters
from baton.api.assistant import THINK, ParserConfig
from baton.api.conversation import Conversation
from baton.api.echo import Echo, make_echo
from baton.api.errors import ApiError
from baton.api.grammar_trials import GrammarTrials
from baton.api.grammars import check_grammar, find_constraint
from baton.api.prepared import PreparedRequest
from baton.api.schemas import (
    MAX_GENERATIONS,
    MAX_TOTAL_TOKENS,
    ChatBody,
    CompletionBody,
    GenerationBody,
    Prompt,
)
from baton.api.template import ChatTemplate
from baton.api.tool_formats import FORCED
from baton.core.protocol.messages import Generation, Labels
from baton.core.protocol.step import Sampling
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.model.tokenizer import Tokenizer
from baton.settings import Settings

_DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI's


class ServedModel:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        config = read_config(checkpoint)
        self.name = settings.served_model_name or settings.model
        self.adapters = Adapters(self.name, config, settings.lora_modules or {})
        self.created = int(time.time())
        self.tokenizer = Tokenizer(checkpoint, config.vocab_size)
        self.template = ChatTemplate(self.tokenizer, settings)
        self.fingerprint = {
            "tokenizer": self.tokenizer.digest,
            "vocabulary size": str(config.vocab_size),
        }
        self._trials = GrammarTrials(self.tokenizer.describe_for_grammars)
        self._max_positions = config.max_positions
        self._reasoning_parser = settings.reasoning_parser
        self._defaults = checkpoint.read_json("generation_config.json")

    def prepare(self, body: ChatBody | CompletionBody, client_id: str | None) -> PreparedRequest:
        """The request must still pass `check_grammar` before any worker sees it."""
        adapter = self.adapters.find(body.model)
        max_tokens = _first(body.max_completion_tokens, body.max_tokens)
        parser_config: ParserConfig | None = None
        echoes: tuple[Echo, ...] = ()
        if isinstance(body, ChatBody):
            _check_tool_choice(body)
            if body.tool_choice.mode == "required":  # A stop would break what the grammar ensures.
                self.check_ids(body.stop_token_ids, "stop_token_ids")
                body = body.model_copy(update={"stop": [], "stop_token_ids": []})
            id, text = f"chatcmpl-{uuid.uuid4().hex}", self.template.render(body)
            logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
            prompts = self._encode_all([text], "messages", bool(body.add_special_tokens), body.n)
            constraint = find_constraint(body)
            parser_config = self._parser_config(body, text, is_constrained=bool(constraint))
        else:
            if len(body.prompt) * body.n > MAX_GENERATIONS:
                problem = f"n: a request may have {MAX_GENERATIONS:,} choices, over all prompts."
                raise ApiError(400, problem, param="n")
            id, adds = f"cmpl-{uuid.uuid4().hex}", body.add_special_tokens is not False
            logprobs, max_tokens = body.logprobs, _first(max_tokens, _DEFAULT_COMPLETION_TOKENS)
            num_copies = body.n * (1 + (logprobs or 0) * body.echo)
            prompts = self._encode_all(body.prompt, "prompt", adds, num_copies)
            constraint = find_constraint(body)
            if body.echo:
                echoes = tuple(
                    make_echo(sent, ids, self.tokenizer, skip_special=body.skip_special_tokens)
                    for sent, ids in zip(body.prompt, prompts, strict=True)
                )
        sampling = self._sampling(body, logprobs, constraint[1] if constraint else None)
        self.check_ids(body.stop_token_ids, "stop_token_ids")
        stop_ids = frozenset(body.stop_token_ids)
        if sampling.grammar:  # Once it is complete, there is nothing but EOS to write.
            stop_ids |= self.tokenizer.eos_ids or {*self.tokenizer.grammar_vocabulary().eos_tokens}
        elif not body.ignore_eos:
            stop_ids |= self.tokenizer.eos_ids
        generations = [
            Generation(
                labels=Labels(id, client_id),
                prompt=prompt,
                max_tokens=max_tokens,
                sampling=replace(sampling, choice=choice),
                stop_ids=stop_ids,
                priority=body.priority,
                salt=body.cache_salt,
                scores_prompt=body.echo and logprobs is not None and choice == 0,
                adapter=adapter,
            )
            for prompt in prompts
            for choice in range(body.n)
        ]
        name = adapter.name if adapter else self.name
        return PreparedRequest(
            id, int(time.time()), name, body, generations, parser_config, echoes, constraint
        )

    async def check_grammar(self, prepared: PreparedRequest) -> None:
        """Refuses a request whose grammar cannot be enforced. The wait occupies no thread."""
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

    def _sampling(
        self, body: GenerationBody, logprobs: int | None, grammar: str | None
    ) -> Sampling:
        def given(name: str, fallback: float) -> float:
            return float(_first(getattr(body, name), self._defaults.get(name), fallback))

        bias = {int(id): value for id, value in body.logit_bias.items()}
        self.check_ids(bias, "logit_bias")
        top_k = given("top_k", 0)
        return Sampling(
            temperature=given("temperature", 1),
            top_p=given("top_p", 1),
            top_k=int(top_k) if 0 < top_k < self.tokenizer.vocab_size else 0,
            min_p=given("min_p", 0),
            seed=secrets.randbits(63) if body.seed is None or body.seed == -1 else body.seed,
            logprobs=logprobs,
            presence_penalty=float(body.presence_penalty),
            frequency_penalty=float(body.frequency_penalty),
            repetition_penalty=given("repetition_penalty", 1),
            logit_bias=tuple((id, float(value)) for id, value in bias.items()),
            min_tokens=body.min_tokens,
            grammar=grammar,
        )

    def _parser_config(self, body: ChatBody, prompt: str, *, is_constrained: bool) -> ParserConfig:
        """Constrained output is what the grammar says and nothing else: no thought, no markers."""
        parser, tool_format = self._reasoning_parser, self.template.tool_format
        may_think = parser != "none" and body.separate_reasoning and not is_constrained
        is_forced = body.tool_choice.mode == "required"
        may_call = bool(body.offered_tools) and not is_constrained
        return ParserConfig(
            may_think=may_think,
            is_thinking=may_think and prompt.rstrip().endswith(THINK),
            shows_thought=body.include_reasoning,
            tool_format=FORCED if is_forced else tool_format if may_call else None,
            tool_names=frozenset(tool.function.name for tool in body.offered_tools),
            many_calls=body.allows_many_calls,
            id_length=tool_format.id_length,
        )


def _check_tool_choice(conversation: Conversation) -> None:
    choice, known = conversation.tool_choice, {tool.function.name for tool in conversation.tools}
    for name in choice.names or []:
        if name not in known:
            raise ApiError(400, f"tool_choice: {name!r:.200} is not in tools.", param="tool_choice")
    if choice.mode == "required" and not conversation.offered_tools:
        raise ApiError(400, "tool_choice: there is no tool to require.", param="tool_choice")


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
