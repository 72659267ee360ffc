// The calls of the CUDA driver that brood makes. Device memory is host memory, and all work is done at once.
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cassert>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "function.h"

namespace {

constexpr int NOT_FOUND = 500, INVALID_IMAGE = 200, INVALID_VALUE = 1;
constexpr size_t PAGE = 4096;
constexpr unsigned SHARED_BYTES = 227 << 10;

std::mutex mutex;
char handle;  // stands for every stream and event

struct Mapping {
    char* first;
    size_t bytes;
    int device;
    bool is_pooled;
};
std::map<const char*, Mapping> mappings;  // by the address that was handed out

char contexts[64];  // one for each device
thread_local char* current_context;

// A launch, with its own copy of the arguments.
struct Launch {
    emulator::Function* function;
    unsigned x, y, threads, shared_bytes;
    bool starts_early;
    std::vector<std::vector<char>> arguments;

    // A kernel that may start early must await those before it, or the next would not wait for them either.
    void run() {
        std::vector<void*> pointers;
        for (auto& argument : arguments) pointers.push_back(argument.data());
        const std::lock_guard lock(mutex);
        const bool has_awaited = function->run(x, y, threads, shared_bytes, pointers.data());
        assert(has_awaited || !starts_early);
    }
};

using Graph = std::vector<Launch>;
thread_local Graph* capture;

int submit(Launch launch, void** arguments) {
    if (launch.x == 0 || launch.y == 0 || launch.y > 65535) return INVALID_VALUE;
    if (launch.shared_bytes > launch.function->most_shared_bytes) return INVALID_VALUE;
    for (const size_t* size = launch.function->argument_sizes; *size; ++size, ++arguments) {
        launch.arguments.emplace_back(static_cast<char*>(*arguments), static_cast<char*>(*arguments) + *size);
    }
    if (capture) capture->push_back(launch);
    else launch.run();
    return 0;
}

// As CUlaunchConfig. The one attribute that brood uses lets a kernel start early.
struct Config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
};

template <class Value>
int give(Value* out, Value value) {
    *out = value;
    return 0;
}

}  // namespace

extern "C" {

// These two are for the stand-in for NCCL.
int emulator_current_device() { return current_context ? current_context - contexts : -1; }

// The device that holds an allocation, or -1 if it is from a pool, which other devices cannot reach.
int emulator_device_for_peers(const char* address) {
    const std::lock_guard lock(mutex);
    return mappings.at(address).is_pooled ? -1 : mappings.at(address).device;
}

int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGetCount(int* count) { return give(count, getenv("EMULATED_GPUS") ? atoi(getenv("EMULATED_GPUS")) : 1); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name, int len, int) { return snprintf(name, len, "emulated H100") < 0; }
int cuDevicePrimaryCtxRetain(char** context, int device) { return give(context, contexts + device); }
int cuDevicePrimaryCtxRelease_v2(int) { return 0; }
int cuCtxGetCurrent(char** context) { return give(context, current_context); }
int cuCtxSetCurrent(char* context) { return give(&current_context, context); }
int cuCtxSynchronize() { return 0; }
int cuStreamCreate(char** stream, unsigned) { return give(stream, &handle); }
int cuStreamSynchronize(char*) { return 0; }
int cuStreamDestroy_v2(char*) { return 0; }
int cuEventCreate(char** event, unsigned) { return give(event, &handle); }
int cuEventRecord(char*, char*) { return 0; }
int cuEventQuery(char*) { return 0; }
int cuEventDestroy_v2(char*) { return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { return give(free, *total = size_t(1) << 30); }

int cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int MULTIPROCESSORS = 16, MAJOR = 75, MOST_SHARED_BYTES = 97, HAS_MEMORY_POOLS = 115;
    const std::map<int, int> values = {
        {MULTIPROCESSORS, 3}, {MAJOR, 9}, {MOST_SHARED_BYTES, SHARED_BYTES}, {HAS_MEMORY_POOLS, 1}};
    return give(value, values.count(attribute) ? values.at(attribute) : 0);
}

// New memory holds rubbish, and ends within 16 bytes of a page that faults.
int cuMemAlloc_v2(char** address, size_t bytes) {
    const size_t aligned = (bytes + 15) / 16 * 16, usable = (aligned + PAGE - 1) / PAGE * PAGE;
    char* first =
        static_cast<char*>(mmap(nullptr, usable + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(first + usable, PAGE, PROT_NONE);
    memset(first, 0xa5, usable);
    const std::lock_guard lock(mutex);
    mappings[first + usable - aligned] = {first, usable + PAGE, emulator_current_device(), false};
    return give(address, first + usable - aligned);
}

int cuMemFree_v2(char* address) {
    const std::lock_guard lock(mutex);
    const Mapping mapping = mappings.extract(address).mapped();
    return munmap(mapping.first, mapping.bytes);
}

int cuMemAllocAsync(char** address, size_t bytes, char*) {
    cuMemAlloc_v2(address, bytes);
    const std::lock_guard lock(mutex);
    return give(&mappings.at(*address).is_pooled, true);
}

int cuMemFreeAsync(char* address, char*) { return cuMemFree_v2(address); }

int cuMemHostAlloc(char** address, size_t bytes, unsigned) { return cuMemAlloc_v2(address, bytes); }
int cuMemFreeHost(char* address) { return cuMemFree_v2(address); }

int cuMemsetD8Async(void* to, unsigned char value, size_t bytes, char*) { return !memset(to, value, bytes); }
int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, char*) { return !memcpy(to, from, bytes); }
int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, char*) { return !memcpy(to, from, bytes); }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, char*) { return !memcpy(to, from, bytes); }

