{# NVIDIA's instructions, each in one small function. On an emulated target each is emulated in plain OpenCL C,
   which passes values between lanes through the local array `exchange` and must be called by the whole group. #}
{% import "emit/helpers.cl" as helpers %}

{% macro shuffle() %}
{% if target.emulated %}
// Each emulated instruction has barriers, and unrolled loops of them take very long to build.
#undef UNROLL
#define UNROLL
#define DECLARE_EXCHANGE local uint exchange[THREADS * 6]
#define shuffle_xor(value, distance) emulated_shuffle_xor(exchange, value, distance)
float emulated_shuffle_xor(local uint *exchange, float value, int distance) {
  barrier(CLK_LOCAL_MEM_FENCE);
  exchange[get_local_id(0)] = as_uint(value);
  barrier(CLK_LOCAL_MEM_FENCE);
  return as_float(exchange[get_local_id(0) ^ distance]);
}
{% else %}
INLINE float shuffle_xor(float value, int distance) {
  float other;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(distance));
  return other;
}
{% endif %}
{% endmacro %}

{% macro work_item() %}
{% if target.emulated %}
#define RESIDENT(groups)
#define SYNC_WARP barrier(CLK_LOCAL_MEM_FENCE)
#define work_item() ((uint)get_local_id(0))
{% else %}
// Limits the registers, so that this many work-groups fit a compute unit.
#define RESIDENT(groups) asm volatile("{{ RESIDENT_MARK }}" #groups)
#define SYNC_WARP asm volatile("bar.warp.sync -1;" ::: "memory")
// The local id, hidden from the compiler, which would keep all that follows from it in registers for good.
INLINE uint work_item(void) {
  uint id;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
  return id;
}
{% endif %}
{% endmacro %}

{% macro ballot() %}
// A bit for each lane of the warp in which `condition` holds.
INLINE uint ballot(uint condition) {
  uint lanes;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }" : "=r"(lanes) : "r"(condition));
  return lanes;
}
{% endmacro %}

{% macro any_in_warp() %}
{% if target.emulated %}
// The whole work-group votes, so that all of it reaches the barriers of what depends on the result.
#define any_in_warp(condition) emulated_any(exchange, condition)
bool emulated_any(local uint *exchange, bool condition) {
  barrier(CLK_LOCAL_MEM_FENCE);
  exchange[get_local_id(0)] = condition;
  barrier(CLK_LOCAL_MEM_FENCE);
  uint found = 0;
  for (int each = 0; each < THREADS; each++) found |= exchange[each];
  return found;
}
{% else %}
INLINE bool any_in_warp(uint condition) {
  uint found;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(found) : "r"(condition));
  return found;
}
{% endif %}
{% endmacro %}

{% macro mbarriers() %}
// A barrier in local memory that counts arrivals, and flips its phase each time that they are all in.
INLINE void init_barrier(local ulong *at, uint count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"((uint)(size_t)at), "r"(count) : "memory");
}
INLINE void arrive(local ulong *at) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"((uint)(size_t)at) : "memory");
}
INLINE void arrive_after_copies(local ulong *at) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"((uint)(size_t)at) : "memory");
}
INLINE void await_phase(local ulong *at, uint phase) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :: "r"((uint)(size_t)at), "r"(phase) : "memory");
}
{% endmacro %}

{% macro arrival() %}
INLINE void fence_device(void) {
{% if target.emulated %}
  mem_fence(CLK_GLOBAL_MEM_FENCE);
{% else %}
  asm volatile("fence.acq_rel.gpu;" ::: "memory");
{% endif %}
}

// Whether this is the last of `count` work-groups to get here; if so, it sees what the others wrote.
INLINE bool is_last_to_arrive(volatile global int *counter, int count, local int *arrivals) {
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  if (get_local_id(0) == 0) {
    fence_device();
    *arrivals = atomic_inc(counter) + 1;
    if (*arrivals == count) atomic_xchg(counter, 0);
    fence_device();
  }
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
  return *arrivals == count;
}
{% endmacro %}

