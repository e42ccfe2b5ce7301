// Runs a grid on one host thread: block after block, with a fiber for each CUDA thread.
//
// Blocks, warps and lanes run in a shuffled order, and a warp runs on until it meets a block
// barrier, so a kernel that lacks a barrier or relies on an order tends to give a wrong result.

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Index { unsigned x; };

enum { MAX_THREADS = 1024, STACK_BYTES = 64 * 1024 + 320, SHARED_BYTES = 256 * 1024 };
enum { POISON = 0xA5, GUARD_BYTES = 4096 };
enum State { AT_WARP, AT_BLOCK, DONE };
enum Outcome { FINE, DIVERGED_WARP, DIVERGED_BLOCK, SHARED_OVERRUN };

extern "C" {
Index threadIdx, blockIdx, blockDim, gridDim;
alignas(16) unsigned char _dynamic_shared[SHARED_BYTES + GUARD_BYTES];
}

struct Fiber {
  void* context[5];
  void* stack;
  State state;
  int line;
  bool started;
};

static Fiber fibers[MAX_THREADS];
static void* scheduler[5];
static long long offered[32], exchanged[32];
static void (*entry)(const void*);
static const void* arguments;
static unsigned long long random_state = 1;

static unsigned draw() {
  random_state = random_state * 6364136223846793005ull + 1442695040888963407ull;
  return random_state >> 33;
}

static void shuffle(unsigned* order, unsigned count) {
  for (unsigned i = 0; i < count; i++) {
    unsigned j = draw() % (i + 1);
    order[i] = order[j];
    order[j] = i;
  }
}

// The builtin jumps save no signal mask, so a switch makes no system call, unlike swapcontext.
__attribute__((noinline)) static void jump(void** context) { __builtin_longjmp(context, 1); }

__attribute__((noinline)) static void pause(State state) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  if (!__builtin_setjmp(fiber.context)) jump(scheduler);
}

static void run_fiber() {
  for (;;) {
    entry(arguments);
    pause(DONE);
  }
}

static void start(Fiber& fiber) {
  static ucontext_t context;
  getcontext(&context);
  if (!fiber.stack) fiber.stack = malloc(STACK_BYTES);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, run_fiber, 0);
  fiber.started = true;
  setcontext(&context);
}

__attribute__((noinline)) static void resume(unsigned thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  if (!fibers[thread].started) start(fibers[thread]);
  jump(fibers[thread].context);
}

extern "C" void wait_for_block() { pause(AT_BLOCK); }

extern "C" const long long* exchange_in_warp(long long word, int line) {
  offered[threadIdx.x & 31] = word;
  fibers[threadIdx.x].line = line;
  pause(AT_WARP);
  return exchanged;
}

// Runs a warp to its next block barrier or its end. False if its lanes part ways.
static bool run_warp(unsigned warp) {
  const Fiber* lanes = fibers + 32 * warp;
  for (;;) {
    unsigned first = draw(), step = draw() | 1;
    for (unsigned i = 0; i < 32; i++) resume(32 * warp + (first + i * step) % 32);
    for (unsigned i = 1; i < 32; i++) {
      if (lanes[i].state != lanes[0].state) return false;
      if (lanes[i].state == AT_WARP && lanes[i].line != lanes[0].line) return false;
    }
    if (lanes[0].state != AT_WARP) return true;
    memcpy(exchanged, offered, sizeof exchanged);
  }
}

static Outcome run_block() {
  unsigned warps = blockDim.x / 32, order[MAX_THREADS / 32];
  do {
    shuffle(order, warps);
    for (unsigned i = 0; i < warps; i++)
      if (!run_warp(order[i])) return DIVERGED_WARP;
    for (unsigned i = 1; i < warps; i++)
      if (fibers[32 * i].state != fibers[0].state) return DIVERGED_BLOCK;
  } while (fibers[0].state != DONE);
  return FINE;
}

extern "C" int run_grid(void (*kernel)(const void*), const void* record, unsigned blocks,
                        unsigned threads, unsigned shared_bytes) {
  entry = kernel;
  arguments = record;
  gridDim.x = blocks;
  blockDim.x = threads;
  unsigned* order = (unsigned*)calloc(blocks, sizeof(unsigned));
  shuffle(order, blocks);
  Outcome outcome = FINE;
  for (unsigned i = 0; i < blocks && outcome == FINE; i++) {
    blockIdx.x = order[i];
    memset(_dynamic_shared, POISON, shared_bytes + GUARD_BYTES);
    outcome = run_block();
    for (unsigned j = 0; shared_bytes && j < GUARD_BYTES; j++)
      if (_dynamic_shared[shared_bytes + j] != POISON) outcome = SHARED_OVERRUN;
  }
  free(order);
  if (outcome != FINE)
    for (Fiber& fiber : fibers) fiber.started = false;
  return outcome;
}
