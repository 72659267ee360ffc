//! Schedules a brood run and keeps its folder.
