{% extends "contraction_jobs.cl" %}
{% block run %}
#define TEAM_THREADS (ROW_WARPS * 32)

// One warpgroup only copies, and runs on into the next job. Teams of warps only multiply and store.
// Two teams take jobs in turn, so one's epilogue overlaps the other's products.
KERNEL(run) {
  local uint4 shared[STAGES * STAGE_BYTES / 16] __attribute__((aligned(1024)));
{% if width == 1 %}
  local float8 turned[TEAMS * TEAM_THREADS];
{% endif %}
  local ulong filled[STAGES], emptied[STAGES];
  RESIDENT(1);
  if (get_local_id(0) < STAGES) {
    init_barrier(filled + get_local_id(0), {{ "2 * " if not is_asynchronous }}COPY_THREADS);
    init_barrier(emptied + get_local_id(0), ROW_WARPS);
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  uint warpgroup;  // Through a shuffle, so that the compiler knows it to be the same in a whole warp.
  asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(warpgroup) : "r"((uint)get_local_id(0) / 128));

  if (warpgroup == TEAMS * TEAM_THREADS / 128) {
{% if registers %}
    asm volatile("{{ HOPPER }}setmaxnreg.dec.sync.aligned.u32 {{ registers[0] }};");
{% endif %}
    uint stage = 0, phase = 1;
    _Pragma("unroll 1") for (uint number = get_group_id(0); number < JOBS; number += GROUPS) {
      const Job job = locate(number);
      const uint thread = work_item();
      _Pragma("unroll 1") for (uint step = 0; step < STEPS; step++) {
        await_phase(emptied + stage, phase);
        copy_step(ARGUMENTS, shared, stage, job, step, thread);
        arrive_after_copies(filled + stage);
{% if not is_asynchronous %}
        arrive(filled + stage);  // for the chunks that were stored from registers
{% endif %}
        if (++stage == STAGES) stage = 0, phase ^= 1;
      }
    }
    asm volatile("cp.async.wait_all;");
  } else {
{% if registers %}
    asm volatile("{{ HOPPER }}setmaxnreg.inc.sync.aligned.u32 {{ registers[1] }};");
{% endif %}
    const uint team = warpgroup / (TEAM_THREADS / 128);
    const bool is_first_lane = get_local_id(0) % 32 == 0;
    _Pragma("unroll 1") for (uint turn = team; get_group_id(0) + turn * GROUPS < JOBS; turn += TEAMS) {
      const uint number = get_group_id(0) + turn * GROUPS;
      uint stage = turn * STEPS % STAGES, phase = turn * STEPS / STAGES % 2, previous = 0;
      float sums[ROW_BLOCKS][SUMS];
      clear(sums);
{% if TEAMS > 1 %}
      // A phase is one bit, so a team may not look at the ring until the other has passed its last step.
      if (turn) asm volatile("bar.sync %0, %1;" :: "r"(1 + team), "n"(2 * TEAM_THREADS) : "memory");
{% endif %}
      _Pragma("unroll 1") for (uint step = 0; step < STEPS; step++) {
        await_phase(filled + stage, phase);
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        start_products(sums, shared, stage, warpgroup);
        AWAIT_PRODUCTS(1);
        if (step && is_first_lane) arrive(emptied + previous);
        previous = stage;
        if (++stage == STAGES) stage = 0, phase ^= 1;
      }
{% if TEAMS > 1 %}
      if (number + GROUPS < JOBS) asm volatile("bar.arrive %0, %1;" :: "r"(2 - team), "n"(2 * TEAM_THREADS) : "memory");
{% endif %}
      finish_products(sums);
      if (is_first_lane) arrive(emptied + previous);
      store_tile(ARGUMENTS, sums, locate(number){{ ", turned" if width == 1 }});
    }
  }
}
{% endblock %}
