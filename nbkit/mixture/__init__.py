"""Weighted mixtures of token shards."""
