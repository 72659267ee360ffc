// The calls of NCCL that brood makes, between the emulated GPUs of one process. It has the worst of all versions: it
// writes straight into its peers' buffers, as those up to 2.22 do, and connects in the first all-reduce, as later ones
// do.
//
//   EMULATED_NCCL_INIT_MS      how long a communicator takes to form
//   EMULATED_NCCL_CONNECT_MS   how long its first all-reduce takes
//   EMULATED_NCCL_ABORT_HANGS  if 1, ncclCommAbort never returns
//   EMULATED_NCCL_VERSION      what ncclGetVersion gives
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

extern "C" int emulator_current_device();
extern "C" int emulator_device_for_peers(const void* address);

namespace {

using Clock = std::chrono::steady_clock;

constexpr int SUCCESS = 0, CUDA_ERROR = 1, INVALID_USAGE = 5, IN_PROGRESS = 7;

struct UniqueId {
    int number;
    char rest[124];
};

struct Group {
    size_t ranks;
    std::map<int, int> devices;     // by rank
    std::vector<int64_t*> buffers;  // of the ranks that have entered the next all-reduce
    size_t count = 0;               // of the values in each
    int finished_all_reduces = 0;
    Clock::time_point ready_at;
    int error = SUCCESS;
    bool is_aborted = false;
};

struct Communicator {
    Group* group;
    int device;
    int started_all_reduces;
};

std::mutex mutex;
std::map<int, Group> groups;
int last_id;
const char* last_error = "";

int setting(const char* name, int otherwise = 0) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

Clock::time_point after(const char* name) { return Clock::now() + std::chrono::milliseconds(setting(name)); }

int fail(Group& group, int error, const char* detail) {
    last_error = detail;
    return group.error = error;
}

void add_up(Group& group) {
    for (size_t i = 0; i < group.count; ++i) {
        uint64_t sum = 0;
        for (const int64_t* buffer : group.buffers) sum += buffer[i];
        for (int64_t* buffer : group.buffers) buffer[i] = sum;
    }
    group.buffers.clear();
    ++group.finished_all_reduces;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) { return *version = setting("EMULATED_NCCL_VERSION", 22203), SUCCESS; }
const char* ncclGetErrorString(int error) { return error == INVALID_USAGE ? "invalid usage" : "unhandled cuda error"; }
const char* ncclGetLastError(Communicator*) { return last_error; }

int ncclGetUniqueId(UniqueId* id) {
    const std::lock_guard lock(mutex);
    *id = {++last_id, {}};
    return SUCCESS;
}

int ncclCommInitRankConfig(Communicator** communicator, int ranks, UniqueId id, int rank, void*) {
    const std::lock_guard lock(mutex);
    Group& group = groups[id.number];
    const int device = emulator_current_device();
    *communicator = new Communicator{&group, device, 0};
    for (const auto& [other, its_device] : group.devices) {
        if (its_device == device) fail(group, INVALID_USAGE, "two ranks are on one GPU");
    }
    group.ranks = ranks;
    group.devices[rank] = device;
    group.ready_at = after("EMULATED_NCCL_INIT_MS");
    return IN_PROGRESS;
}

// brood's all-reduces are all in place, and sums of 64-bit integers.
int ncclAllReduce(const void*, int64_t* buffer, size_t count, int, int, Communicator* communicator, void*) {
    const std::lock_guard lock(mutex);
    Group& group = *communicator->group;
    if (group.ranks > 1 && emulator_device_for_peers(buffer) != communicator->device) {
        return fail(group, CUDA_ERROR, "a peer cannot reach the buffer");
    }
    if (communicator->started_all_reduces++ == 0) group.ready_at = after("EMULATED_NCCL_CONNECT_MS");
    group.buffers.push_back(buffer);
    group.count = count;
    return IN_PROGRESS;
}

// All work is done here, by whichever rank asks first. A rank whose peer has gone waits for ever.
int ncclCommGetAsyncError(Communicator* communicator, int* status) {
    const std::lock_guard lock(mutex);
    Group& group = *communicator->group;
    const bool is_ready = group.devices.size() == group.ranks && Clock::now() >= group.ready_at;
    if (is_ready && !group.is_aborted && group.buffers.size() == group.ranks) add_up(group);
    const int started = communicator->started_all_reduces;
    const bool is_done = started == 0 ? is_ready : started == group.finished_all_reduces;
    *status = group.error != SUCCESS ? group.error : is_done ? SUCCESS : IN_PROGRESS;
    return SUCCESS;
}

int ncclCommAbort(Communicator* communicator) {
    while (setting("EMULATED_NCCL_ABORT_HANGS")) pause();
    const std::lock_guard lock(mutex);
    communicator->group->is_aborted = true;
    delete communicator;
    return SUCCESS;
}
}
