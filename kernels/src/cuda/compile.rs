//! The embedded kernel sources, and a disk cache of what they compile to.

use std::fs;
use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use cudarc::driver::CudaModule;
use cudarc::nvrtc::Ptx;

use super::Gpu;
use crate::error::Result;

/// A file of `device/`, or of a folder in it, as a [`Source`].
macro_rules! embed {
    ($name:literal) => {
        embed!("", $name)
    };
    ($folder:literal, $name:literal) => {
        [$name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/device/", $folder, $name))]
    };
}
pub(super) use embed;

const HEADERS: &[[&str; 2]] = &[
    embed!("batch.cuh"),
    embed!("noise.cuh"),
    embed!("perturbation.cuh"),
    embed!("product.cuh"),
    embed!("ptx.cuh"),
    embed!("rows.cuh"),
    embed!("tape.cuh"),
    embed!("tensor_core.cuh"),
    embed!("types.cuh"),
    embed!("decode/", "draw.cuh"),
    embed!("decode/", "floats.cuh"),
    embed!("decode/", "functions.cuh"),
    embed!("decode/", "half.cuh"),
    embed!("decode/", "pass.cuh"),
    embed!("decode/", "ring.cuh"),
    embed!("decode/fused/", "activation.cuh"),
    embed!("decode/fused/", "blend.cuh"),
    embed!("decode/fused/", "heads.cuh"),
    embed!("decode/fused/", "instructions.cuh"),
    embed!("decode/fused/", "operands.cuh"),
    embed!("decode/fused/", "packs.cuh"),
    embed!("decode/fused/", "product_ends.cuh"),
    embed!("decode/fused/", "softmax.cuh"),
    embed!("decode/fused/", "stream.cuh"),
    embed!("decode/fused/", "tiles.cuh"),
];

/// A `.cu` file's name and text.
pub(super) type Source = [&'static str; 2];

pub(super) const EMBED: Source = embed!("embed.cu");
pub(super) const GRU: Source = embed!("gru.cu");
pub(super) const MLP: Source = embed!("mlp.cu");
pub(super) const HEAD: Source = embed!("head.cu");
pub(super) const VOTES: Source = embed!("votes.cu");
pub(super) const UPDATE: Source = embed!("update.cu");
pub(super) const LIMIT: Source = embed!("limit.cu");

/// A source with the constants to specialise it for.
pub(super) struct Program {
    pub(super) source: Source,
    pub(super) constants: Vec<(&'static str, usize)>,
}

impl From<Source> for Program {
    fn from(source: Source) -> Self {
        Self { source, constants: Vec::new() }
    }
}

impl Gpu {
    pub(super) fn load<const N: usize>(&self, programs: [Program; N]) -> Result<[Arc<CudaModule>; N]> {
        let modules = self.load_all(&programs)?;
        Ok(std::array::from_fn(|index| modules[index].clone()))
    }

    /// Compiles programs side by side, or takes them from the cache, and loads them.
    pub(super) fn load_all(&self, programs: &[Program]) -> Result<Vec<Arc<CudaModule>>> {
        let cubins: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> = programs.iter().map(|program| scope.spawn(|| self.cubin(program))).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        cubins.into_iter().map(|cubin| Ok(self.context.load_module(Ptx::from_binary(cubin?))?)).collect()
    }

    fn cubin(&self, program: &Program) -> Result<Vec<u8>> {
        let options = program.options(&self.architecture, self.limits.warpgroups);
        let compile = || self.nvrtc.compile(program.source, HEADERS, &options);
        let Some(folder) = &self.kernel_cache else { return compile() };
        let key = blake3::hash(format!("{:?}", (self.nvrtc.version, program.source, HEADERS, &options)).as_bytes());
        cached(folder, &format!("{}-{}", program.source[0], &key.to_hex()[..32]), compile)
    }
}

impl Program {
    fn options(&self, architecture: &str, warpgroups: bool) -> Vec<String> {
        let constants = self.constants.iter().copied().chain([("WARPGROUPS", warpgroups.into())]);
        let fixed = [format!("-arch={architecture}"), "-std=c++17".into(), "-default-device".into()];
        fixed.into_iter().chain(constants.map(|(name, value)| format!("-D{name}={value}"))).collect()
    }

    /// Compiles for any GPU, present or not.
    #[cfg(test)]
    pub(super) fn compile(&self, nvrtc: &super::Nvrtc, architecture: &str, warpgroups: bool) -> Result<Vec<u8>> {
        nvrtc.compile(self.source, HEADERS, &self.options(architecture, warpgroups))
    }
}

/// A cache file is a cubin after its hash. A damaged one is compiled again, since the driver would trust it.
fn cached(folder: &Path, name: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let stored = fs::read(folder.join(name)).unwrap_or_default();
    if let Some((_, cubin)) = stored.split_first_chunk().filter(|(hash, cubin)| blake3::hash(cubin) == **hash) {
        return Ok(cubin.to_vec());
    }
    let cubin = compile()?;
    if let Err(error) = store(folder, name, &cubin) {
        tracing::warn!("cannot cache compiled kernels in {}: {error}; pass another --cache-dir", folder.display());
    }
    Ok(cubin)
}

fn store(folder: &Path, name: &str, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&[blake3::hash(cubin).as_bytes(), cubin].concat())?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_used_unless_damaged_or_unwritable() {
        let folder = tempfile::tempdir().unwrap();
        let get = |folder: &Path, compiled: u8| cached(folder, "kernel", || Ok(vec![compiled; 9])).unwrap()[0];
        assert_eq!([get(folder.path(), 1), get(folder.path(), 2)], [1, 1]);
        let file = folder.path().join("kernel");
        fs::write(&file, &fs::read(&file).unwrap()[..36]).unwrap();
        assert_eq!([get(folder.path(), 3), get(folder.path(), 4)], [3, 3]);
        assert_eq!(get(&file, 5), 5);
    }
}
