"""`nbkit tokenize`: from text, code and records to shards."""
