// Each thread starts on the same share of every task, whose rows are then still in its cache, and
// afterwards takes what is left of the others' shares. A phase ends when its jobs are done, not
// when all threads have arrived, so a thread that is asleep or has no core holds nothing up.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "cpu.h"

enum { CACHE_LINE = 128, JOB_BITS = 22, SPINS_BEFORE_YIELDING = 2000 };
static const double IDLE_SECONDS_BEFORE_SLEEP = 300e-6;

typedef struct {
    // A phase's serial number, above the count of this thread's jobs that were taken in it.
    alignas(CACHE_LINE) _Atomic uint64_t taken;
    alignas(CACHE_LINE) Pool *pool;
    pthread_t handle;
} Thread;

struct Pool {
    alignas(CACHE_LINE) _Atomic int64_t finished;  // jobs, over all runs
    alignas(CACHE_LINE) _Atomic int64_t runs;
    _Atomic bool stopping;
    int thread_count, started;
    Thread *threads;
    int64_t *job_counts, jobs_per_run;
    Job job;
    void *context;
    alignas(CACHE_LINE) pthread_mutex_t owner, sleeping;
    pthread_cond_t wake;
    Pool *next;
};

static pthread_mutex_t all_pools_lock = PTHREAD_MUTEX_INITIALIZER;
static Pool *all_pools;

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// As few jobs as the task allows, rounded up to the same number for each thread.
static int64_t count_jobs(const Task *task, int threads) {
    int64_t fewest = (task->units + task->largest - 1) / task->largest;
    int64_t even = (fewest + threads - 1) / threads * threads, most = task->units / task->smallest;
    return even <= most ? even : most > fewest ? most : fewest;
}

static int64_t share_start(const Pool *pool, int64_t task, int thread) {
    return (pool->job_counts[task] * thread + pool->thread_count - 1) / pool->thread_count;
}

// Takes the next of `count` jobs. Returns -1 if none is left, or if the phase is long over.
static int64_t take(Thread *owner, uint64_t serial, int64_t count) {
    uint64_t seen = atomic_load_explicit(&owner->taken, memory_order_relaxed);
    for (uint64_t first = serial << JOB_BITS;;) {
        uint64_t next = seen > first ? seen : first;
        if (next - first >= (uint64_t)count) return -1;
        if (atomic_compare_exchange_weak(&owner->taken, &seen, next + 1)) return next - first;
    }
}

// Runs what is left of one thread's share of a phase. Returns the number of jobs that it ran.
static int64_t run_share(Pool *pool, int thread, int owner, int64_t phase, uint64_t serial) {
    int64_t done = 0, count = 0, first = program.first_tasks[phase];
    for (int64_t task = first; task < program.first_tasks[phase + 1]; task++)
        count += share_start(pool, task, owner + 1) - share_start(pool, task, owner);
    for (int64_t job; count && (job = take(&pool->threads[owner], serial, count)) >= 0; done++) {
        int64_t task = first;
        while ((job += share_start(pool, task, owner)) >= share_start(pool, task, owner + 1))
            job -= share_start(pool, task++, owner + 1);
        const Task *own = &program.tasks[task];
        int64_t jobs = pool->job_counts[task];
        pool->job(pool->context, thread, own, own->units * job / jobs * own->unit_size,
                  own->units * (job + 1) / jobs * own->unit_size);
    }
    return done;
}

static void run_phases(Pool *pool, int thread, int64_t run) {
    int64_t goal = run * pool->jobs_per_run;
    for (int64_t phase = 0; phase < program.phase_count; phase++) {
        for (int64_t task = program.first_tasks[phase]; task < program.first_tasks[phase + 1];)
            goal += pool->job_counts[task++];
        uint64_t serial = run * program.phase_count + phase;
        for (int n = 0; n < pool->thread_count; n++) {
            int64_t done = run_share(pool, thread, (thread + n) % pool->thread_count, phase, serial);
            if ((done ? (pool->finished += done) : pool->finished) >= goal) break;
        }
        for (int spins = 0; pool->finished < goal;)
            spins < SPINS_BEFORE_YIELDING ? spins++, cpu_relax() : (void)sched_yield();
    }
}

