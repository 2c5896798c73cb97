// The functions of hvexport.h.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu.h"
#include "hvexport.h"
#include "pool.h"

enum { MOST_THREADS = 1024, HUGE_PAGE = 2 << 20 };

// Memory that ends at a page with no access, so that an overrun stops the process at once.
typedef struct {
    char *data, *mapping;
    size_t mapped;
} Block;

typedef struct {
    Block tile, work;
    double *seconds;
} ThreadMemory;

struct hvexport_model {
    const Variant *variant;
    Block weights, arena;
    Pool *pool;
    bool profiling;
    int thread_count;
    ThreadMemory threads[];
};

static bool allocate(Block *block, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), unit = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : page;
    size_t usable = (bytes + unit - 1) / unit * unit, mapped = usable + unit + 2 * page;
    char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    char *start = (char *)(((uintptr_t)mapping + page + unit - 1) / unit * unit);
    *block = (Block){start + usable - bytes, mapping, mapped};
    if (unit == HUGE_PAGE) madvise(start, usable, MADV_HUGEPAGE);
    return !mprotect(start, usable, PROT_READ | PROT_WRITE);
}

static void release(Block *block) {
    if (block->mapping) munmap(block->mapping, block->mapped);
}

static const Variant *fastest_variant(void) {
    const char *only = getenv("HVEXPORT_INSTRUCTION_SET");
    for (int64_t n = 0; n < program.variant_count; n++) {
        const char *name = program.variants[n].instruction_set;
        if (cpu_supports(name) && (!only || !*only || !strcmp(only, name)))
            return &program.variants[n];
    }
    return NULL;
}

static hvexport_status read_weights(const char *path, char *weights) {
    FILE *file = fopen(path, "rbe");
    if (!file) return HVEXPORT_UNREADABLE_WEIGHTS;
    size_t size = (size_t)program.weights_bytes;
    bool fits = fread(weights, 1, size, file) == size && fgetc(file) == EOF, failed = ferror(file);
    fclose(file);
    if (failed) return HVEXPORT_UNREADABLE_WEIGHTS;
    uint64_t checksum = 0;
    for (size_t n = 0; fits && n < size / 8; n++) checksum += ((uint64_t *)weights)[n] * (2 * n + 1);
    return fits && checksum == program.weights_checksum ? HVEXPORT_OK : HVEXPORT_WRONG_WEIGHTS;
}

static void run_job(void *context, int thread, const Task *task, int64_t begin, int64_t end) {
    hvexport_model *model = context;
    ThreadMemory *own = &model->threads[thread];
    double started = model->profiling ? seconds_now() : 0;
    for (int64_t n = task->first_operator; n < task->first_operator + task->operators; n++) {
        model->variant->kernels[n](model->arena.data, model->weights.data, own->tile.data,
                                   own->work.data, model->variant->arguments[n], begin, end);
        if (model->profiling) {
            double now = seconds_now();
            own->seconds[n] += now - started;
            started = now;
        }
    }
}

static hvexport_status prepare(hvexport_model *model, const char *weights) {
    if (!(model->variant = fastest_variant())) return HVEXPORT_UNSUPPORTED_CPU;
    bool allocated = allocate(&model->weights, program.weights_bytes) &&
                     allocate(&model->arena, program.arena_bytes);
    for (ThreadMemory *own = model->threads; own < model->threads + model->thread_count; own++)
        allocated = allocated && allocate(&own->tile, program.tile_bytes) &&
                    allocate(&own->work, program.work_bytes) &&
                    (own->seconds = calloc(program.operator_count + 1, sizeof(double)));
    if (!allocated || !(model->pool = pool_create(model->thread_count, run_job, model)))
        return HVEXPORT_OUT_OF_MEMORY;
    hvexport_status status = read_weights(weights, model->weights.data);
    memcpy(model->arena.data, model->weights.data + model->variant->constants,
           program.constant_bytes);
    return status;
}

