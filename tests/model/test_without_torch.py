"""A gateway reads every family's config and tokenizer without torch, as a worker does with it."""

import subprocess
import sys

from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from tests.gguf_files import write_gguf
from tests.tiny import FAMILIES, write_checkpoint

GATEWAY = """
import sys
from baton.launch.light_imports import import_libraries_lightly

import_libraries_lightly()
from baton.api.served import ServedModel
from baton.model.checkpoint import Checkpoint
from baton.model.config import read_config
from baton.settings import Settings

assert "gguf" in sys.modules and "mistral_common" not in sys.modules
for folder in sys.argv[1:]:
    ServedModel(Settings(model=folder), Checkpoint.find(folder))
    print(read_config(Checkpoint.find(folder)))
assert "torch" not in sys.modules
import baton.model.adapters
"""


def test_every_family_has_the_same_spec_in_a_process_without_torch(tmp_path):
    folders = [str(write_checkpoint(tmp_path / family, family)) for family in FAMILIES]
    folders.append(str(write_gguf(tmp_path, "gemma3_text")[0]))
    lines = subprocess.check_output([sys.executable, "-c", GATEWAY, *folders], text=True)
    assert lines.splitlines() == [str(read_config(Checkpoint.find(folder))) for folder in folders]
