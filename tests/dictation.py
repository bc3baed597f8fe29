"""Makes a random model say given texts, by a grammar that the API does not know of."""

import json

from msgspec.structs import replace

from baton.api.served import ServedModel
from baton.core.protocol.step import Sampling


def dictate(monkeypatch, reply_to):
    """`reply_to` gets the text of each chat's prompt. Returns a list that collects those."""
    prepare, prompts = ServedModel.prepare_chat, []

    def prepare_dictated(model, *arguments, **options):
        prepared = prepare(model, *arguments, **options)
        (generation,) = prepared.generations
        prompts.append(model.tokenizer.decode(generation.prompt))
        sampling = Sampling(grammar=f"start: {json.dumps(reply_to(prompts[-1]))}")
        prepared.generations[0] = replace(generation, sampling=sampling)
        return prepared

    monkeypatch.setattr(ServedModel, "prepare_chat", prepare_dictated)
    return prompts
