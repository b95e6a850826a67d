"""The parts of MixtureTuner."""
