// A kernel, as a compiled module gives it to the driver.
#pragma once
#include <stddef.h>

namespace emulator {

struct Function {
    // Returns whether the kernel awaited those before it.
    bool (*run)(unsigned blocks_x, unsigned blocks_y, unsigned threads, unsigned shared_bytes, void** arguments);
    const size_t* argument_sizes;  // ending with 0
    unsigned most_shared_bytes = 48 << 10;
};

}  // namespace emulator
