"""Large models and mixtures of experts."""
