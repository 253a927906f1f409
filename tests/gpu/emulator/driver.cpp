/* A stand-in for libcuda.so.1, under the real cuda-bindings: the calls that Tilemul makes, and the rules of each.

   Work on a stream is put off until something waits for it, so a missing wait reads what is not there yet. Tests
   steer it with variables, which are read at each use:

       EMULATED_KERNELS      the library that holds the kernels, whatever code is loaded
       EMULATED_DEVICES, EMULATED_CAPABILITY, EMULATED_DRIVER, EMULATED_MEMORY_BYTES
       EMULATED_SHARED_BYTES  of a multiprocessor
       EMULATED_FAULT        while the file of this name exists, launches fail
       EMULATED_FLUSH        1: kernels flush subnormals */
#include <dlfcn.h>
#include <unistd.h>

#include <cfenv>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "block.h"

void run_grid(void (*call)(const void *), const void *arguments, Index grid, int threads, size_t shared_bytes);

int retained_contexts; /* which tests read */

namespace {

enum Result { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_FOUND = 500, ILLEGAL_ADDRESS = 700 };

constexpr int MOST_DEVICES = 8, MOST_SHARED_BYTES = 99 << 10; /* the least of any card that is taken */

struct Stream {
    std::deque<std::function<void()>> work;
    size_t done = 0;

    size_t queued() const { return done + work.size(); }
    void run_until(size_t count) {
        while (done < count) {
            auto next = std::move(work.front());
            work.pop_front(), done++;
            next();
        }
    }
};

struct Event {
    Stream *stream = nullptr;
    size_t count = 0;

    void await() const {
        if (stream) stream->run_until(count);
    }
};

struct Function {
    void (*call)(const void *);
    size_t argument_bytes, shared_limit;
};

/* Allocations by address. */
struct Memory {
    std::map<char *, size_t> sizes;
    size_t used = 0;