// A "cubin" is a shared library, which ends with its section headers. Its file stays open to keep its name unique.
int cuModuleLoadData(void** module, const Elf64_Ehdr* image) {
    const ssize_t bytes = image->e_shoff + image->e_shnum * image->e_shentsize;
    const int file = memfd_create("module", MFD_CLOEXEC);
    if (write(file, image, bytes) != bytes) return INVALID_IMAGE;
    *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
    return *module ? 0 : INVALID_IMAGE;
}

int cuModuleUnload(void*) { return 0; }

int cuModuleGetFunction(void** function, void* module, const char* name) {
    *function = dlsym(module, (std::string("function_") + name).c_str());
    return *function ? 0 : NOT_FOUND;
}

int cuFuncSetAttribute(emulator::Function* function, int attribute, unsigned value) {
    constexpr int MOST_SHARED_BYTES = 8;
    if (attribute == MOST_SHARED_BYTES) function->most_shared_bytes = value;
    return value > SHARED_BYTES ? INVALID_VALUE : 0;
}

int cuLaunchKernelEx(const Config* config, emulator::Function* function, void** arguments, void**) {
    const bool starts_early = config->attribute_count > 0;
    return submit(
        {function, config->grid[0], config->grid[1], config->block[0], config->shared_bytes, starts_early, {}},
        arguments);
}

// It takes only two dimensions of 8-byte elements.
int cuTensorMapEncodeTiled(emulator::TensorMap* map, int, unsigned rank, const unsigned char* start,
                           const size_t* sizes, const size_t* strides, const unsigned* box, const unsigned*, int, int,
                           int, int) {
    if (rank != 2 || (size_t(start) | strides[0]) % 16 != 0 || box[0] > 256 || box[1] > 256) return INVALID_VALUE;
    return give(map, {start, strides[0], sizes[1], 8 * box[0], box[1], {}});
}

int cuStreamBeginCapture_v2(char*, int) { return give(&capture, new Graph); }
int cuStreamEndCapture(char*, Graph** graph) { return give(graph, std::exchange(capture, nullptr)); }
int cuGraphInstantiateWithFlags(Graph** ready, Graph* graph, unsigned long long) {
    return give(ready, new Graph(*graph));
}
int cuGraphDestroy(Graph* graph) { return delete graph, 0; }
int cuGraphExecDestroy(Graph* ready) { return delete ready, 0; }

int cuGraphLaunch(Graph* ready, char*) {
    for (Launch& launch : *ready) launch.run();
    return 0;
}
}
