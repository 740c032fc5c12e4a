"""Read label sheets, and join their rows to the files of a site."""
