"""Whether results agree with what is expected or with an earlier run, and where they first differ."""
