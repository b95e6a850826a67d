"""What the three loaders share: devices, prefetching, and their place in a stream."""
