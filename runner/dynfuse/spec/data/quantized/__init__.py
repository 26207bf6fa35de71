"""Files of quantised weights, which reach the device as codes and scales."""
