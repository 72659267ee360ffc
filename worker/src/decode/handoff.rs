//! What passes between one session and the device's thread. A forward pass costs that thread one lock, and seldom a
//! wake-up.

use std::collections::BTreeMap;
use std::mem::take;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use brood_proto::wire::{KvPoolUse, ProgressEntry};
use tokio::sync::Notify;

use super::intake::PreparedRequest;

/// With this many entries unsent, the coordinator is not keeping up, and the device waits for it.
const MAX_UNSENT: usize = 8192;

/// News for the device. The coordinator assigns only what the slots can take, which bounds both lists.
#[derive(Default)]
pub(super) struct Inbox {
    pub requests: Vec<PreparedRequest>,
    pub cancelled: Vec<u64>,
}

#[derive(Default)]
struct State {
    inbox: Inbox,
    unsent: Vec<ProgressEntry>,
    /// The latest figures that have not been sent, by model.
    kv_pools: BTreeMap<String, KvPoolUse>,
    closed: bool,
    /// How long the device has been in its forward pass, as far as the session has seen, if it is in one.
    pass_time: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Handoff {
    state: Mutex<State>,
    for_device: Condvar,
    for_session: Notify,
}

impl Handoff {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn notify_device<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.for_device.notify_one();
        result
    }

    pub fn assign(&self, prepared: PreparedRequest) {
        self.notify_device(|state| state.inbox.requests.push(prepared));
    }

    pub fn cancel(&self, id: u64) {
        self.notify_device(|State { inbox, .. }| match inbox.requests.iter().position(|prepared| prepared.id == id) {
            Some(unseen) => drop(inbox.requests.remove(unseen)),
            None => inbox.cancelled.push(id),
        });
    }

    pub fn set_kv_pool(&self, pool: KvPoolUse) {
        self.lock().kv_pools.insert(pool.model.clone(), pool);
    }

    pub fn take_kv_pools(&self) -> impl Iterator<Item = KvPoolUse> + use<> {
        take(&mut self.lock().kv_pools).into_values()
    }

    /// Either side may end the session.
    pub fn close(&self) {
        self.notify_device(|state| state.closed = true);
        self.for_session.notify_one();
    }

    /// Waits for entries and takes them all, unless the session is over.
    pub async fn unsent(&self) -> Option<Vec<ProgressEntry>> {
        loop {
            match self.notify_device(|state| (take(&mut state.unsent), state.closed)) {
                (_, true) => return None,
                (entries, _) if !entries.is_empty() => return Some(entries),
                _ => self.for_session.notified().await,
            }
        }
    }

    /// Counts a `quiet` spell against a device that is in a forward pass, and returns all that is counted against that
    /// pass.
    pub fn count_quiet(&self, quiet: Duration) -> Duration {
        let pass_time = &mut self.lock().pass_time;
        *pass_time = pass_time.map(|pass_time| pass_time + quiet);
        pass_time.unwrap_or_default()
    }

    /// Hands over the device's `output`, and takes its news, waiting for some if it is `idle`. There is none
    /// once the session is over.
    pub fn swap(&self, output: &mut Vec<ProgressEntry>, idle: bool) -> Option<Inbox> {
        let mut state = self.lock();
        if state.unsent.is_empty() && !output.is_empty() {
            self.for_session.notify_one();
        }
        state.unsent.append(output);
        state.pass_time = None;
        let waits = |State { inbox, unsent, closed, .. }: &mut State| {
            !*closed
                && (unsent.len() >= MAX_UNSENT || (idle && inbox.requests.is_empty() && inbox.cancelled.is_empty()))
        };
        let mut state = self.for_device.wait_while(state, waits).unwrap_or_else(PoisonError::into_inner);
        state.pass_time = Some(Duration::ZERO);
        (!state.closed).then(|| take(&mut state.inbox))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_in_one_pass_counts_against_the_device() {
        let handoff = Handoff::default();
        let second = Duration::from_secs(1);
        assert_eq!(handoff.count_quiet(second), Duration::ZERO);
        for _ in 0..2 {
            handoff.swap(&mut Vec::new(), false).unwrap();
            assert_eq!([(); 2].map(|()| handoff.count_quiet(second)), [second, 2 * second]);
        }
    }
}
