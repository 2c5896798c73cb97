// The tables that emit/tables.py writes for a model.
#pragma once
#include <stdint.h>

typedef void (*Kernel)(char *arena, const char *weights, char *tile, char *work,
                       const int64_t *arguments, int64_t begin, int64_t end);

// The code for one instruction set, with a kernel and its arguments for each operator.
typedef struct {
    const char *instruction_set;
    const Kernel *kernels;
    const int64_t *const *arguments;
    int64_t constants;  // where the weights file holds the start of the arena
} Variant;

// A job runs these operators on `smallest` to `largest` of the units.
typedef struct {
    int64_t first_operator, operators, units, unit_size, smallest, largest;
} Task;

typedef struct {
    int64_t offset, bytes, batched;
    int64_t element_type;  // as ONNX numbers them
    int64_t rank;
    const int64_t *shape;  // of one sample
} Port;

typedef struct {
    const char *name;
    int64_t variant_count;
    const Variant *variants;  // fastest first
    int64_t phase_count;
    const int64_t *first_tasks;  // of each phase, and then the number of tasks
    const Task *tasks;
    int64_t operator_count;
    int64_t input_count;
    const Port *inputs;
    int64_t output_count;
    const Port *outputs;
    int64_t constant_bytes, arena_bytes, tile_bytes, work_bytes, weights_bytes;
    uint64_t weights_checksum;
} Program;

// The whole model, or in a plugin each region of it.
extern const Program programs[];
extern const int64_t program_count;
