// row x16, 1 to a row: y (softmax).
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
// The hint says that the code is already vectorised, so the runtime doesn't pack work-items together.
#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1), vec_type_hint(float16))) void
typedef int index_t;

#define THREADS 1
#define PARTS 1
#define SLOTS 1
#define BLOCKS 2

#define TENSORS \
  global const float *restrict scores_, \
  global float *restrict y_
#define ARGUMENTS scores_, y_

INLINE float combine_total0(float a, float b) {
  const float v0 = ((b > a) | (b != b)) ? b : a;
  return v0;
}

INLINE float combine_total1(float a, float b) {
  const float v0 = a + b;
  return v0;
}

// 2^whole * 2^fraction, where the first is an exponent field and the second a polynomial.
INLINE float16 fast_exp2_x16(float16 x) {
  x = x < -127.0f ? (float16)(-127.0f) : x;
  x = x > 128.0f ? (float16)128.0f : x;
  const float16 shifted = x + 12583039.0f;  // 1.5 * 2^23 + 127: the low bits become the biased exponent
  const float16 fraction = x - (shifted - 12583039.0f);
  float16 power = 1.5353362e-4f;
  power = fma(power, fraction, (float16)1.3398874e-3f);
  power = fma(power, fraction, (float16)9.6184373e-3f);
  power = fma(power, fraction, (float16)5.5503324e-2f);
  power = fma(power, fraction, (float16)2.4022648e-1f);
  power = fma(power, fraction, (float16)6.9314718e-1f);
  power = fma(power, fraction, (float16)1.0f);
  return power * as_float16(as_uint16(shifted) << 23);
}

KERNEL run(TENSORS) {
  const uint thread = get_local_id(0);
  const index_t group = get_group_id(0), block = group % BLOCKS, split = group / BLOCKS;
  const index_t row_strip = block * SLOTS + thread / PARTS, part = thread % PARTS;

  float16 kept0[1];
  float16 kept1[1];
  float16 running_total0 = (float16)((-INFINITY));
  for (index_t step = 0; step < 1; step++) {
    const float16 v0 = vload16(0, scores_ + (row_strip * 16));
    kept0[step] = v0;
    const float16 v1 = ((v0 > running_total0) | (v0 != v0)) ? v0 : running_total0;
    running_total0 = v1;
  }
  float total0 = combine_total0(combine_total0(combine_total0(combine_total0(running_total0.s0, running_total0.s1), combine_total0(running_total0.s2, running_total0.s3)), combine_total0(combine_total0(running_total0.s4, running_total0.s5), combine_total0(running_total0.s6, running_total0.s7))), combine_total0(combine_total0(combine_total0(running_total0.s8, running_total0.s9), combine_total0(running_total0.sa, running_total0.sb)), combine_total0(combine_total0(running_total0.sc, running_total0.sd), combine_total0(running_total0.se, running_total0.sf))));

  float16 running_total1 = (float16)(0.0f);
  for (index_t step = 0; step < 1; step++) {
    const float16 v2 = kept0[step] - (float16)(total0);
    const float16 v3 = v2 * (float16)(1.442695f);
    const float16 v4 = fast_exp2_x16(v3);
    kept1[step] = v4;
    const float16 v5 = running_total1 + v4;
    running_total1 = v5;
  }
  float total1 = combine_total1(combine_total1(combine_total1(combine_total1(running_total1.s0, running_total1.s1), combine_total1(running_total1.s2, running_total1.s3)), combine_total1(combine_total1(running_total1.s4, running_total1.s5), combine_total1(running_total1.s6, running_total1.s7))), combine_total1(combine_total1(combine_total1(running_total1.s8, running_total1.s9), combine_total1(running_total1.sa, running_total1.sb)), combine_total1(combine_total1(running_total1.sc, running_total1.sd), combine_total1(running_total1.se, running_total1.sf))));

  const float v6 = 1.0f / total1;
  for (index_t step = 0; step < 1; step++) {
    const float16 v7 = kept1[step] * (float16)(v6);
    vstore16(v7, 0, y_ + (row_strip * 16));
  }
}
