"""What is in a set of puzzles, and how did a model do on it?"""
