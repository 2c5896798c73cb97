#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cpu.h"

static const double IDLE_SECONDS_BEFORE_SLEEP = 300e-6;

typedef struct {
    Pool *pool;
    pthread_t handle;
} Thread;

struct Pool {
    alignas(CACHE_LINE) _Atomic int64_t runs;
    _Atomic bool stopping;
    int thread_count, started;
    Thread *threads;
    Jobs *jobs;
    alignas(CACHE_LINE) pthread_mutex_t owner, sleeping;
    pthread_cond_t wake;
    Pool *next;
};

static pthread_mutex_t all_pools_lock = PTHREAD_MUTEX_INITIALIZER;
static Pool *all_pools;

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
        jobs_run(pool->jobs, (int)(self - pool->threads), seen - 1);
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
    jobs_reset(pool->jobs);
    pool->runs = pool->started = 0;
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

Pool *pool_create(int threads, Jobs *jobs) {
    Pool *pool;
    size_t bytes = sizeof(Pool) + threads * sizeof(Thread);
    if (posix_memalign((void **)&pool, CACHE_LINE, bytes)) return NULL;
    *pool = (Pool){.thread_count = threads, .threads = (Thread *)(pool + 1), .jobs = jobs};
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

void pool_run(void *argument) {
    Pool *pool = argument;
    if (!pool->started) start_workers(pool);
    int64_t run = pool->runs++;
    wake_workers(pool);
    uint64_t mode = cpu_flush_subnormals();
    jobs_run(pool->jobs, 0, run);
    cpu_restore_mode(mode);
}
