"""Cuts a lowered graph into shards and pieces, by what they cost to compile."""
