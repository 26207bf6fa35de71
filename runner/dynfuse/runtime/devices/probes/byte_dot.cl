// As kernels declare those of cl_khr_integer_dot_product, which a compiler for OpenCL C 1.2 may not take.
__attribute__((overloadable)) uint dot_4x8packed_uu_uint(uint, uint);
__attribute__((overloadable)) int dot_4x8packed_us_int(uint, uint);
__attribute__((overloadable)) int dot_4x8packed_su_int(uint, uint);
__attribute__((overloadable)) int dot_4x8packed_ss_int(uint, uint);

kernel void run(global const uint *x, global int4 *y) {
  const uint a = x[0], b = x[1];
  *y = (int4)((int)dot_4x8packed_uu_uint(a, b), dot_4x8packed_us_int(a, b), dot_4x8packed_su_int(a, b), dot_4x8packed_ss_int(a, b));
}
