"""Run folders: where each goes, and the report and the lock that it holds."""
