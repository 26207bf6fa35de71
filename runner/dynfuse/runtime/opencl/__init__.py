"""The launcher that every device has."""
