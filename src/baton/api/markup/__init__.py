"""How models mark their reasoning and their tool calls.

`formats.py` describes each family's markup as data. The parser (`assistant.py`), the text of past
calls (`spelling.py`) and the grammar of strict calls (`grammar.py`) all derive from it.
"""
