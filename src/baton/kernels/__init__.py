"""One small interface over three back ends: reference (torch), cpu (C) and cuda (Triton)."""
