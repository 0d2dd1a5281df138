"""What the tests share. `graphs` and `llama` run inside a host process; see `process`."""
