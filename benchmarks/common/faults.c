/* Preloaded into real llama.cpp by the drills.
   With SLOW_PCT=N, each batch loses N percent of its speed; with SLOW_ONLY=generation too, only those of one token.
   With SLOW_BEYOND=N, generation takes four times as long once the context holds N tokens.
   With LEAK_KIB=N, each request's sampler leaves so much behind. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Each use looks its function up once, since the time for that is no part of a planted loss. */
#define NEXT(type, name, ...) \
    ({ static void *next; (type (*)(__VA_ARGS__))(next ? next : (next = dlsym(RTLD_NEXT, name))); })

struct chain_params { bool no_perf; };
struct batch { int32_t tokens; void *arrays[6]; };

static const char *slow_pct, *slow_only, *slow_beyond_tokens;

__attribute__((constructor)) static void read_variables(void) {
    slow_pct = getenv("SLOW_PCT");
    slow_only = getenv("SLOW_ONLY");
    slow_beyond_tokens = getenv("SLOW_BEYOND");
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static int32_t position_in(void *context) {
    void *memory = NEXT(void *, "llama_get_memory", void *)(context);
    return NEXT(int32_t, "llama_memory_seq_pos_max", void *, int32_t)(memory, 0);
}

static double busy_since; /* 0 while no batch is waiting to be slowed */
static int32_t position_before;

static void begin_batch(void *context) {
    if (busy_since) return;
    busy_since = seconds();
    if (slow_only) position_before = position_in(context);
}

int32_t llama_decode(void *context, struct batch batch) {
    begin_batch(context);
    return NEXT(int32_t, "llama_decode", void *, struct batch)(context, batch);
}

/* What newer builds call in place of llama_decode. */
int32_t llama_process(void *context, int32_t kind, void *batch) {
    begin_batch(context);
    return NEXT(int32_t, "llama_process", void *, int32_t, void *)(context, kind, batch);
}

static void slow_by(const char *percent, void *context) {
    double since = busy_since;
    busy_since = 0;
    if (!percent || !since || (slow_only && position_in(context) != position_before + 1)) return;
    double end = since + (seconds() - since) / (1 - atof(percent) / 100);
    while (seconds() < end) {}
}

static void slow_beyond(const char *beyond, void *context) {
    static int32_t last;
    static double since;
    if (!beyond) return;
    int32_t position = position_in(context);
    if (position == last) return;
    double taken = seconds() - since;
    if (position == last + 1 && position >= atoi(beyond) && taken < 0.2) /* longer is a pause between requests */
        while (seconds() < since + 4 * taken) {}
    last = position;
    since = seconds();
}

/* Every build calls this after each token, whichever function it decodes with. */
void llama_synchronize(void *context) {
    NEXT(void, "llama_synchronize", void *)(context);
    slow_by(slow_pct, context);
    slow_beyond(slow_beyond_tokens, context);
}

void *volatile leaked;

void *llama_sampler_chain_init(struct chain_params params) {
    const char *kib = getenv("LEAK_KIB");
    if (kib) leaked = memset(malloc(1024 * atoi(kib)), 1, 1024 * atoi(kib));
    return NEXT(void *, "llama_sampler_chain_init", struct chain_params)(params);
}
