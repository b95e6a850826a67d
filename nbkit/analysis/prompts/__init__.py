"""What is in the prompts, and what does a length limit cost?"""
