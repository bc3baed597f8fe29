"""One worker on several processes: rank 0 has the engine, and the others do as it says."""
