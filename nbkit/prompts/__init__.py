"""Prompts for reinforcement learning."""
