// A model that hvexport compiled. The library needs only libc and threads.
#ifndef HVEXPORT_H
#define HVEXPORT_H

// Tensors are dense and in row-major order. A "batched" one holds this many values for each sample.
// TENSORS

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct hvexport_model hvexport_model;

typedef enum {
    HVEXPORT_OK = 0,
    HVEXPORT_BAD_ARGUMENT = 1,
    HVEXPORT_UNSUPPORTED_CPU = 2,
    HVEXPORT_UNREADABLE_WEIGHTS = 3,
    HVEXPORT_WRONG_WEIGHTS = 4,
    HVEXPORT_OUT_OF_MEMORY = 5,
} hvexport_status;

// Reads the weights file. `threads` counts the caller; 0 means every CPU in its affinity mask.
hvexport_status hvexport_create(const char *weights, int threads, hvexport_model **model);

// `samples` is the batch size of a model with a dynamic batch, and 1 for any other model.
// Any thread may call this. Calls on one model take turns.
hvexport_status hvexport_run(hvexport_model *model, const void *const *inputs,
                             void *const *outputs, int samples);

// Runs the model, and adds each operator's time to `seconds`, which has `operators` elements.
// The weights file lists the operators.
hvexport_status hvexport_profile(hvexport_model *model, const void *const *inputs,
                                 void *const *outputs, int samples, double *seconds,
                                 int operators);

// No call on the model may be in progress. A null pointer is ignored.
void hvexport_destroy(hvexport_model *model);

// The instruction set whose kernels run on this CPU, or a null pointer if there is none.
const char *hvexport_instruction_set(void);

const char *hvexport_message(hvexport_status status);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
