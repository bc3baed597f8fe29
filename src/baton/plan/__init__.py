"""`baton plan`: which split of so many workers serves a load best."""
