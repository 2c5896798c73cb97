#include "cpu.h"

#include <string.h>
#include <time.h>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

static bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

bool cpu_supports(const char *name) {
    unsigned a, b, c, d, saved_registers;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA)) return false;
    __asm__("xgetbv" : "=a"(saved_registers), "=d"(d) : "c"(0));
    if (!has(saved_registers, 0x6)) return false;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(b, bit_AVX2)) return false;
    bool has_avx512 = has(saved_registers, 0xe0) &&
                      has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
    if (!strcmp(name, "avx512")) return has_avx512;
    if (!strcmp(name, "avx512_vnni")) return has_avx512 && has(c, bit_AVX512VNNI);
    if (!strcmp(name, "avx_vnni"))
        return a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVXVNNI);
    return !strcmp(name, "avx2");
}

static const uint64_t FLUSH_BITS = 0x8040;
static uint64_t current_mode(void) { return _mm_getcsr(); }
void cpu_restore_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
void cpu_relax(void) { _mm_pause(); }

#else
#include <asm/hwcap.h>
#include <sys/auxv.h>

bool cpu_supports(const char *name) {
    if (!strcmp(name, "neon_dot")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    return !strcmp(name, "neon") && getauxval(AT_HWCAP) & HWCAP_ASIMD;
}

static const uint64_t FLUSH_BITS = 1 << 24;
static uint64_t current_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
void cpu_restore_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
void cpu_relax(void) { __asm__ volatile("yield"); }
#endif

uint64_t cpu_flush_subnormals(void) {
    uint64_t mode = current_mode();
    cpu_restore_mode(mode | FLUSH_BITS);
    return mode;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
