//! Adding up several trainers' votes, and a stand-in for NCCL that does so between threads.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use super::GpuVotes;
use crate::error::{Error, Result};

/// A trainer's summed votes, one for each weight, for an all-reduce to add to in place.
pub enum Votes<'a> {
    /// In this process's memory.
    Host(&'a mut [i64]),
    /// In a GPU's memory.
    Gpu(GpuVotes<'a>),
}

/// One rank of a set of trainers that add up their votes.
pub trait Group: Send {
    /// Replaces `votes` by the sum over all ranks, polling `give_up` while it waits. After an error the group is
    /// dead and the votes are undefined.
    fn all_reduce(&mut self, votes: Votes<'_>, give_up: &dyn Fn() -> bool) -> Result<()>;
}

pub(crate) fn gave_up() -> Error {
    Error::Device("gave up waiting for the other ranks of the all-reduce".into())
}

/// Starts the id of every group of this process, so that a rank elsewhere fails at once.
static PROCESS_MARK: LazyLock<[u8; 8]> = LazyLock::new(random_bytes);

fn random_bytes() -> [u8; 8] {
    getrandom::u64().expect("the system has a source of randomness").to_le_bytes()
}

pub(crate) fn new_id() -> Vec<u8> {
    [*PROCESS_MARK, random_bytes()].concat()
}

#[derive(Default)]
struct Round {
    number: u64,
    arrived: u32,
    sum: Vec<i64>,
    /// The last round's sum. The next cannot end before every rank has read it and come back.
    result: Vec<i64>,
    broken: bool,
}

#[derive(Default)]
struct Rendezvous {
    round: Mutex<Round>,
    changed: Condvar,
}

struct Rank {
    rendezvous: Arc<Rendezvous>,
    ranks: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn join(id: &[u8], ranks: u32, give_up: &dyn Fn() -> bool) -> Result<Box<dyn Group>> {
    static OPEN: Mutex<BTreeMap<Vec<u8>, Weak<Rendezvous>>> = Mutex::new(BTreeMap::new());
    if !id.starts_with(&*PROCESS_MARK) {
        return Err(Error::Usage("a CPU worker can all-reduce only with CPU workers of its own process".into()));
    }
    let mut open = lock(&OPEN);
    open.retain(|_, rendezvous| rendezvous.strong_count() > 0);
    let rendezvous = open.get(id).and_then(Weak::upgrade).unwrap_or_default();
    open.insert(id.to_vec(), Arc::downgrade(&rendezvous));
    drop(open);
    let mut rank = Rank { rendezvous, ranks };
    rank.all_reduce(Votes::Host(&mut []), give_up)?;
    Ok(Box::new(rank))
}

impl Group for Rank {
    fn all_reduce(&mut self, votes: Votes<'_>, give_up: &dyn Fn() -> bool) -> Result<()> {
        let Votes::Host(votes) = votes else { return Err(Error::Usage("a GPU's votes need a group of GPUs".into())) };
        let mut round = lock(&self.rendezvous.round);
        let number = round.number;
        round.sum.resize(votes.len(), 0);
        round.sum.iter_mut().zip(&*votes).for_each(|(sum, &vote)| *sum = sum.wrapping_add(vote));
        round.arrived += 1;
        if round.arrived == self.ranks && !round.broken {
            *round = Round { number: number + 1, result: std::mem::take(&mut round.sum), ..Round::default() };
            self.rendezvous.changed.notify_all();
        }
        while round.number == number {
            round.broken |= give_up();
            if round.broken {
                return Err(gave_up());
            }
            let woken = self.rendezvous.changed.wait_timeout(round, Duration::from_millis(5));
            round = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        votes.iter_mut().zip(&round.result).for_each(|(vote, &sum)| *vote = sum);
        Ok(())
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        lock(&self.rendezvous.round).broken = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_get_the_sum_until_one_leaves() {
        let id = &new_id();
        std::thread::scope(|scope| {
            for rank in 0..3 {
                scope.spawn(move || {
                    let mut group = join(id, 3, &|| false).unwrap();
                    for round in 0..20 {
                        let mut votes = [rank, round];
                        group.all_reduce(Votes::Host(&mut votes), &|| false).unwrap();
                        assert_eq!(votes, [3, 3 * round]);
                    }
                    if rank > 0 {
                        assert_eq!(group.all_reduce(Votes::Host(&mut [0, 0]), &|| false), Err(gave_up()));
                    }
                });
            }
        });
    }

    #[test]
    fn joining_ends_when_a_rank_never_comes_or_is_elsewhere() {
        assert_eq!(join(&new_id(), 2, &|| true).err(), Some(gave_up()));
        assert!(matches!(join(&[0; 16], 2, &|| false), Err(Error::Usage(_))));
    }
}
