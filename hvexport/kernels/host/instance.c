#define _GNU_SOURCE
#include "instance.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cpu.h"

enum { HUGE_PAGE = 2 << 20 };

bool block_allocate(Block *block, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), unit = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : page;
    size_t usable = (bytes + unit - 1) / unit * unit, mapped = usable + unit + 2 * page;
    char *mapping = mmap(NULL, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return false;
    char *start = (char *)(((uintptr_t)mapping + page + unit - 1) / unit * unit);
    *block = (Block){start + usable - bytes, mapping, mapped};
    if (unit == HUGE_PAGE) madvise(start, usable, MADV_HUGEPAGE);
    return !mprotect(start, usable, PROT_READ | PROT_WRITE);
}

void block_release(Block *block) {
    if (block->mapping) munmap(block->mapping, block->mapped);
}

const Variant *fastest_variant(const Program *program) {
    const char *only = getenv("HVEXPORT_INSTRUCTION_SET");
    for (int64_t n = 0; n < program->variant_count; n++) {
        const char *name = program->variants[n].instruction_set;
        if (cpu_supports(name) && (!only || !*only || !strcmp(only, name)))
            return &program->variants[n];
    }
    return NULL;
}

bool weights_match(const Program *program, const char *weights) {
    const uint64_t *words = (const uint64_t *)weights;
    uint64_t checksum = 0;
    for (int64_t n = 0; n < program->weights_bytes / 8; n++) checksum += words[n] * (2 * n + 1);
    return checksum == program->weights_checksum;
}

Instance *instance_create(const Program *program, const char *weights, int threads) {
    Instance *instance = calloc(1, sizeof *instance + threads * sizeof(ThreadMemory));
    if (!instance) return NULL;
    *instance = (Instance){program, fastest_variant(program), weights, .thread_count = threads};
    bool allocated = block_allocate(&instance->arena, program->arena_bytes);
    for (ThreadMemory *own = instance->threads; own < instance->threads + threads; own++)
        allocated = allocated && block_allocate(&own->tile, program->tile_bytes) &&
                    block_allocate(&own->work, program->work_bytes) &&
                    (own->seconds = calloc(program->operator_count + 1, sizeof(double)));
    if (!allocated) {
        instance_destroy(instance);
        return NULL;
    }
    memcpy(instance->arena.data, weights + instance->variant->constants, program->constant_bytes);
    return instance;
}

void instance_destroy(Instance *instance) {
    if (!instance) return;
    for (int n = 0; n < instance->thread_count; n++) {
        block_release(&instance->threads[n].tile);
        block_release(&instance->threads[n].work);
        free(instance->threads[n].seconds);
    }
    block_release(&instance->arena);
    free(instance);
}

void instance_job(void *context, int thread, const Task *task, int64_t begin, int64_t end) {
    Instance *instance = context;
    const Variant *variant = instance->variant;
    ThreadMemory *own = &instance->threads[thread];
    double started = instance->profiling ? seconds_now() : 0;
    for (int64_t n = task->first_operator; n < task->first_operator + task->operators; n++) {
        variant->kernels[n](instance->arena.data, instance->weights, own->tile.data,
                            own->work.data, variant->arguments[n], begin, end);
        if (instance->profiling) {
            double now = seconds_now();
            own->seconds[n] += now - started;
            started = now;
        }
    }
}

void instance_run(Instance *instance, const void *const *inputs, void *const *outputs,
                  int64_t samples, void (*run_phases)(void *context), void *context) {
    const Program *program = instance->program;
    for (int64_t sample = 0; sample < samples; sample++) {
        for (int64_t n = 0; n < program->input_count; n++) {
            const Port *port = &program->inputs[n];
            memcpy(instance->arena.data + port->offset,
                   (const char *)inputs[n] + sample * port->batched * port->bytes, port->bytes);
        }
        run_phases(context);
        for (int64_t n = 0; n < program->output_count; n++) {
            const Port *port = &program->outputs[n];
            memcpy((char *)outputs[n] + sample * port->batched * port->bytes,
                   instance->arena.data + port->offset, port->bytes);
        }
    }
}
