"""Kimi K2, which is DeepSeek-V3 under another model type."""

from baton.model.families import deepseek_v3

ARCHITECTURES, OPTIONS = deepseek_v3.ARCHITECTURES, deepseek_v3.OPTIONS
CONFIG_TYPE = "deepseek_v3"

describe = deepseek_v3.describe
