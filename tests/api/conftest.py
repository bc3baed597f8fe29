import asyncio
import json

import pytest

from baton.api.dialects import ChatCompletions, Completions
from baton.api.dialects.interface import Caller
from baton.api.served import ServedModel
from baton.model.checkpoint import Checkpoint
from baton.settings import Settings


class Model:
    """A served model without a server: bodies in, prepared requests out."""

    def __init__(self, folder, **settings):
        self.served = ServedModel(
            Settings(model=str(folder), **settings), Checkpoint.find(str(folder))
        )

    def prepare(self, **body):
        dialect = ChatCompletions if "messages" in body else Completions
        _, prepared = dialect.parse(
            json.dumps(body).encode(), self.served, Caller(max_model_len=100)
        )
        asyncio.run(self.served.check_grammar(prepared))
        return prepared

    def prompt(self, *messages, **body):
        """The text that the model is given."""
        (generation,) = self.prepare(messages=messages, **body).generations
        return self.served.tokenizer.decode(generation.prompt)


@pytest.fixture(scope="session")
def model(tiny_model):
    return Model(tiny_model)


@pytest.fixture
def with_template(tiny_model, tmp_path):
    def load(source, **settings):
        (file := tmp_path / "template.jinja").write_text(source)
        return Model(tiny_model, chat_template=str(file), **settings)

    return load
