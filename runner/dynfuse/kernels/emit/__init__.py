"""What all families share. Expressions become OpenCL C, a vector of lanes at a time."""
