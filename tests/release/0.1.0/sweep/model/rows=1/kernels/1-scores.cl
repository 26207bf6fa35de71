// map x16: scores/mul.1 (mul), scores (add).
#pragma OPENCL FP_CONTRACT OFF
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
// The hint says that the code is already vectorised, so the runtime doesn't pack work-items together.
#define KERNEL kernel __attribute__((reqd_work_group_size(THREADS, 1, 1), vec_type_hint(float16))) void
typedef int index_t;

#define THREADS 1
#define VECTORS 1
#define TAIL 0
#define VECTORS_PER_ITEM 1024

#define TENSORS \
  global const float *restrict x_, \
  global const float *restrict bias_, \
  global float *restrict scores_
#define ARGUMENTS x_, bias_, scores_

INLINE void compute(TENSORS, index_t vector) {
  const float16 v0 = vload16(0, x_ + (0));
  const float16 v1 = v0 * (float16)(0.5f);
  const float16 v2 = vload16(0, bias_ + (0));
  const float16 v3 = v1 + v2;
  vstore16(v3, 0, scores_ + (0));
}

KERNEL run(TENSORS) {
  const index_t group = get_group_id(0), thread = get_local_id(0);
  const index_t end = min((group + 1) * VECTORS_PER_ITEM, (index_t)VECTORS);
  for (index_t vector = group * VECTORS_PER_ITEM; vector < end; vector++) compute(ARGUMENTS, vector);
}
