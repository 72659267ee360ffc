//! What the gateway reports of its decode workers.

/// A change in the set of decode workers. Names and reasons have their control characters escaped.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum WorkerEvent {
    Joined { name: String, device: String },
    Left { name: String, reason: String },
}

/// Stores an event elsewhere without waiting, and returns whether it could.
pub type EventSink = Box<dyn Fn(&WorkerEvent) -> bool + Send>;
