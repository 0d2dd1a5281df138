"""Ways to get the plugin into a ggml program."""
