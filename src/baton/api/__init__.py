"""Turns HTTP bodies into tokens for the router, and generated tokens into replies.

    bytes -> Dialect.parse -> ServedModel.prepare_* -> PreparedRequest -> router
    router -> tokens -> Choice -> Delta of output events -> Dialect.encode_* -> bytes

Only `dialects/` knows the wire formats. Everything between its two ends is shared by all of them.
"""
