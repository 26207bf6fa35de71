"""Sorting and top-k: a tournament of tiles where a work-group holds enough of a row, or else by radix."""