static void *work(void *argument) {
    Thread *self = argument;
    Pool *pool = self->pool;
    cpu_flush_subnormals();
    for (int64_t seen = 0;;) {
        double deadline = seconds_now() + IDLE_SECONDS_BEFORE_SLEEP;
        while (pool->runs == seen && seconds_now() < deadline) cpu_relax();
        if (pool->runs == seen) {
            pthread_mutex_lock(&pool->sleeping);
            while (pool->runs == seen && !pool->stopping)
                pthread_cond_wait(&pool->wake, &pool->sleeping);
            pthread_mutex_unlock(&pool->sleeping);
        }
        if (pool->stopping) return NULL;
        seen = pool->runs;
        run_phases(pool, (int)(self - pool->threads), seen - 1);
    }
}

static void wake_workers(Pool *pool) {
    pthread_mutex_lock(&pool->sleeping);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->sleeping);
}

// If the system refuses a thread, the others take its share. Signals are left to the application.
static void start_workers(Pool *pool) {
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    for (pool->started = 1; pool->started < pool->thread_count; pool->started++) {
        Thread *thread = &pool->threads[pool->started];
        if (pthread_create(&thread->handle, NULL, work, thread)) break;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void reset(Pool *pool) {
    pool->finished = pool->runs = pool->started = 0;
    for (int n = 0; n < pool->thread_count; n++) pool->threads[n] = (Thread){.pool = pool};
    pthread_mutex_init(&pool->owner, NULL);
    pthread_mutex_init(&pool->sleeping, NULL);
    pthread_cond_init(&pool->wake, NULL);
}

static void lock_all_pools(void) { pthread_mutex_lock(&all_pools_lock); }
static void unlock_all_pools(void) { pthread_mutex_unlock(&all_pools_lock); }

// The child of a fork has none of the workers, so its next run starts new ones.
static void reset_all_pools(void) {
    for (Pool *pool = all_pools; pool; pool = pool->next) reset(pool);
    unlock_all_pools();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_all_pools, unlock_all_pools, reset_all_pools);
}

Pool *pool_create(int threads, Job job, void *context) {
    int64_t tasks = program.first_tasks[program.phase_count];
    size_t bytes = sizeof(Pool) + threads * sizeof(Thread) + tasks * sizeof(int64_t);
    Pool *pool;
    if (posix_memalign((void **)&pool, CACHE_LINE, bytes)) return NULL;
    *pool = (Pool){.thread_count = threads, .job = job, .context = context};
    pool->threads = (Thread *)(pool + 1);
    pool->job_counts = (int64_t *)(pool->threads + threads);
    for (int64_t task = 0; task < tasks; task++)
        pool->jobs_per_run += pool->job_counts[task] = count_jobs(&program.tasks[task], threads);
    reset(pool);
    lock_all_pools();
    pool->next = all_pools;
    all_pools = pool;
    unlock_all_pools();
    return pool;
}

void pool_destroy(Pool *pool) {
    pool->stopping = true;
    wake_workers(pool);
    for (int n = 1; n < pool->started; n++) pthread_join(pool->threads[n].handle, NULL);
    lock_all_pools();
    Pool **link = &all_pools;
    while (*link != pool) link = &(*link)->next;
    *link = pool->next;
    unlock_all_pools();
    free(pool);
}

void pool_acquire(Pool *pool) { pthread_mutex_lock(&pool->owner); }
void pool_release(Pool *pool) { pthread_mutex_unlock(&pool->owner); }

void pool_run(Pool *pool) {
    if (!pool->started) start_workers(pool);
    int64_t run = pool->runs++;
    wake_workers(pool);
    uint64_t mode = cpu_flush_subnormals();
    run_phases(pool, 0, run);
    cpu_restore_mode(mode);
}
