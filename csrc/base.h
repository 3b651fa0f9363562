/* Atomics, time and named steps: what every file of the core needs. */
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "layout.h"

#include "api.h"

/* Every protocol step is sequentially consistent. PEEK and POKE are for hints, and for fields that
 * a later STORE or CAS publishes. README.md, "Memory order", argues each use. */
#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_SEQ_CST)
#define STORE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_SEQ_CST)
#define SWAP(field, value) __atomic_exchange_n(&(field), (value), __ATOMIC_SEQ_CST)
#define ADD(field, value) __atomic_add_fetch(&(field), (value), __ATOMIC_SEQ_CST)
#define CAS(field, old, new) __extension__({ \
    __typeof__(field) expected_ = (old); \
    __atomic_compare_exchange_n(&(field), &expected_, (new), false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); })
#define PEEK(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)
#define POKE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELAXED)
#define PUBLISH(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELEASE)
#define RAISE_TO(field, value) \
    for (__typeof__(field) was_; (was_ = LOAD(field)) < (value) && !CAS(field, was_, (value));)

#define LIKELY(test) __builtin_expect(!!(test), 1)
#define UNLIKELY(test) __builtin_expect(!!(test), 0)
#define OUT_OF_LINE __attribute__((cold, noinline)) /* keeps a rare path from swelling a hot caller */
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define ROUND_UP(size, unit) (((size) + (unit) - 1) / (unit) * (unit))

/* A test build sends itself the signal that SHMLOCK_STEP="name:signal[:times to pass first]" asks for. */
#ifdef SHMLOCK_STEPS
void step_reached(const char *name);
#define STEP(name) step_reached(name)
#else
#define STEP(name) ((void)0)
#endif

#define MICROSECOND UINT64_C(1000)
#define MILLISECOND UINT64_C(1000000)
#define SECOND UINT64_C(1000000000)
#define NEVER UINT64_MAX

typedef struct {
    uint32_t pid;
    uint64_t pid_namespace; /* 0 if unknown */
    uint64_t clock_offset;  /* of this time namespace, so that all processes agree on the time */
    uint64_t page_size;
    uint64_t forks;         /* changes in each child: what was noted under another value is the parent's */
    bool has_other_cpus;
} Process;

extern Process process;
void process_identify(void);

static inline uint64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec - process.clock_offset;
}

static inline uint64_t clock_now(void) { return read_clock(CLOCK_MONOTONIC); }
static inline uint64_t clock_coarse(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

static inline struct timespec as_timespec(uint64_t span)
{
    return (struct timespec){.tv_sec = (time_t)(span / SECOND), .tv_nsec = (long)(span % SECOND)};
}

static inline void sleep_for(uint64_t span)
{
    struct timespec pause = as_timespec(span);
    nanosleep(&pause, NULL);
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb" ::: "memory");
#endif
}

/* Returns the time at which it stopped. */
static inline uint64_t spin_until(uint64_t until)
{
    uint64_t now;
    do
        cpu_relax();
    while ((now = clock_now()) < until);
    return now;
}
