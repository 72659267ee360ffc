// What the driver and the compiled modules hand each other.
#pragma once
#include <stddef.h>

namespace emulator {

struct TensorMap {
    const unsigned char* start;
    size_t line_bytes, lines, box_bytes, box_lines, unused[11];
};

struct Function {
    // Returns whether the kernel awaited those before it.
    bool (*run)(unsigned blocks_x, unsigned blocks_y, unsigned threads, unsigned shared_bytes, void** arguments);
    const size_t* argument_sizes;  // ending with 0
    unsigned most_shared_bytes = 48 << 10;
};

}  // namespace emulator
