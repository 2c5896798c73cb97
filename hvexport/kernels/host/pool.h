// The native target's own threads.
#pragma once
#include "jobs.h"

typedef struct Pool Pool;

Pool *pool_create(int threads, Jobs *jobs);
void pool_destroy(Pool *pool);

// Only the thread that has acquired the pool may run it, and it works as thread 0.
void pool_acquire(Pool *pool);
void pool_run(void *pool);
void pool_release(Pool *pool);
