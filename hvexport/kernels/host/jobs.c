// Each thread starts on the same share of every task, whose rows are then still in its cache, and
// afterwards takes what is left of the others' shares. A phase ends when its jobs are done, not
// when all threads have arrived, so a thread that is asleep or has no core holds nothing up.
#include "jobs.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu.h"

enum { JOB_BITS = 22, SPINS_BEFORE_YIELDING = 2000 };

typedef struct {
    // A phase's serial number, above the count of this share's jobs that were taken in it.
    alignas(CACHE_LINE) _Atomic uint64_t taken;
} Share;

struct Jobs {
    alignas(CACHE_LINE) _Atomic int64_t finished;  // over all runs
    alignas(CACHE_LINE) const Program *program;
    int thread_count;
    Share *shares;
    int64_t *job_counts, per_run;
    Job job;
    void *context;
};

// As few jobs as the task allows, rounded up to the same number for each thread.
static int64_t count_jobs(const Task *task, int threads) {
    int64_t fewest = (task->units + task->largest - 1) / task->largest;
    int64_t even = (fewest + threads - 1) / threads * threads, most = task->units / task->smallest;
    return even <= most ? even : most > fewest ? most : fewest;
}

static int64_t share_start(const Jobs *jobs, int64_t task, int thread) {
    return (jobs->job_counts[task] * thread + jobs->thread_count - 1) / jobs->thread_count;
}

// Takes the next of `count` jobs. Returns -1 if none is left, or if the phase is long over.
static int64_t take(Share *share, uint64_t serial, int64_t count) {
    uint64_t seen = atomic_load_explicit(&share->taken, memory_order_relaxed);
    for (uint64_t first = serial << JOB_BITS;;) {
        uint64_t next = seen > first ? seen : first;
        if (next - first >= (uint64_t)count) return -1;
        if (atomic_compare_exchange_weak(&share->taken, &seen, next + 1)) return next - first;
    }
}

// Runs what is left of one thread's share of a phase. Returns the number of jobs that it ran.
static int64_t run_share(Jobs *jobs, int thread, int owner, int64_t phase, uint64_t serial) {
    const Program *program = jobs->program;
    int64_t done = 0, count = 0, first = program->first_tasks[phase];
    for (int64_t task = first; task < program->first_tasks[phase + 1]; task++)
        count += share_start(jobs, task, owner + 1) - share_start(jobs, task, owner);
    for (int64_t job; count && (job = take(&jobs->shares[owner], serial, count)) >= 0; done++) {
        int64_t task = first;
        while ((job += share_start(jobs, task, owner)) >= share_start(jobs, task, owner + 1))
            job -= share_start(jobs, task++, owner + 1);
        const Task *own = &program->tasks[task];
        int64_t parts = jobs->job_counts[task];
        jobs->job(jobs->context, thread, own, own->units * job / parts * own->unit_size,
                  own->units * (job + 1) / parts * own->unit_size);
    }
    return done;
}

void jobs_run(Jobs *jobs, int thread, int64_t run) {
    const Program *program = jobs->program;
    int64_t goal = run * jobs->per_run;
    for (int64_t phase = 0; phase < program->phase_count; phase++) {
        for (int64_t task = program->first_tasks[phase]; task < program->first_tasks[phase + 1];)
            goal += jobs->job_counts[task++];
        uint64_t serial = run * program->phase_count + phase;
        for (int n = 0; n < jobs->thread_count; n++) {
            int64_t done = run_share(jobs, thread, (thread + n) % jobs->thread_count, phase, serial);
            if ((done ? (jobs->finished += done) : jobs->finished) >= goal) break;
        }
        for (int spins = 0; jobs->finished < goal;)
            spins < SPINS_BEFORE_YIELDING ? spins++, cpu_relax() : (void)sched_yield();
    }
}

bool jobs_finished(const Jobs *jobs, int64_t run) {
    return jobs->finished >= (run + 1) * jobs->per_run;
}

void jobs_reset(Jobs *jobs) {
    jobs->finished = 0;
    for (int n = 0; n < jobs->thread_count; n++) jobs->shares[n].taken = 0;
}

Jobs *jobs_create(const Program *program, int threads, Job job, void *context) {
    int64_t tasks = program->first_tasks[program->phase_count];
    size_t bytes = sizeof(Jobs) + threads * sizeof(Share) + tasks * sizeof(int64_t);
    Jobs *jobs;
    if (posix_memalign((void **)&jobs, CACHE_LINE, bytes)) return NULL;
    *jobs = (Jobs){.program = program, .thread_count = threads, .job = job, .context = context};
    jobs->shares = (Share *)(jobs + 1);
    jobs->job_counts = (int64_t *)(jobs->shares + threads);
    for (int64_t task = 0; task < tasks; task++)
        jobs->per_run += jobs->job_counts[task] = count_jobs(&program->tasks[task], threads);
    jobs_reset(jobs);
    return jobs;
}
