// A pool of threads that runs the program's phases in order.
#pragma once
#include <stdint.h>

#include "program.h"

typedef struct Pool Pool;

// Runs a task on the range from `begin` to `end`. The caller of `pool_run` is thread 0.
typedef void (*Job)(void *context, int thread, const Task *task, int64_t begin, int64_t end);

Pool *pool_create(int threads, Job job, void *context);
void pool_destroy(Pool *pool);

// Only the thread that has acquired the pool may run it.
void pool_acquire(Pool *pool);
void pool_run(Pool *pool);
void pool_release(Pool *pool);

double seconds_now(void);
