//! What passes between one session and the device's thread. A step costs that thread one lock, and seldom a wake-up.

use std::mem::take;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use brood_proto::wire::ProgressEntry;
use tokio::sync::Notify;

use super::intake::Job;

/// With this many entries unsent, the coordinator is not keeping up, and the device waits for it.
const MOST_UNSENT: usize = 8192;

/// News for the device. The coordinator assigns only what the slots can take, which bounds both lists.
#[derive(Default)]
pub(super) struct Inbox {
    pub jobs: Vec<Job>,
    pub cancelled: Vec<u64>,
}

#[derive(Default)]
struct State {
    inbox: Inbox,
    unsent: Vec<ProgressEntry>,
    closed: bool,
    /// How long the device has been in its step, as far as the session has seen, if it is in one.
    away: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Exchange {
    state: Mutex<State>,
    for_device: Condvar,
    for_session: Notify,
}

impl Exchange {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn tell_device<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.lock());
        self.for_device.notify_one();
        result
    }

    pub fn assign(&self, job: Job) {
        self.tell_device(|state| state.inbox.jobs.push(job));
    }

    pub fn cancel(&self, id: u64) {
        self.tell_device(|State { inbox, .. }| match inbox.jobs.iter().position(|job| job.id == id) {
            Some(unseen) => drop(inbox.jobs.remove(unseen)),
            None => inbox.cancelled.push(id),
        });
    }

    /// Either side may end the session.
    pub fn close(&self) {
        self.tell_device(|state| state.closed = true);
        self.for_session.notify_one();
    }

    /// Waits for entries and takes them all, unless the session is over.
    pub async fn unsent(&self) -> Option<Vec<ProgressEntry>> {
        loop {
            match self.tell_device(|state| (take(&mut state.unsent), state.closed)) {
                (_, true) => return None,
                (entries, _) if !entries.is_empty() => return Some(entries),
                _ => self.for_session.notified().await,
            }
        }
    }

    /// Counts a `quiet` spell against a device that is in a step, and returns all that is counted against that step.
    pub fn count_quiet(&self, quiet: Duration) -> Duration {
        let away = &mut self.lock().away;
        *away = away.map(|away| away + quiet);
        away.unwrap_or_default()
    }

    /// Hands over what the device has `made`, and takes its news, waiting for some if it is `idle`. There is none
    /// once the session is over.
    pub fn trade(&self, made: &mut Vec<ProgressEntry>, idle: bool) -> Option<Inbox> {
        let mut state = self.lock();
        if state.unsent.is_empty() && !made.is_empty() {
            self.for_session.notify_one();
        }
        state.unsent.append(made);
        state.away = None;
        let waits = |State { inbox, unsent, closed, .. }: &mut State| {
            !*closed && (unsent.len() >= MOST_UNSENT || (idle && inbox.jobs.is_empty() && inbox.cancelled.is_empty()))
        };
        let mut state = self.for_device.wait_while(state, waits).unwrap_or_else(PoisonError::into_inner);
        state.away = Some(Duration::ZERO);
        (!state.closed).then(|| take(&mut state.inbox))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_in_one_step_counts_against_the_device() {
        let (exchange, second) = (Exchange::default(), Duration::from_secs(1));
        assert_eq!(exchange.count_quiet(second), Duration::ZERO);
        for _ in 0..2 {
            exchange.trade(&mut Vec::new(), false).unwrap();
            assert_eq!([(); 2].map(|()| exchange.count_quiet(second)), [second, 2 * second]);
        }
    }
}
