"""The commands, grouped like the functions in `glaucofed.api`. Their docstrings are the text of `--help`."""
