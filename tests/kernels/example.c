// Usage: example WEIGHTS INPUT OUTPUT. The last two are files of raw floats.
#include <stdio.h>

#include "model.h"

static float input[HVEXPORT_INPUT_0_VALUES], output[HVEXPORT_OUTPUT_0_VALUES];

int main(int count, char **arguments) {
    FILE *from = count == 4 ? fopen(arguments[2], "rb") : NULL;
    if (!from || fread(input, sizeof input, 1, from) != 1) return 100;

    hvexport_model *model;
    hvexport_status status = hvexport_create(arguments[1], 0, &model);
    if (status == HVEXPORT_OK)
        status = hvexport_run(model, (const void *[]){input}, (void *[]){output}, 1);
    hvexport_destroy(model);
    if (status != HVEXPORT_OK) {
        fprintf(stderr, "%s\n", hvexport_message(status));
        return status;
    }
    FILE *to = fopen(arguments[3], "wb");
    return !to || fwrite(output, sizeof output, 1, to) != 1 || fclose(to);
}
