// Shares a program's phases out among threads, whoever started them.
#pragma once
#include <stdbool.h>

#include "program.h"

enum { CACHE_LINE = 128 };

typedef struct Jobs Jobs;

// Runs a task on the range from `begin` to `end`.
typedef void (*Job)(void *context, int thread, const Task *task, int64_t begin, int64_t end);

// Cuts each task into shares for this many threads. Release the result with `free`.
Jobs *jobs_create(const Program *program, int threads, Job job, void *context);

// Runs are numbered from 0. This starts the count again, while no thread is at work.
void jobs_reset(Jobs *jobs);

// Works on a run, and returns when it has finished. Any number of threads may join in.
void jobs_run(Jobs *jobs, int thread, int64_t run);
bool jobs_finished(const Jobs *jobs, int64_t run);
