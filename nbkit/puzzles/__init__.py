"""ARC-style puzzles."""
