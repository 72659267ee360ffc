//! Snapshot files: a magic string with the version, a BLAKE3 of the rest, a header of five words, and the state.

use std::path::Path;

use brood_proto::Error;
use brood_proto::wire::Bytes;

use super::files::{self, NumberedFiles};
use super::lock::LockedDir;
use crate::machine::{Position, Snapshot};
use crate::run::SavedState;

pub(super) const SNAPSHOTS: NumberedFiles = NumberedFiles("snapshot");

const MAGIC: &[u8; 16] = b"brood snapshot 1";

pub(super) fn write(dir: &LockedDir, run: u64, snapshot: &Snapshot) -> Result<(), Error> {
    let Some(SavedState { digest, bytes: state }) = &snapshot.state else { return Ok(()) };
    let header = [run, snapshot.position.step, snapshot.position.chain, *digest, snapshot.seconds.to_bits()];
    let header = header.map(u64::to_le_bytes);
    let hash = blake3::Hasher::new().update(header.as_flattened()).update(state).finalize();
    files::replace(
        dir,
        &SNAPSHOTS.path(dir, snapshot.position.step),
        &[MAGIC, hash.as_bytes(), header.as_flattened(), state],
    )
}

/// The snapshot of `step`, or `None` if it is gone, damaged or another run's.
pub(super) fn read(dir: &Path, run: u64, step: u64) -> Option<Snapshot> {
    let bytes = Bytes::from(std::fs::read(SNAPSHOTS.path(dir, step)).ok()?);
    let (hash, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk::<32>()?;
    let (header, state) = rest.split_first_chunk::<40>()?;
    let [its_run, its_step, chain, digest, seconds] =
        std::array::from_fn(|i| u64::from_le_bytes(header.as_chunks().0[i]));
    (blake3::hash(rest) == *hash && its_run == run && its_step == step).then(|| Snapshot {
        position: Position { step, chain },
        seconds: f64::from_bits(seconds),
        state: Some(SavedState { digest, bytes: bytes.slice_ref(state) }),
    })
}
