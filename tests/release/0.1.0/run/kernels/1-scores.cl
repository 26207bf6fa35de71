// map x4: scores/mul.1 (mul), scores (add).
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) void
typedef int index_t;

#define THREADS 256
#define VECTORS 16
#define TAIL 0
#define VECTORS_PER_ITEM 1

#define TENSORS \
  global const float *restrict x_, \
  global const float *restrict bias_, \
  global float *restrict scores_
#define ARGUMENTS x_, bias_, scores_

INLINE void compute(TENSORS, index_t vector) {
  const int v0 = min((int)(vector), (int)(15));
  const float4 v1 = *(global const float4 *)(x_ + (v0 * 4));
  const float4 v2 = v1 * (float4)(0.5f);
  const int v3 = as_int(as_uint(v0) % 4);
  const float4 v4 = *(global const float4 *)(bias_ + (v3 * 4));
  const float4 v5 = v2 + v4;
  const int v6 = - vector + 15 >= 0;
  if (v6) *(global float4 *)(scores_ + (v0 * 4)) = v5;
}

KERNEL run(TENSORS) {
  const index_t group = get_group_id(0), thread = get_local_id(0);
  compute(ARGUMENTS, group * THREADS * VECTORS_PER_ITEM + thread);
}
