//! The recipe and the plain EGG model that define brood's results.
