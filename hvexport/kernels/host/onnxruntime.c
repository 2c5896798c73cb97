// Each program as a custom operator of ONNX Runtime.
//
// The runtime's wheel has no headers, so the little that is used of its C API is declared here.
// That API is a table of functions to which releases only append.
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>

#include "region.h"

enum { API_VERSION = 17, ORT_FAIL = 1, ONNX_UINT8 = 2 };  // 17 added KernelContext_ParallelFor

typedef struct OrtStatus *Status;  // a null pointer for success
typedef void (*const *Table)(void);
static Table api;

#define API(position, result, ...) ((result(*)(__VA_ARGS__))api[position])
#define CreateStatus API(0, Status, int, const char *)
#define CreateCustomOpDomain API(26, Status, const char *, void **)
#define CustomOpDomain_Add API(27, Status, void *, const void *)
#define AddCustomOpDomain API(28, Status, void *, void *)
#define GetTensorMutableData API(51, Status, void *, void **)
#define GetTensorShapeElementCount API(64, Status, void *, size_t *)
#define GetTensorTypeAndShape API(65, Status, void *, void **)
#define KernelContext_GetInput API(90, Status, void *, size_t, void **)
#define KernelContext_GetOutput API(91, Status, void *, size_t, const int64_t *, size_t, void **)
#define ReleaseStatus API(93, void, Status)
#define ReleaseTensorTypeAndShapeInfo API(99, void, void *)
#define KernelContext_ParallelFor API(274, Status, void *, void (*)(void *, size_t), size_t, size_t, void *)

#define TRY(call) \
    for (Status status = (call); status;) return status

typedef struct {
    Table (*GetApi)(uint32_t version);
} OrtApiBase;

// OrtCustomOp as of that version, and then a field of our own.
typedef struct Operator Operator;
struct Operator {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const Operator *);
    const char *(*GetExecutionProviderType)(const Operator *);
    int (*GetInputType)(const Operator *, size_t);
    size_t (*GetInputTypeCount)(const Operator *);
    int (*GetOutputType)(const Operator *, size_t);
    size_t (*GetOutputTypeCount)(const Operator *);
    void *KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const Operator *, size_t);
    int (*GetOutputCharacteristic)(const Operator *, size_t);
    int (*GetInputMemoryType)(const Operator *, size_t);
    void *for_variadic_operators[4];
    Status (*CreateKernelV2)(const Operator *, Table, const void *info, void **kernel);
    Status (*KernelComputeV2)(void *kernel, void *context);
    void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
    const Program *program;
};

typedef struct {
    const Program *program;
    Region *region;
} OperatorKernel;

static Status as_status(const char *failure) {
    return failure ? CreateStatus(ORT_FAIL, failure) : NULL;
}

static const char *name(const Operator *op) { return op->program->name; }
static const char *cpu_provider(const Operator *op) { return NULL; }
static size_t input_count(const Operator *op) { return op->program->input_count + 1; }
static size_t output_count(const Operator *op) { return op->program->output_count; }
static int required_and_in_default_memory(const Operator *op, size_t n) { return 0; }

static int input_type(const Operator *op, size_t n) {
    return n ? (int)op->program->inputs[n - 1].element_type : ONNX_UINT8;
}

static int output_type(const Operator *op, size_t n) {
    return (int)op->program->outputs[n].element_type;
}

static Status create_kernel(const Operator *op, Table table, const void *info, void **created) {
    Region *region;
    TRY(as_status(region_create(op->program, &region)));
    OperatorKernel *kernel = *created = malloc(sizeof *kernel);
    if (!kernel) return region_destroy(region), as_status("there is not enough memory");
    *kernel = (OperatorKernel){op->program, region};
    return NULL;
}

static void destroy_kernel(void *kernel) {
    if (kernel) region_destroy(((OperatorKernel *)kernel)->region);
    free(kernel);
}

static Status read_input(void *context, size_t n, int64_t item_bytes, void **data, int64_t *bytes) {
    void *value, *shape;
    size_t count = 0;
    TRY(KernelContext_GetInput(context, n, &value));
    TRY(GetTensorMutableData(value, data));
    TRY(GetTensorTypeAndShape(value, &shape));
    Status counted = GetTensorShapeElementCount(shape, &count);
    ReleaseTensorTypeAndShapeInfo(shape);
    *bytes = (int64_t)count * item_bytes;
    return counted;
}

static Status make_output(void *context, size_t n, const Port *port, int64_t samples, void **data) {
    int64_t shape[port->rank + 1];
    for (int64_t axis = 0; axis < port->rank; axis++)
        shape[axis] = port->shape[axis] * (port->batched && !axis ? samples : 1);
    void *value;
    TRY(KernelContext_GetOutput(context, n, shape, port->rank, &value));
    return GetTensorMutableData(value, data);
}

static void parallel_for(void *context, void (*work)(void *, size_t), size_t most, void *data) {
    ReleaseStatus(KernelContext_ParallelFor(context, work, most, 0, data));
}

static Status compute(void *argument, void *context) {
    const OperatorKernel *kernel = argument;
    const Program *program = kernel->program;
    void *inputs[program->input_count + 1], *outputs[program->output_count];
    int64_t bytes[program->input_count + 1], samples;
    for (int64_t n = 0; n <= program->input_count; n++) {
        bool is_bytes = !n || program->inputs[n - 1].element_type == ONNX_UINT8;
        TRY(read_input(context, n, is_bytes ? 1 : sizeof(float), &inputs[n], &bytes[n]));
    }
    TRY(as_status(region_samples(program, bytes, &samples)));
    for (int64_t n = 0; n < program->output_count; n++)
        TRY(make_output(context, n, &program->outputs[n], samples, &outputs[n]));
    Tensors tensors = {(const void *const *)inputs, bytes, outputs};
    return as_status(region_run(kernel->region, tensors, parallel_for, context));
}

// Sessions keep pointers to the domain and its operators, so they are made once and never freed.
static Status find_domain(void **found) {
    static void *domain;
    if ((*found = domain)) return NULL;
    Operator *operators = calloc(program_count, sizeof(Operator));
    if (!operators) return as_status("there is not enough memory");
    TRY(CreateCustomOpDomain("hvexport", found));
    for (int64_t n = 0; n < program_count; n++) {
        operators[n] = (Operator){
            .version = API_VERSION,
            .GetName = name,
            .GetExecutionProviderType = cpu_provider,
            .GetInputType = input_type,
            .GetInputTypeCount = input_count,
            .GetOutputType = output_type,
            .GetOutputTypeCount = output_count,
            .KernelDestroy = destroy_kernel,
            .GetInputCharacteristic = required_and_in_default_memory,
            .GetOutputCharacteristic = required_and_in_default_memory,
            .GetInputMemoryType = required_and_in_default_memory,
            .CreateKernelV2 = create_kernel,
            .KernelComputeV2 = compute,
            .program = &programs[n],
        };
        TRY(CustomOpDomain_Add(*found, &operators[n]));
    }
    domain = *found;
    return NULL;
}

__attribute__((visibility("default"))) Status RegisterCustomOps(void *options,
                                                                const OrtApiBase *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    if (!(api = base->GetApi(API_VERSION))) {
        api = base->GetApi(1);
        return as_status("this plugin needs a newer ONNX Runtime");
    }
    void *domain;
    pthread_mutex_lock(&lock);
    Status status = find_domain(&domain);
    pthread_mutex_unlock(&lock);
    return status ? status : AddCustomOpDomain(options, domain);
}
