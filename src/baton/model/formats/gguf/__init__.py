"""GGUF, llama.cpp's format, which holds a model's options, tokenizer and tensors in one file.

Only `tensors` and `blocks` import torch, which a gateway does without.
"""
