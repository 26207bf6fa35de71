kernel void square(global const int *values, global int *results) {
  size_t at = get_global_id(0);
  results[at] = values[at] * values[at] + 1;
}