{% macro prefetches() %}
{% if target.emulated %}
INLINE void prefetch_async(local uint *sink, global const void *from) { *sink = *(global const uchar *)from; }
#define AWAIT_PREFETCHES
{% else %}
// Fills the L1 cache by copying a word to `sink`, which nobody reads.
// Once a pointer has been given to `asm`, the compiler no longer reads through it with ld.global.nc.
INLINE void prefetch_async(local uint *sink, global const void *from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"((uint)(size_t)sink), "l"((size_t)from & ~3ul));
}
#define AWAIT_PREFETCHES asm volatile("cp.async.wait_all;")
{% endif %}
{% endmacro %}

{% macro copies(through_l1, tiles=()) %}
{% for bytes in tiles | map(attribute="piece_bytes") | unique if bytes < 16 %}
// For rows that are only aligned to {{ bytes }} bytes. Such a copy always passes through the L1 cache.
INLINE void copy_async_{{ bytes }}(local uint4 *shared, uint to, global const void *from, int size) {
  {% if target.emulated %}
  for (int each = 0; each < {{ bytes }}; each++) ((local uchar *)shared)[to + each] = each < size ? ((global const uchar *)from)[each] : 0;
  {% else %}
  asm volatile("cp.async.ca.shared.global [%0], [%1], {{ bytes }}, %2;" :: "r"((uint)(size_t)shared + to), "l"(from), "r"(size));
  {% endif %}
}
{% endfor %}
{% if target.emulated %}
INLINE void copy_async(local uint4 *shared, uint to, global const void *from, int size) {
  uchar bytes[16] = {0};
  for (int each = 0; each < size; each++) bytes[each] = ((global const uchar *)from)[each];
  shared[to / 16] = as_uint4(vload16(0, bytes));
}
#define COMMIT_COPIES
#define AWAIT_COPIES(pending) barrier(CLK_LOCAL_MEM_FENCE)
{% else %}
// `size` bytes, and zeros up to 16, from global to local memory, without passing through registers.
INLINE void copy_async(local uint4 *shared, uint to, global const void *from, int size) {
  asm volatile("cp.async.{{ "ca" if through_l1 else "cg" }}.shared.global [%0], [%1], 16, %2;"
               :: "r"((uint)(size_t)shared + to), "l"(from), "r"(size));
}
#define COMMIT_COPIES asm volatile("cp.async.commit_group;")
// Wait for the whole work-group's copies, but for its last `pending` commits.
#define AWAIT_COPIES(pending) \
  asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory"); \
{% if is_hopper %}
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); \
{% endif %}
  barrier(CLK_LOCAL_MEM_FENCE)
{% endif %}
{% endmacro %}

{% macro copy_once() %}
{% if target.emulated %}
#define copy_once copy_async
{% else %}
// As copy_async, for data that should be the first to leave the L2 cache.
INLINE void copy_once(local uint4 *shared, uint to, global const void *from, int size) {
  ulong policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
               :: "r"((uint)(size_t)shared + to), "l"(from), "r"(size), "l"(policy));
}
{% endif %}
{% endmacro %}

{% macro load_matrices(transposed) %}
{% set name = "load_matrices" ~ ("_transposed" if transposed else "") %}
// Four 8x8 matrices of 16-bit elements. Lane 8m + r names row r of matrix m, and gets two elements of each.
{% if target.emulated %}
#define word_of(chunk, word) ((word) == 0 ? (chunk).s0 : (word) == 1 ? (chunk).s1 : (word) == 2 ? (chunk).s2 : (chunk).s3)
#define {{ name }}(shared, at) emulated_{{ name }}(exchange, shared, at)
uint4 emulated_{{ name }}(local uint *exchange, local uint4 *shared, uint at) {
  const int thread = get_local_id(0), lane = thread % 32;
  barrier(CLK_LOCAL_MEM_FENCE);
  exchange[thread] = at / 16;
  barrier(CLK_LOCAL_MEM_FENCE);
  uint words[4];
  for (int m = 0; m < 4; m++) {
    local const uint *rows = exchange + thread - lane + 8 * m;
  {% if transposed %}
    const uint low = word_of(shared[rows[lane % 4 * 2]], lane / 8), high = word_of(shared[rows[lane % 4 * 2 + 1]], lane / 8);
    words[m] = lane / 4 % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
  {% else %}
    words[m] = word_of(shared[rows[lane / 4]], lane % 4);
  {% endif %}
  }
  return vload4(0, words);
}
{% else %}
INLINE uint4 {{ name }}(local uint4 *shared, uint at) {
  uint a, b, c, d;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ ".trans" if transposed }}.shared.b16 { %0, %1, %2, %3 }, [%4];"
               : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)(size_t)shared + at));
  return (uint4)(a, b, c, d);
}
{% endif %}
{% endmacro %}

