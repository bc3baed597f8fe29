"""Workers and ranks as actors of a Ray cluster."""
