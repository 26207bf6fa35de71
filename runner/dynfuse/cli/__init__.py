"""The command line. A command imports the compiler only when it runs, so that `--help` is instant."""
