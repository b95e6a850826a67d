"""What is in the shards?"""
