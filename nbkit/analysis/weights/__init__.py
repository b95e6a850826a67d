"""Which weights should a mixture have?"""
