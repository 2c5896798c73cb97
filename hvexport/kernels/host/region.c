// A run is one parallel loop of the runtime, inside which the threads go from phase to phase.
// ONNX Runtime does not tell an operator its thread count, so the work is cut for the largest
// number of threads that have joined a run so far.
#include "region.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cpu.h"
#include "instance.h"
#include "jobs.h"

static const char NO_MEMORY[] = "there is not enough memory";

// What one call needs. Calls that overlap get one each.
typedef struct Call {
    Instance *instance;
    Jobs *jobs;
    int planned_threads;
    _Atomic int joined;
    int64_t run;
    ParallelFor parallel_for;
    void *runtime;
    struct Call *next;
} Call;

struct Region {
    const Program *program;
    pthread_mutex_t lock;
    Block weights;
    bool has_weights;
    Call *idle;
};

const char *region_create(const Program *program, Region **region) {
    if (!fastest_variant(program)) return "the plugin has no kernels for this CPU";
    if (!(*region = malloc(sizeof(Region)))) return NO_MEMORY;
    **region = (Region){program, PTHREAD_MUTEX_INITIALIZER};
    return NULL;
}

const char *region_samples(const Program *program, const int64_t *input_bytes, int64_t *samples) {
    const Port *ports = program->inputs;
    *samples = 1;
    for (int64_t n = 0; n < program->input_count; n++)
        if (ports[n].batched) *samples = input_bytes[n + 1] / ports[n].bytes;
    for (int64_t n = 0; n < program->input_count; n++)
        if (input_bytes[n + 1] != ports[n].bytes * (ports[n].batched ? *samples : 1))
            return "an input does not have the size that the plugin was compiled for";
    return NULL;
}

// The kernels need aligned weights, and are faster with them in huge pages.
static const char *copy_weights(Region *region, const void *weights, int64_t bytes) {
    if (bytes == region->program->weights_bytes) {
        if (!block_allocate(&region->weights, bytes)) return NO_MEMORY;
        memcpy(region->weights.data, weights, bytes);
        if ((region->has_weights = weights_match(region->program, region->weights.data)))
            return NULL;
        block_release(&region->weights);
        region->weights = (Block){0};
    }
    return "the weights are damaged, or belong to another plugin";
}

// If memory is short, the earlier plan stays.
static void plan(Call *call, int threads) {
    Jobs *jobs = jobs_create(call->instance->program, threads, instance_job, call->instance);
    if (!jobs) return;
    free(call->jobs);
    call->jobs = jobs, call->planned_threads = threads, call->run = 0;
}

static void call_destroy(Call *call) {
    free(call->jobs);
    instance_destroy(call->instance);
    free(call);
}

static Call *call_create(const Region *region) {
    long cpus = sysconf(_SC_NPROCESSORS_CONF);
    int threads = cpus < 1 ? 1 : cpus > MOST_THREADS ? MOST_THREADS : (int)cpus;
    Call *call = calloc(1, sizeof *call);
    if (!call) return NULL;
    if ((call->instance = instance_create(region->program, region->weights.data, threads)))
        plan(call, 1);
    if (call->jobs) return call;
    call_destroy(call);
    return NULL;
}

static void join_run(void *data, size_t index) {
    (void)index;
    Call *call = data;
    if (jobs_finished(call->jobs, call->run)) return;
    uint64_t mode = cpu_flush_subnormals();
    jobs_run(call->jobs, call->joined++, call->run);
    cpu_restore_mode(mode);
}

static void run_phases(void *data) {
    Call *call = data;
    call->joined = 0;
    call->parallel_for(call->runtime, join_run, call->instance->thread_count, call);
    join_run(call, 0);  // in case the runtime ran nothing
    call->run++;
    if (call->joined > call->planned_threads) plan(call, call->joined);
}

const char *region_run(Region *region, Tensors tensors, ParallelFor parallel_for, void *runtime) {
    int64_t samples;
    const char *failure = region_samples(region->program, tensors.input_bytes, &samples);
    pthread_mutex_lock(&region->lock);
    if (!failure && !region->has_weights)
        failure = copy_weights(region, tensors.inputs[0], tensors.input_bytes[0]);
    Call *call = failure ? NULL : region->idle;
    if (call) region->idle = call->next;
    pthread_mutex_unlock(&region->lock);
    if (failure) return failure;
    if (!call && !(call = call_create(region))) return NO_MEMORY;

    call->parallel_for = parallel_for, call->runtime = runtime;
    instance_run(call->instance, tensors.inputs + 1, tensors.outputs, samples, run_phases, call);

    pthread_mutex_lock(&region->lock);
    call->next = region->idle;
    region->idle = call;
    pthread_mutex_unlock(&region->lock);
    return NULL;
}

void region_destroy(Region *region) {
    for (Call *call; (call = region->idle); call_destroy(call)) region->idle = call->next;
    block_release(&region->weights);
    free(region);
}
