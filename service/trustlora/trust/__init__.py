"""The optional TRUST score: its algorithm, and the executor that runs it behind ordinary work."""
