//! Faults in a fleet of real processes. Every run must end on the hash of an undisturbed one.

#[path = "../harness/mod.rs"]
mod harness;

mod all_reduce;
mod audits;
mod cuda;
mod faulty_worker;
mod fleet;
mod lost_coordinator;
mod lost_workers;
mod proxy;
mod security;
mod storage;
mod transfers;
