//! Turns text files into one hashed, memory-mapped corpus for brood.