{# The 16 bytes in four `words`, as ints or floats. #}
{% macro widen_bytes(name, type) %}
{% if type in ("s8", "u8") %}
#define {{ name }}(words) convert_int16(as_{{ "char" if type == "s8" else "uchar" }}16(words))
{% else %}
{% set fraction_bits, bias = {"e4m3": (3, 7), "e5m2": (2, 15)}[type] %}
INLINE float16 {{ name }}(uint4 words) {
  const int16 bytes = convert_int16(as_uchar16(words)), bits = bytes & 0x7f, exponent = max(bits >> {{ fraction_bits }}, 1);
  const float16 finite = convert_float16(bits - (exponent - 1 << {{ fraction_bits }})) * as_float16(exponent + {{ 127 - bias - fraction_bits }} << 23);
  const float16 magnitude = {{ "bits == 0x7f ? (float16)NAN" if type == "e4m3" else "bits >= 0x7c ? as_float16(bits << 21 | 0x70000000)" }} : finite;
  return bytes == bits ? magnitude : -magnitude;
}
{% endif %}
{% endmacro %}

{# `type` is that of both operands, unless B has its own. #}
{% macro mma(type, b_type=none) %}
{% set instruction = MATRIX_INSTRUCTIONS["mma", type, b_type or type] %}
{% set sum, register = ("float", "f") if instruction.accumulator.is_float else ("int", "r") %}
// acc += a (16 rows) times b (8 columns), over 32 bytes of K. Lane 4r + c holds columns 2c and 2c + 1 of rows r and r + 8.
{% if target.emulated %}
#define mma(acc, a, b) emulated_mma(exchange, acc, a, b)
{% if type == "f16" %}
{{ helpers["widen_f16_" ~ target.half_conversion]("widen_pair", type, "uint", 2) -}}
{{ helpers["widen_f16_" ~ target.half_conversion]("widen_words", type, "uint8", 16) -}}
{% elif instruction.k == 32 %}
{{ widen_bytes("widen_a", instruction.a) -}}
{{ widen_bytes("widen_b", instruction.b) -}}
{% endif %}
// Whole vectors, and no inlining, keep a kernel with hundreds of these quick to build and to simulate.
__attribute__((noinline)) {{ sum }} dot_of_words(local const uint *row, local const uint *column) {
  const uint8 a = vload8(0, row), b = vload8(0, column);
  {% if type == "f16" %}
  const float16 products = widen_words(a) * widen_words(b);
  const float8 terms = products.even + products.odd;
  {% elif type == "bf16" %}
  const float8 terms = as_float8(a << 16) * as_float8(b << 16) + as_float8(a & 0xffff0000) * as_float8(b & 0xffff0000);
  {% elif type == "tf32" %}
  const float8 terms = as_float8(a & 0xffffe000) * as_float8(b & 0xffffe000);
  {% else %}
  const {{ sum }}16 products = widen_a(a.lo) * widen_b(b.lo) + widen_a(a.hi) * widen_b(b.hi);
  const {{ sum }}8 terms = products.even + products.odd;
  {% endif %}
  {% if sum == "int" %}
  return terms.s0 + terms.s1 + terms.s2 + terms.s3 + terms.s4 + terms.s5 + terms.s6 + terms.s7;
  {% else %}
  return dot(terms.lo + terms.hi, (float4)1);
  {% endif %}
}
void emulated_mma(local uint *exchange, {{ sum }} *acc, uint4 a, uint2 b) {
  const int thread = get_local_id(0), lane = thread % 32, word = lane / 4 * 8 + lane % 4;
  // The warp's 16 rows of a and 8 columns of b have 8 words each.
  local uint *rows = exchange + 6 * (thread - lane), *columns = rows + 16 * 8;
  barrier(CLK_LOCAL_MEM_FENCE);
  rows[word] = a.s0, rows[word + 64] = a.s1, rows[word + 4] = a.s2, rows[word + 68] = a.s3;
  columns[word] = b.s0, columns[word + 4] = b.s1;
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int e = 0; e < 4; e++) acc[e] += {{ "(uint)" if sum == "int" }}dot_of_words(rows + (lane / 4 + e / 2 * 8) * 8, columns + (lane % 4 * 2 + e % 2) * 8);
}
{% else %}
INLINE void mma({{ sum }} *acc, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m{{ instruction.m }}n8k{{ instruction.k }}.row.col.{{ instruction.types }}.{{ instruction.sum_type }} "
      "{ %0, %1, %2, %3 }, { %4, %5, %6, %7 }, { %8, %9 }, { %0, %1, %2, %3 };"
      : {% for each in range(4) %}"+{{ register }}"(acc[{{ each }}]){{ ", " if not loop.last }}{% endfor +%}
      : "r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3), "r"(b.s0), "r"(b.s1));
}
{% endif %}
{% endmacro %}

{% macro subtract_pairs(type) %}
// Two 16-bit floats less two others, where the differences are exact.
{% if target.emulated %}
INLINE uint subtract_pairs(uint a, uint b) {
  {% if type == "f16" %}
  const uint2 bits = as_uint2(widen_pair(a) - widen_pair(b)), magnitudes = bits & 0x7fffffff;
  const uint2 halves = (magnitudes == 0 ? (uint2)0 : (magnitudes >> 13) - (112 << 10)) | (bits >> 16 & 0x8000);
  return halves.x | halves.y << 16;
  {% else %}
  return as_uint(as_float(a << 16) - as_float(b << 16)) >> 16 | as_uint(as_float(a & 0xffff0000) - as_float(b & 0xffff0000));
  {% endif %}
}
{% else %}
INLINE uint subtract_pairs(uint a, uint b) {
  uint difference;
  asm("fma.rn.{{ type }}x2 %0, %2, %3, %1;" : "=r"(difference) : "r"(a), "r"(b), "r"({{ "0xbc00bc00" if type == "f16" else "0xbf80bf80" }}));
  return difference;
}
{% endif %}
{% endmacro %}

{# `narrow` and `widen` name the conversions of a pair, which the emulation uses. #}
{% macro fma_pairs(type, narrow, widen) %}
INLINE uint fma_pairs(uint a, uint b, uint c) {
{% if target.emulated %}
  return {{ narrow }}(fma({{ widen }}(a), {{ widen }}(b), {{ widen }}(c)));
{% else %}
  uint result;
  asm("fma.rn.{{ type }}x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
{% endif %}
}
{% endmacro %}

{% macro bit_operations() %}
// Each digit of `selector` picks one of the eight bytes of `low` and `high`.
INLINE uint permute_bytes(uint low, uint high, uint selector) {
  uint result = 0;
{% if target.emulated %}
  for (int byte = 0; byte < 4; byte++) result |= (uint)(upsample(high, low) >> (selector >> 4 * byte & 7) * 8 & 0xff) << 8 * byte;
{% else %}
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
{% endif %}
  return result;
}
// One instruction, where the compiler would make two for the sake of the two constants.
INLINE uint and_xor(uint bits, uint kept, uint flipped) {
{% if target.emulated %}
  return (bits & kept) ^ flipped;
{% else %}
  uint result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(bits), "r"(kept), "r"(flipped));
  return result;
{% endif %}
}
{% endmacro %}

{% macro load_in_passing() %}
// For data that should be the first to leave the L2 cache. Zeros, unless it `exists`.
INLINE uint4 load_in_passing(global const void *at, int exists) {
  ulong policy;
  uint a = 0, b = 0, c = 0, d = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0; @p ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 { %0, %1, %2, %3 }, [%4], %6; }"
               : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : "l"(at), "r"(exists), "l"(policy));
  return (uint4)(a, b, c, d);
}
{% endmacro %}

