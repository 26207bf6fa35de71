"""Where a tensor's elements come from. Shapes and dtypes are known early, and elements are loaded late."""
