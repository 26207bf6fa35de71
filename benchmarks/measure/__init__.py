"""Checks and times the rows, through dynfuse and through its peers."""
