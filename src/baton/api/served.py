"""The model as clients see it: turns their requests into generations for the router."""

import secrets
import time
import uuid
from dataclasses import dataclass
from typing import Any

from baton.api.errors import ApiError
from baton.api.schemas import ChatBody, CompletionBody, GenerationBody
from baton.api.tokenizer import Tokenizer
from baton.core.messages import Generation, Labels
from baton.core.step import Sampling
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.settings import Settings

_DEFAULT_COMPLETION_TOKENS = 16  # as OpenAI's


@dataclass(frozen=True)
class Order:
    """A request that is valid and tokenized."""

    id: str
    created: int
    model: str
    body: ChatBody | CompletionBody
    generations: list[Generation]  # one for each choice


class ServedModel:
    def __init__(self, settings: Settings, checkpoint: Checkpoint) -> None:
        config = read_config(checkpoint)
        self.name = settings.served_model_name or settings.model
        self.created = int(time.time())
        self.tokenizer = Tokenizer(checkpoint, settings.chat_template)
        self.vocab_size = config.vocab_size
        self.fingerprint = {
            "tokenizer": self.tokenizer.digest,
            "vocabulary size": str(config.vocab_size),
        }
        self._defaults = checkpoint.read_json("generation_config.json")
        eos = self._defaults.get("eos_token_id")
        eos = checkpoint.read_json("config.json").get("eos_token_id") if eos is None else eos
        eos_ids = [*(eos if isinstance(eos, list) else [eos]), self.tokenizer.eos_id]
        self.eos_ids = frozenset(id for id in eos_ids if id is not None)

    def prepare(self, body: ChatBody | CompletionBody, client_id: str | None) -> Order:
        """This renders and tokenizes, so it belongs off the event loop."""
        if body.model not in (None, "", self.name):
            problem = f"The model {body.model!r} does not exist; this server has {self.name!r}."
            raise ApiError(404, problem, param="model", code="model_not_found")
        max_tokens = _first(body.max_completion_tokens, body.max_tokens)
        if isinstance(body, ChatBody):
            id, prompt = f"chatcmpl-{uuid.uuid4().hex}", self._chat_prompt(body)
            logprobs = body.top_logprobs if body.logprobs or body.top_logprobs else None
        else:
            id, prompt = f"cmpl-{uuid.uuid4().hex}", self._completion_prompt(body)
            logprobs, max_tokens = body.logprobs, _first(max_tokens, _DEFAULT_COMPLETION_TOKENS)
        generation = Generation(
            labels=Labels(id, client_id),
            prompt=prompt,
            max_tokens=max_tokens,
            sampling=self._sampling(body, logprobs),
            stop_ids=frozenset() if body.ignore_eos else self.eos_ids,
            priority=body.priority,
        )
        return Order(id, int(time.time()), self.name, body, [generation])

    def _chat_prompt(self, body: ChatBody) -> list[int]:
        messages = [message.model_dump(exclude_none=True) for message in body.messages]
        text = self.tokenizer.render_chat(messages)
        return self._checked(self.tokenizer.encode(text, add_special_tokens=False), "messages")

    def _completion_prompt(self, body: CompletionBody) -> list[int]:
        prompt = body.prompt
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=True)
        return self._checked(prompt, "prompt")

    def _checked(self, prompt: list[int], param: str) -> list[int]:
        if not prompt:
            raise ApiError(400, f"{param}: the prompt has no tokens.", param=param)
        for id in (min(prompt), max(prompt)):
            if not 0 <= id < self.vocab_size:
                problem = f"{param}: token id {id} is not between 0 and {self.vocab_size - 1}."
                raise ApiError(400, problem, param=param)
        return prompt

    def _sampling(self, body: GenerationBody, logprobs: int | None) -> Sampling:
        top_k = _first(body.top_k, self._defaults.get("top_k"), 0)
        return Sampling(
            temperature=float(_first(body.temperature, self._defaults.get("temperature"), 1)),
            top_p=float(_first(body.top_p, self._defaults.get("top_p"), 1)),
            top_k=int(top_k) if 0 < top_k < self.vocab_size else 0,
            seed=_first(body.seed, secrets.randbits(63)),
            logprobs=logprobs,
        )


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)