{% macro streaming() %}
{% if target.has_ptx %}
// For data that is read once, and should not push anything out of the L1 cache.
INLINE uint4 load_once(global const uint4 *at) {
  uint a, b, c, d;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 { %0, %1, %2, %3 }, [%4];" : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(at));
  return (uint4)(a, b, c, d);
}
INLINE void touch(global const void *at) { asm volatile("prefetch.global.L1 [%0];" :: "l"(at)); }
{% else %}
#define load_once(at) (*(at))
{% endif %}
{{ overlap() }}
{% endmacro %}

{% macro overlap() %}
{% if target.has_ptx %}
// Where launches overlap, the runtime makes instructions of these. Without the second, a kernel waits at its entry.
#define RELEASE_SUCCESSORS asm volatile("{{ OVERLAP_MARK }}griddepcontrol.launch_dependents;")
#define AWAIT_PREDECESSORS asm volatile("{{ OVERLAP_MARK }}griddepcontrol.wait;" ::: "memory")
{% else %}
#define RELEASE_SUCCESSORS
#define AWAIT_PREDECESSORS
{% endif %}
{% endmacro %}

{% macro wgmma_ordering(register="f") %}
#define WGMMA_FENCE asm volatile("{{ HOPPER }}wgmma.fence.sync.aligned;" ::: "memory")
#define WGMMA_COMMIT asm volatile("{{ HOPPER }}wgmma.commit_group.sync.aligned;" ::: "memory")
#define WGMMA_WAIT(pending) asm volatile("{{ HOPPER }}wgmma.wait_group.sync.aligned " #pending ";" ::: "memory")
// The compiler doesn't know that wgmma is asynchronous. This keeps it from moving uses of the accumulators across a wait.
#define PIN(acc, count) UNROLL for (int each = 0; each < (count); each++) asm volatile("" : "+{{ register }}"((acc)[each]) :: "memory")
#define PIN_FRAGMENT(words) asm volatile("" :: "r"((words).s0), "r"((words).s1), "r"((words).s2), "r"((words).s3) : "memory")
{% endmacro %}

