//! Hands out blocks, and takes each back when its last holder drops it.
//!
//! The pool takes memory from its device a *slab* of blocks at a time, and only when it needs more. So a pool that is
//! little used leaves its budget to others.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::KvLayout;
use crate::error::Result;

/// Slabs double in size up to this.
const MAX_SLAB_BYTES: usize = 256 << 20;

/// One allocation on a device, which is freed when it is dropped.
pub(crate) trait Slab: Send {
    fn address(&self) -> u64;
}

/// Gives `None` if the device has no memory left.
pub(crate) type Allocate = dyn Fn(usize) -> Result<Option<Box<dyn Slab>>> + Send;

/// How full a caller lets the pool become.
#[derive(Clone, Copy)]
pub(crate) enum Limit {
    /// What a scheduler plans with.
    Budget,
    /// What a sequence may take that cannot wait. It is more than the budget only if the user chose no size.
    Ceiling,
}

pub(crate) struct KvPool {
    state: Arc<Mutex<State>>,
    allocate: Box<Allocate>,
    budget: usize,
    ceiling: usize,
}

struct State {
    groups: Vec<GroupSlabs>,
    used_bytes: usize,
}

struct GroupSlabs {
    block_bytes: usize,
    slabs: Vec<(Box<dyn Slab>, usize)>,
    /// The addresses of the blocks that nobody holds.
    free: Vec<u64>,
}

/// A block, with any contents at first.
pub(super) struct Block {
    pub(super) address: u64,
    group: usize,
    pool: Arc<Mutex<State>>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Block {
    fn drop(&mut self) {
        let mut state = lock(&self.pool);
        state.used_bytes -= state.groups[self.group].block_bytes;
        state.groups[self.group].free.push(self.address);
    }
}

impl GroupSlabs {
    fn blocks(&self) -> usize {
        self.slabs.iter().map(|(_, blocks)| blocks).sum()
    }

    fn release_unused_slabs(&mut self) {
        self.free.sort_unstable();
        self.slabs.retain(|(slab, blocks)| {
            let end = slab.address() + (blocks * self.block_bytes) as u64;
            let [first, last] = [slab.address(), end].map(|bound| self.free.partition_point(|&free| free < bound));
            let is_unused = last - first == *blocks;
            if is_unused {
                self.free.drain(first..last);
            }
            !is_unused
        });
    }
}

impl State {
    fn allocated_bytes(&self) -> usize {
        self.groups.iter().map(|group| group.blocks() * group.block_bytes).sum()
    }
}

impl KvPool {
    pub(crate) fn new(layout: &KvLayout, budget: usize, ceiling: usize, allocate: Box<Allocate>) -> Self {
        let empty = |block_bytes| GroupSlabs { block_bytes, slabs: Vec::new(), free: Vec::new() };
        let groups = layout.groups.iter().map(|group| empty(group.block_bytes)).collect();
        Self { state: Arc::new(Mutex::new(State { groups, used_bytes: 0 })), allocate, budget, ceiling }
    }

    pub(crate) fn bytes(&self, limit: Limit) -> usize {
        match limit {
            Limit::Budget => self.budget,
            Limit::Ceiling => self.ceiling,
        }
    }

    /// The bytes in the blocks that are held.
    pub(crate) fn used_bytes(&self) -> usize {
        lock(&self.state).used_bytes
    }

    /// Gives `None` if the pool is at the limit, or if others have taken the device's memory.
    pub(super) fn take(&self, group: usize, limit: Limit) -> Result<Option<Block>> {
        let mut state = lock(&self.state);
        let block_bytes = state.groups[group].block_bytes;
        if state.used_bytes + block_bytes > self.bytes(limit) {
            return Ok(None);
        }
        if state.groups[group].free.is_empty() {
            self.add_slab(&mut state, group)?;
        }
        let Some(address) = state.groups[group].free.pop() else { return Ok(None) };
        state.used_bytes += block_bytes;
        Ok(Some(Block { address, group, pool: self.state.clone() }))
    }

    fn add_slab(&self, state: &mut State, group: usize) -> Result<()> {
        let block_bytes = state.groups[group].block_bytes;
        if state.allocated_bytes() + block_bytes > self.budget {
            state.groups.iter_mut().for_each(GroupSlabs::release_unused_slabs);
        }
        let room = self.budget.saturating_sub(state.allocated_bytes()).min(MAX_SLAB_BYTES);
        let group = &mut state.groups[group];
        let mut blocks = group.blocks().min(room / block_bytes).max(1);
        while blocks > 0 {
            if let Some(slab) = (self.allocate)(blocks * block_bytes)? {
                group.free.extend((0..blocks).rev().map(|block| slab.address() + (block * block_bytes) as u64));
                group.slabs.push((slab, blocks));
                break;
            }
            blocks /= 2;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

    use super::super::layout::Group;
    use super::*;

    struct Counted(u64, usize, Arc<AtomicUsize>);

    impl Slab for Counted {
        fn address(&self) -> u64 {
            self.0
        }
    }

    impl Drop for Counted {
        fn drop(&mut self) {
            self.2.fetch_sub(self.1, Relaxed);
        }
    }

    /// Blocks of 10 and of 30 bytes, on a device of so many bytes. It also gives the count of those that are allocated.
    fn pool(budget: usize, ceiling: usize, device: usize) -> (KvPool, Arc<AtomicUsize>) {
        let groups = [10, 30].map(|block_bytes| Group { ring: None, block_bytes }).into();
        let layout = KvLayout { block_tokens: 1, groups, placements: Vec::new() };
        let (allocated, next) = (Arc::new(AtomicUsize::new(0)), AtomicU64::new(0));
        let counter = allocated.clone();
        let allocate = move |bytes: usize| {
            if counter.load(Relaxed) + bytes > device {
                return Ok(None);
            }
            counter.fetch_add(bytes, Relaxed);
            Ok(Some(Box::new(Counted(next.fetch_add(bytes as u64, Relaxed), bytes, counter.clone())) as Box<dyn Slab>))
        };
        (KvPool::new(&layout, budget, ceiling, Box::new(allocate)), allocated)
    }

    fn take_all(pool: &KvPool, group: usize, limit: Limit) -> Vec<Block> {
        std::iter::from_fn(|| pool.take(group, limit).unwrap()).collect()
    }

    #[test]
    fn memory_is_taken_as_needed_and_passes_from_one_group_to_another() {
        let (pool, allocated) = pool(300, 330, 1000);
        assert_eq!(allocated.load(Relaxed), 0);
        let small = take_all(&pool, 0, Limit::Budget);
        let addresses: std::collections::BTreeSet<_> = small.iter().map(|block| block.address).collect();
        assert_eq!((addresses.len(), allocated.load(Relaxed)), (30, 300));
        drop(small);
        let large = take_all(&pool, 1, Limit::Budget);
        assert_eq!((large.len(), pool.used_bytes(), allocated.load(Relaxed)), (10, 300, 300));
        assert_eq!(take_all(&pool, 1, Limit::Ceiling).len(), 1);
    }

    #[test]
    fn a_device_that_others_have_filled_is_a_full_pool() {
        assert_eq!(take_all(&pool(300, 300, 115).0, 0, Limit::Budget).len(), 11);
    }
}
