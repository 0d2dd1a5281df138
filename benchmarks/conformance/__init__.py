"""Runs upstream's own test programs against the plugin: `make conformance`."""
