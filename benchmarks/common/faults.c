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

#define NEXT(type, name, ...) ((type (*)(__VA_ARGS__))dlsym(RTLD_NEXT, name))

struct chain_params { bool no_perf; };
struct batch { int32_t tokens; void *arrays[6]; };

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

static double busy_since; /* 0 while no batch is waiting to be slowed */

int32_t llama_decode(void *context, struct batch batch) {
    const char *only = getenv("SLOW_ONLY");
    bool is_spared = only && !strcmp(only, "generation") && batch.tokens > 1;
    if (is_spared || !busy_since) busy_since = is_spared ? 0 : seconds();
    return NEXT(int32_t, "llama_decode", void *, struct batch)(context, batch);
}

static void slow_by(const char *percent) {
    if (!percent || !busy_since) return;
    double end = busy_since + (seconds() - busy_since) / (1 - atof(percent) / 100);
    while (seconds() < end) {}
    busy_since = 0;
}

static void slow_beyond(const char *beyond, void *context) {
    static int32_t last;
    static double since;
    if (!beyond) return;
    void *memory = NEXT(void *, "llama_get_memory", void *)(context);
    int32_t position = NEXT(int32_t, "llama_memory_seq_pos_max", void *, int32_t)(memory, 0);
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
    slow_by(getenv("SLOW_PCT"));
    slow_beyond(getenv("SLOW_BEYOND"), context);
}

void *volatile leaked;

void *llama_sampler_chain_init(struct chain_params params) {
    const char *kib = getenv("LEAK_KIB");
    if (kib) leaked = memset(malloc(1024 * atoi(kib)), 1, 1024 * atoi(kib));
    return NEXT(void *, "llama_sampler_chain_init", struct chain_params)(params);
}
