"""Measurements, and the models that they and the demo use. Run them with `python -m`."""
