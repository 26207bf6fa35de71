"""Groups, a target and a configuration become launches of OpenCL C."""