{# `a` is a tile, or none for a fragment in registers. With `overwrites`, the accumulators' old values are ignored. #}
{% macro wgmma(name, type, a, b, overwrites=false, b_type=none) %}
{% set instruction = MATRIX_INSTRUCTIONS["wgmma", type, b_type or type] %}
{% set sum, register = ("float", "f") if instruction.accumulator.is_float else ("int", "r") %}
{% set count = b.mn // 2 %}
// A warpgroup's 64 rows by {{ b.mn }} columns, over 32 bytes of K. The accumulators are laid out as a row of mma's are.
INLINE void {{ name }}({{ sum }} *acc, {{ "ulong" if a else "uint4" }} a, ulong b) {
  asm volatile("{{ HOPPER }}wgmma.mma_async.sync.aligned.m{{ instruction.m }}n{{ b.mn }}k{{ instruction.k }}.{{ instruction.types }} {"
  {% for line in range(count) | batch(16) %}
      "{% for each in line %}%{{ each }}{{ "}" if each == count - 1 }}, {% endfor %}"
  {% endfor %}
      "{% if a %}%{{ count }}, %{{ count + 1 }}{% else %}{ %{{ count }}, %{{ count + 1 }}, %{{ count + 2 }}, %{{ count + 3 }} }, %{{ count + 4 }}{% endif %}, {{ 0 if overwrites else 1 }}{{ ", 1, 1" if sum == "float" }}{% for tile in (a, b) if tile and instruction.reads_mn_major %}, {{ tile.transposed | int }}{% endfor %};"
  {% for line in range(count) | batch(8) %}
      {{ ":" if loop.first else "," }} {% for each in line %}"{{ "=" if overwrites else "+" }}{{ register }}"(acc[{{ each }}]){{ ", " if not loop.last }}{% endfor +%}
  {% endfor %}
      : {{ '"l"(a)' if a else '"r"(a.s0), "r"(a.s1), "r"(a.s2), "r"(a.s3)' }}, "l"(b));
}
{% endmacro %}
