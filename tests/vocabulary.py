"""The tiny checkpoints' tokens. A client needs these, but not the seconds that torch takes."""

SPECIAL_TOKENS = ["<s>", "</s>", "<turn>"]
BOS, EOS = 0, 1
VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