    void *allocate(size_t bytes) {
        void *start;
        if (posix_memalign(&start, 256, bytes)) return nullptr;
        sizes[(char *)start] = bytes, used += bytes;
        return memset(start, 0x7b, bytes);
    }
    Result release(void *start) {
        auto found = sizes.find((char *)start);
        if (found == sizes.end()) return INVALID_VALUE;
        memset(start, 0x7b, found->second);
        used -= found->second, sizes.erase(found), free(start);
        return SUCCESS;
    }
    bool holds(const void *start, size_t bytes) const {
        auto found = sizes.upper_bound((char *)start);
        return found != sizes.begin() && (--found, (char *)start + bytes <= found->first + found->second);
    }
};

std::mutex turn;
Memory devices[MOST_DEVICES], pinned;
thread_local std::vector<Memory *> contexts;

long long setting(const char *name, long long otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }
size_t memory_bytes() { return setting("EMULATED_MEMORY_BYTES", 1 << 30); }

void flush_subnormals(bool flushes) {
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr((__builtin_ia32_stmxcsr() & ~0x8040) | (flushes ? 0x8040 : 0));
#else
    __builtin_aarch64_set_fpcr((__builtin_aarch64_get_fpcr() & ~(1 << 24)) | flushes << 24);
#endif
}

Result queue_copy(Stream *stream, void *to, const void *from, size_t bytes, const void *host, const void *device) {
    if (!pinned.holds(host, bytes) || !contexts.back()->holds(device, bytes)) return INVALID_VALUE;
    stream->work.push_back([=] { memcpy(to, from, bytes); });
    return SUCCESS;
}

std::map<std::string, void *> calls;

/* Defines a call, and lists it by name. Most need a context to be current in their thread. */
#define CALL_IF(is_allowed, name, parameters, ...)                          \
    Result name parameters {                                                \
        std::lock_guard<std::mutex> guard(turn);                            \
        if (!(is_allowed)) return INVALID_CONTEXT;                          \
        __VA_ARGS__;                                                        \
        return SUCCESS;                                                     \
    }                                                                       \
    bool name##_is_listed = (calls[#name] = (void *)name);
#define CALL(...) CALL_IF(true, __VA_ARGS__)
#define CALL_IN_CONTEXT(...) CALL_IF(!contexts.empty(), __VA_ARGS__)

CALL(cuInit, (unsigned), if (!setting("EMULATED_DEVICES", 1)) return NO_DEVICE)
CALL(cuDriverGetVersion, (int *version), *version = setting("EMULATED_DRIVER", 13000))
CALL(cuDeviceGetCount, (int *count), *count = setting("EMULATED_DEVICES", 1))
CALL(cuDeviceGet, (int *device, int index), *device = index)
CALL(cuDeviceGetName, (char *name, int room, int), snprintf(name, room, "Emulated GPU"))
CALL(cuDeviceTotalMem, (size_t *bytes, int), *bytes = memory_bytes())
CALL(cuDeviceGetAttribute, (int *value, int attribute, int), {
    int capability = setting("EMULATED_CAPABILITY", 90);
    /* Three multiprocessors, so that blocks must share out tiles, at a clock that makes up for it. */
    std::map<int, int> known = {{13, 80000000}, {16, 3}, {36, 2600000}, {37, 5120}, {75, capability / 10}, {76, capability % 10}, {87, 2}};
    if (!known.count(attribute)) return INVALID_VALUE;
    *value = known[attribute];
})
CALL(cuDevicePrimaryCtxRetain, (Memory **context, int device), *context = devices + device, retained_contexts++)
CALL(cuDevicePrimaryCtxRelease, (int), retained_contexts--)
CALL(cuCtxPushCurrent, (Memory *context), contexts.push_back(context))
CALL_IN_CONTEXT(cuCtxPopCurrent, (Memory **context), *context = contexts.back(), contexts.pop_back())

CALL_IN_CONTEXT(cuMemGetInfo, (size_t *spare, size_t *all), *all = memory_bytes(), *spare = *all - std::min(*all, contexts.back()->used))
CALL_IN_CONTEXT(cuMemAlloc, (void **start, size_t bytes), {
    if (!bytes) return INVALID_VALUE;
    if (contexts.back()->used + bytes > memory_bytes() || !(*start = contexts.back()->allocate(bytes))) return OUT_OF_MEMORY;
})
CALL_IN_CONTEXT(cuMemFree, (void *start), return contexts.back()->release(start))
CALL_IN_CONTEXT(cuMemHostAlloc, (void **start, size_t bytes, unsigned), if (!(*start = pinned.allocate(bytes))) return OUT_OF_MEMORY)
CALL_IN_CONTEXT(cuMemFreeHost, (void *start), return pinned.release(start))
CALL_IN_CONTEXT(cuMemcpyHtoDAsync, (void *to, const void *from, size_t bytes, Stream *stream), return queue_copy(stream, to, from, bytes, from, to))
CALL_IN_CONTEXT(cuMemcpyDtoHAsync, (void *to, const void *from, size_t bytes, Stream *stream), return queue_copy(stream, to, from, bytes, to, from))
CALL_IN_CONTEXT(cuMemsetD8Async, (void *to, unsigned char value, size_t bytes, Stream *stream), {
    if (!contexts.back()->holds(to, bytes)) return INVALID_VALUE;
    stream->work.push_back([=] { memset(to, value, bytes); });
})

CALL_IN_CONTEXT(cuModuleLoadData, (void **module, const char *code), {
    if (memcmp(code, "\177ELF", 4) || !(*module = dlopen(getenv("EMULATED_KERNELS"), RTLD_NOW))) return INVALID_VALUE;
})
CALL_IN_CONTEXT(cuModuleUnload, (void *), )
CALL_IN_CONTEXT(cuModuleGetFunction, (Function **function, void *module, const char *name), {
    void *call = dlsym(module, (std::string(name) + "_call").c_str()), *bytes = dlsym(module, (std::string(name) + "_bytes").c_str());
    if (!call) return NOT_FOUND;
    *function = new Function{(void (*)(const void *))call, *(size_t *)bytes, 48 << 10};
})
CALL_IN_CONTEXT(cuFuncSetAttribute, (Function *function, int attribute, int value), {
    if (attribute != 8 || value > MOST_SHARED_BYTES) return INVALID_VALUE;
    function->shared_limit = value;
})
CALL_IN_CONTEXT(cuOccupancyMaxActiveBlocksPerMultiprocessor, (int *blocks, Function *, int threads, size_t shared_bytes), {
    *blocks = std::min<size_t>(2048 / threads, setting("EMULATED_SHARED_BYTES", 228 << 10) / (shared_bytes + 1024));
})
CALL_IN_CONTEXT(cuLaunchKernel,
                (Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y, unsigned threads_z,
                 unsigned shared_bytes, Stream *stream, char **arguments, void **extra), {
    if (getenv("EMULATED_FAULT") && !access(getenv("EMULATED_FAULT"), F_OK)) return ILLEGAL_ADDRESS;
    if (!x || x >> 31 || !y || y >> 16 || z * threads_y * threads_z != 1 || threads % 32 || threads > 1024 || extra) return INVALID_VALUE;
    if (shared_bytes > function->shared_limit) return INVALID_VALUE;
    std::vector<char> copied(arguments[0], arguments[0] + function->argument_bytes);
    stream->work.push_back([=] {
        fenv_t callers;
        fegetenv(&callers);
        flush_subnormals(setting("EMULATED_FLUSH", 0));
        run_grid(function->call, copied.data(), {x, y}, threads, shared_bytes);
        fesetenv(&callers);
    });
})

CALL_IN_CONTEXT(cuStreamCreate, (Stream **stream, unsigned), *stream = new Stream)
CALL_IN_CONTEXT(cuStreamDestroy, (Stream *stream), stream->run_until(stream->queued()))
CALL_IN_CONTEXT(cuStreamSynchronize, (Stream *stream), stream->run_until(stream->queued()))
CALL_IN_CONTEXT(cuStreamWaitEvent, (Stream *stream, Event *event, unsigned), stream->work.push_back([as_now = *event] { as_now.await(); }))
CALL_IN_CONTEXT(cuEventCreate, (Event **event, unsigned), *event = new Event)
CALL_IN_CONTEXT(cuEventDestroy, (Event *event), delete event)
CALL_IN_CONTEXT(cuEventRecord, (Event *event, Stream *stream), *event = {stream, stream->queued()})
CALL_IN_CONTEXT(cuEventSynchronize, (Event *event), event->await())

}  // namespace

extern "C" Result cuGetProcAddress_v2(const char *name, void **call, int, uint64_t, int *status) {
    *call = calls.count(name) ? calls[name] : nullptr;
    if (status) *status = !*call;
    return SUCCESS;
}
