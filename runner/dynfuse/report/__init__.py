"""What people see: terminal output, HTML pages and CSV."""
