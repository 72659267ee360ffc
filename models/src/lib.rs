//! Loads brood's models, scores text and generates it.
