// Runs one program on the threads of another runtime. Both plugins are built on this.
#pragma once
#include <stddef.h>

#include "program.h"

typedef struct Region Region;

// Calls `work` up to `most` times, on as many of the runtime's threads as it has, and waits.
typedef void (*ParallelFor)(void *runtime, void (*work)(void *data, size_t index), size_t most,
                            void *data);

// The operator's tensors. Its first input holds the weights, and the rest are the program's.
typedef struct {
    const void *const *inputs;
    const int64_t *input_bytes;
    void *const *outputs;
} Tensors;

// Each of these returns a null pointer, or the reason why it failed.
const char *region_create(const Program *program, Region **region);
const char *region_samples(const Program *program, const int64_t *input_bytes, int64_t *samples);

// Several threads may call this at once.
const char *region_run(Region *region, Tensors tensors, ParallelFor parallel_for, void *runtime);

void region_destroy(Region *region);
