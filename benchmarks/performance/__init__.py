"""Measures what docs/performance.md reports, and writes that page. Run it with `make bench`."""
