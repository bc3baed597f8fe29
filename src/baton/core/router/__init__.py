"""A gateway's state machine. It places streams on workers, and resumes them when one is lost."""
