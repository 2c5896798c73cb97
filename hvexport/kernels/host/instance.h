// The memory in which a program runs, one call at a time.
#pragma once
#include <stdbool.h>
#include <stddef.h>

#include "program.h"

enum { MOST_THREADS = 1024 };

// Memory that ends at a page with no access, so that an overrun stops the process at once.
typedef struct {
    char *data, *mapping;
    size_t mapped;
} Block;

typedef struct {
    Block tile, work;
    double *seconds;
} ThreadMemory;

typedef struct {
    const Program *program;
    const Variant *variant;
    const char *weights;
    Block arena;
    bool profiling;
    int thread_count;
    ThreadMemory threads[];
} Instance;

bool block_allocate(Block *block, size_t bytes);
void block_release(Block *block);

// A null pointer if the program has no kernels for this CPU.
const Variant *fastest_variant(const Program *program);
bool weights_match(const Program *program, const char *weights);

// Instances may share their weights. Returns a null pointer if there is not enough memory.
Instance *instance_create(const Program *program, const char *weights, int threads);
void instance_destroy(Instance *instance);

// A `Job`, whose context is the instance.
void instance_job(void *instance, int thread, const Task *task, int64_t begin, int64_t end);

// For each sample: copies the inputs in, calls `run_phases`, and copies the outputs out.
void instance_run(Instance *instance, const void *const *inputs, void *const *outputs,
                  int64_t samples, void (*run_phases)(void *context), void *context);
