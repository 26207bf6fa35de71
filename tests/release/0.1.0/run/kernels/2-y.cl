// row x4, 4 to a row: y (softmax).
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
typedef int index_t;

#define THREADS 256
#define PARTS 4
#define SLOTS 64
#define BLOCKS 1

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

KERNEL run(TENSORS) {
  local float total0_shares[THREADS] __attribute__((aligned(16)));
  local float total1_shares[THREADS] __attribute__((aligned(16)));
  const uint thread = get_local_id(0);
  const index_t group = get_group_id(0), block = group % BLOCKS, split = group / BLOCKS;
  const index_t row_strip = block * SLOTS + thread / PARTS, part = thread % PARTS;

  float4 kept0[1];
  float4 kept1[1];
  float4 running_total0 = (float4)((-INFINITY));
  UNROLL for (index_t step = 0; step < 1; step++) {
    const int v0 = min((int)(row_strip), (int)(3));
    const float4 v1 = *(global const float4 *)(scores_ + (v0 * 16 + part * 4));
    kept0[step] = v1;
    const float4 v2 = ((v1 > running_total0) | (v1 != v1)) ? v1 : running_total0;
    running_total0 = v2;
  }
  float total0 = combine_total0(combine_total0(running_total0.s0, running_total0.s1), combine_total0(running_total0.s2, running_total0.s3));
  {
    local float *shares = (local float *)total0_shares;
    shares[thread] = total0;
    barrier(CLK_LOCAL_MEM_FENCE);
    shares += thread - thread / 1 % 4 * 1;
    total0 = shares[0];
    UNROLL for (int other = 1; other < 4; other++)
      total0 = combine_total0(total0, shares[other * 1]);
  }

  float4 running_total1 = (float4)(0.0f);
  UNROLL for (index_t step = 0; step < 1; step++) {
    const float4 v3 = kept0[step] - (float4)(total0);
    const float4 v4 = v3 * (float4)(1.442695f);
    const float4 v5 = exp2(v4);
    kept1[step] = v5;
    const float4 v6 = running_total1 + v5;
    running_total1 = v6;
  }
  float total1 = combine_total1(combine_total1(running_total1.s0, running_total1.s1), combine_total1(running_total1.s2, running_total1.s3));
  {
    local float *shares = (local float *)total1_shares;
    shares[thread] = total1;
    barrier(CLK_LOCAL_MEM_FENCE);
    shares += thread - thread / 1 % 4 * 1;
    total1 = shares[0];
    UNROLL for (int other = 1; other < 4; other++)
      total1 = combine_total1(total1, shares[other * 1]);
  }

  const float v7 = 1.0f / total1;
  UNROLL for (index_t step = 0; step < 1; step++) {
    const float4 v8 = kept1[step] * (float4)(v7);
    const int v9 = - row_strip + 3 >= 0;
    const int v10 = min((int)(row_strip), (int)(3));
    if (v9) *(global float4 *)(y_ + (v10 * 16 + part * 4)) = v8;
  }
}
