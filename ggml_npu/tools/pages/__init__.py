"""A command's result, as text for a terminal or as one self-contained HTML page."""
