// The functions of hvexport.h.
#define _GNU_SOURCE
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "hvexport.h"
#include "instance.h"
#include "pool.h"

struct hvexport_model {
    Block weights;
    Instance *instance;
    Jobs *jobs;
    Pool *pool;
};

static const Program *const program = programs;

static hvexport_status read_weights(const char *path, char *weights) {
    FILE *file = fopen(path, "rbe");
    if (!file) return HVEXPORT_UNREADABLE_WEIGHTS;
    size_t size = (size_t)program->weights_bytes;
    bool fits = fread(weights, 1, size, file) == size && fgetc(file) == EOF, failed = ferror(file);
    fclose(file);
    if (failed) return HVEXPORT_UNREADABLE_WEIGHTS;
    return fits && weights_match(program, weights) ? HVEXPORT_OK : HVEXPORT_WRONG_WEIGHTS;
}

static hvexport_status prepare(hvexport_model *model, const char *weights, int threads) {
    if (!fastest_variant(program)) return HVEXPORT_UNSUPPORTED_CPU;
    if (!block_allocate(&model->weights, program->weights_bytes)) return HVEXPORT_OUT_OF_MEMORY;
    hvexport_status status = read_weights(weights, model->weights.data);
    if (status != HVEXPORT_OK) return status;
    bool allocated = (model->instance = instance_create(program, model->weights.data, threads)) &&
                     (model->jobs = jobs_create(program, threads, instance_job, model->instance)) &&
                     (model->pool = pool_create(threads, model->jobs));
    return allocated ? HVEXPORT_OK : HVEXPORT_OUT_OF_MEMORY;
}

hvexport_status hvexport_create(const char *weights, int threads, hvexport_model **created) {
    if (created) *created = NULL;
    if (!weights || !created || threads < 0 || threads > MOST_THREADS) return HVEXPORT_BAD_ARGUMENT;
    cpu_set_t allowed;
    if (!threads) threads = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    hvexport_model *model = calloc(1, sizeof *model);
    if (!model) return HVEXPORT_OUT_OF_MEMORY;
    hvexport_status status = prepare(model, weights, threads);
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
    if (!model || !all_given(program->inputs, program->input_count, inputs, samples) ||
        !all_given(program->outputs, program->output_count, (const void *const *)outputs, samples))
        return HVEXPORT_BAD_ARGUMENT;
    pool_acquire(model->pool);
    Instance *instance = model->instance;
    instance->profiling = seconds;
    instance_run(instance, inputs, outputs, samples, pool_run, model->pool);
    for (int thread = 0; seconds && thread < instance->thread_count; thread++)
        for (int64_t n = 0; n < program->operator_count; n++) {
            seconds[n] += instance->threads[thread].seconds[n] / instance->thread_count;
            instance->threads[thread].seconds[n] = 0;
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
    if (!seconds || operators != program->operator_count) return HVEXPORT_BAD_ARGUMENT;
    return run(model, inputs, outputs, samples, seconds);
}

void hvexport_destroy(hvexport_model *model) {
    if (!model) return;
    if (model->pool) pool_destroy(model->pool);
    free(model->jobs);
    instance_destroy(model->instance);
    block_release(&model->weights);
    free(model);
}

const char *hvexport_instruction_set(void) {
    const Variant *variant = fastest_variant(program);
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
