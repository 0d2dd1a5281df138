// Preloaded into sweeps on HTP's simulator, which spends most of its time in these calls of the C
// library. They return what the library's own do, bit for bit.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <math.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

static double power_of_two(int n) {
    uint64_t bits = (uint64_t)(n + 1023) << 52;
    double x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// The product is exact as a double, so it is rounded once. Beyond 300, any float leaves its range.
float ldexpf(float x, int n) {
    return (float)(x * power_of_two(n < -300 ? -300 : n > 300 ? 300 : n));
}

double ldexp(double x, int n) { return n >= -1022 && n <= 1023 ? x * power_of_two(n) : scalbn(x, n); }

double pow(double x, double y) {
    if (x == 2 && fabs(y) <= 1022 && y == (int)y) return power_of_two((int)y);
    static double (*next)(double, double);
    if (!next) next = (double (*)(double, double))dlsym(dlopen("libm.so.6", RTLD_NOW), "pow");
    return next(x, y);
}

// Its eight idle vector threads yield in a loop, and take the cores from those with work.
int sched_yield(void) { return nanosleep(&(struct timespec){.tv_nsec = 1000000}, NULL); }
