"""Makes the synthetic samples. Run `python -m data_samples.generate`."""