hvexport_status hvexport_create(const char *weights, int threads, hvexport_model **created) {
    if (created) *created = NULL;
    if (!weights || !created || threads < 0 || threads > MOST_THREADS) return HVEXPORT_BAD_ARGUMENT;
    cpu_set_t allowed;
    if (!threads) threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    hvexport_model *model = calloc(1, sizeof *model + threads * sizeof(ThreadMemory));
    if (!model) return HVEXPORT_OUT_OF_MEMORY;
    model->thread_count = threads;
    hvexport_status status = prepare(model, weights);
    if (status == HVEXPORT_OK)
        *created = model;
    else
        hvexport_destroy(model);
    return status;
}

static bool all_given(const Port *ports, int64_t count, const void *const *tensors, int samples) {
    bool fits = samples == 1;
    for (int64_t n = 0; n < count; n++) {
        if (!tensors || !tensors[n]) return false;
        fits |= samples > 0 && ports[n].batched;
    }
    return fits;
}

static hvexport_status run(hvexport_model *model, const void *const *inputs, void *const *outputs,
                           int samples, double *seconds) {
    if (!model || !all_given(program.inputs, program.input_count, inputs, samples) ||
        !all_given(program.outputs, program.output_count, (const void *const *)outputs, samples))
        return HVEXPORT_BAD_ARGUMENT;
    pool_acquire(model->pool);
    model->profiling = seconds;
    for (int64_t sample = 0; sample < samples; sample++) {
        for (int64_t n = 0; n < program.input_count; n++) {
            const Port *port = &program.inputs[n];
            memcpy(model->arena.data + port->offset,
                   (const char *)inputs[n] + sample * port->batched * port->bytes, port->bytes);
        }
        pool_run(model->pool);
        for (int64_t n = 0; n < program.output_count; n++) {
            const Port *port = &program.outputs[n];
            memcpy((char *)outputs[n] + sample * port->batched * port->bytes,
                   model->arena.data + port->offset, port->bytes);
        }
    }
    for (int thread = 0; seconds && thread < model->thread_count; thread++)
        for (int64_t n = 0; n < program.operator_count; n++) {
            seconds[n] += model->threads[thread].seconds[n] / model->thread_count;
            model->threads[thread].seconds[n] = 0;
        }
    pool_release(model->pool);
    return HVEXPORT_OK;
}

hvexport_status hvexport_run(hvexport_model *model, const void *const *inputs,
                             void *const *outputs, int samples) {
    return run(model, inputs, outputs, samples, NULL);
}

hvexport_status hvexport_profile(hvexport_model *model, const void *const *inputs,
                                 void *const *outputs, int samples, double *seconds,
                                 int operators) {
    if (!seconds || operators != program.operator_count) return HVEXPORT_BAD_ARGUMENT;
    return run(model, inputs, outputs, samples, seconds);
}

void hvexport_destroy(hvexport_model *model) {
    if (!model) return;
    if (model->pool) pool_destroy(model->pool);
    for (ThreadMemory *own = model->threads; own < model->threads + model->thread_count; own++) {
        release(&own->tile);
        release(&own->work);
        free(own->seconds);
    }
    release(&model->weights);
    release(&model->arena);
    free(model);
}

const char *hvexport_instruction_set(void) {
    const Variant *variant = fastest_variant();
    return variant ? variant->instruction_set : NULL;
}

const char *hvexport_message(hvexport_status status) {
    switch (status) {
    case HVEXPORT_OK: return "no error";
    case HVEXPORT_BAD_ARGUMENT: return "a pointer is null, or a count is out of range";
    case HVEXPORT_UNSUPPORTED_CPU: return "the library has no kernels for this CPU";
    case HVEXPORT_UNREADABLE_WEIGHTS: return "the weights file cannot be read";
    case HVEXPORT_WRONG_WEIGHTS: return "the weights file is damaged, or belongs to another library";
    case HVEXPORT_OUT_OF_MEMORY: return "there is not enough memory";
    }
    return "unknown status";
}
