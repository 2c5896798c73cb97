// What the host needs to know about the processor.
#pragma once
#include <stdbool.h>
#include <stdint.h>

bool cpu_supports(const char *instruction_set);

// Makes subnormal floats count as zero, since they are very slow. Returns the previous mode.
uint64_t cpu_flush_subnormals(void);
void cpu_restore_mode(uint64_t mode);

// Tells the processor that this thread is waiting in a loop.
void cpu_relax(void);

double seconds_now(void);
