"""`baton run-batch`: serves a file of requests in OpenAI's batch format."""
