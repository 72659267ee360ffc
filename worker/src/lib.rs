//! One device's loop in a brood fleet.
