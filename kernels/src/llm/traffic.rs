//! The memory that decoding a token has to move and the arithmetic that it has to do, which bound its speed.

use super::op::{Memory, Op};
use super::plan::Plan;

/// The work for one new token. All but the last two are bytes that are read or written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Of the weights. All the sequences of a batch share one reading.
    pub weights: usize,
    /// Of one sequence's attention caches.
    pub cache: usize,
    /// Of one sequence's recurrent states.
    pub state: usize,
    /// The floating-point operations in the GEMMs of the body.
    pub body_operations: usize,
    /// Those of the head, which a prompt needs only for its last token.
    pub head_operations: usize,
}

impl Plan {
    /// For the token at `position`. A table of embeddings counts for one row.
    pub(crate) fn traffic(&self, position: usize) -> Traffic {
        let program = &self.program;
        let mut traffic = Traffic::default();
        for node in &program.nodes {
            match node.op {
                Op::Embed { table, .. } => {
                    traffic.weights += program.matrices[table.0].total_bytes() / program.matrices[table.0].rows;
                }
                Op::Linear { matrix, .. } => {
                    let matrix = &program.matrices[matrix.0];
                    traffic.weights += matrix.total_bytes();
                    let operations =
                        if node.in_head { &mut traffic.head_operations } else { &mut traffic.body_operations };
                    *operations += 2 * matrix.rows * matrix.columns;
                }
                Op::StoreKv { cache, .. } => traffic.cache += 2 * cache.width() * self.capacity.kv_dtype.bytes(),
                Op::Attend { cache, .. } => {
                    let parts = self.ring(&cache).visible(position as u64);
                    let seen = parts.into_iter().map(|(_, seen)| seen.count()).sum::<usize>();
                    traffic.cache += seen * 2 * cache.width() * self.capacity.kv_dtype.bytes();
                }
                _ => {}
            }
        }
        traffic.weights += program.vectors.iter().map(|vector| size_of_val(&vector[..])).sum::<usize>();
        for memory in &program.memories {
            if let Memory::State(numbers) = memory {
                // It is read, and written back.
                traffic.state += 2 * numbers * size_of::<f32>();
            }
        }
        traffic
    }
}
