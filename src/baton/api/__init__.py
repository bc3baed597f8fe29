"""The OpenAI API: request schemas, prompts, text streams and replies."""
