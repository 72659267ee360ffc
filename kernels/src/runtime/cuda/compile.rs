//! Compiles embedded kernel sources side by side, with a disk cache of what they compile to.

use std::fs;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::CUfunction_attribute::{
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
};
use cudarc::nvrtc::Ptx;

use super::Gpu;
use super::launch::{Arguments, Entry, Kernel};
use super::nvrtc::Nvrtc;
use crate::error::{OptionName, Result};

/// A CUDA file that is embedded in the program.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source {
    /// Relative to the Rust file that embeds it.
    pub(crate) path: &'static str,
    pub(crate) text: &'static str,
}

impl Source {
    /// Headers include one another by this name alone.
    pub(super) fn name(&self) -> &'static str {
        self.path.rsplit('/').next().unwrap_or(self.path)
    }
}

/// The [`Source`] at a path relative to the calling file.
macro_rules! source {
    ($path:literal) => {
        crate::runtime::cuda::Source { path: $path, text: include_str!($path) }
    };
}
pub(crate) use source;

const RUNTIME_HEADERS: [Source; 3] = [source!("ptx.cuh"), source!("split_mix.cuh"), source!("types.cuh")];

/// Some kernels to compile together: declare them all, and then [`load`](Gpu::load) the build.
pub(crate) struct Build {
    headers: Vec<Source>,
    modules: Vec<Module>,
    co_resident_bytes: Option<usize>,
}

/// A `.cu` file with the constants to specialise it for, and the kernels that are wanted of it.
pub(crate) struct Module {
    source: Source,
    constants: Vec<(&'static str, usize)>,
    entries: Vec<Arc<Entry>>,
    /// The `static_assert`s that hold the source to the types that Rust passes.
    assertions: String,
}

impl Build {
    /// Its sources may include `headers`, and the runtime's own.
    pub(crate) fn new(headers: &[Source]) -> Self {
        Self { headers: [&RUNTIME_HEADERS, headers].concat(), modules: Vec::new(), co_resident_bytes: None }
    }

    /// Lets its kernels share multiprocessors, and each be launched with up to `shared_bytes`. They can share one only
    /// if they split its memory alike, so all ask for the least L1.
    pub(crate) fn co_resident(self, shared_bytes: usize) -> Self {
        Self { co_resident_bytes: Some(shared_bytes), ..self }
    }

    pub(crate) fn module(&mut self, source: Source, constants: &[(&'static str, usize)]) -> &mut Module {
        let module = Module { source, constants: constants.to_vec(), entries: Vec::new(), assertions: String::new() };
        self.modules.push(module);
        self.modules.last_mut().expect("one was just added")
    }

    /// Compiles for any GPU, present or not, and panics with the compiler's log.
    #[cfg(test)]
    pub(crate) fn assert_compiles(&self, nvrtc: &Nvrtc, architecture: &str) {
        for module in &self.modules {
            let cubin = module.compile(nvrtc, &self.headers, architecture, architecture == "sm_90a", None);
            assert!(cubin.unwrap_or_else(|error| panic!("{error}")).starts_with(b"\x7fELF"));
        }
    }
}

impl Module {
    /// The kernel of this name, for blocks of so many threads and bytes of dynamic shared memory.
    pub(crate) fn kernel<A: Arguments>(
        &mut self,
        name: &'static str,
        threads: usize,
        shared_bytes: usize,
    ) -> Kernel<A> {
        let (types, conditions): (Vec<_>, Vec<_>) = A::cuda_types().into_iter().unzip();
        for condition in conditions.into_iter().chain([format!("Takes<decltype({name}), {}>::value", types.join(", "))])
        {
            self.assertions += &format!("static_assert({condition}, \"{name} differs from its Rust declaration\");\n");
        }
        let entry = Arc::new(Entry { name, function: OnceLock::new(), threads, shared_bytes });
        self.entries.push(entry.clone());
        Kernel(entry, PhantomData)
    }

    fn compile(
        &self,
        nvrtc: &Nvrtc,
        headers: &[Source],
        architecture: &str,
        has_wgmma: bool,
        cache: Option<&Path>,
    ) -> Result<Vec<u8>> {
        // Line numbers let a profiler show the source, and change no instruction.
        let mut options = vec![format!("-arch={architecture}"), "-std=c++17".into(), "-default-device".into()];
        options.extend(["-lineinfo".into(), format!("-DHAS_WGMMA={}", u8::from(has_wgmma))]);
        options.extend(self.constants.iter().map(|(name, value)| format!("-D{name}={value}")));
        let (name, text) = (self.source.name(), format!("{}\n{}", self.source.text, self.assertions));
        let compile = || nvrtc.compile(name, &text, headers, &options);
        let Some(folder) = cache else { return compile() };
        let key = blake3::hash(format!("{:?}", (nvrtc.version, &text, headers, &options)).as_bytes());
        cached(folder, &format!("{name}-{}", &key.to_hex()[..32]), compile)
    }
}

impl Gpu {
    /// Compiles a build's modules side by side, or takes them from the cache, and makes its kernels usable.
    pub(crate) fn load(&self, build: Build) -> Result<()> {
        let compile = |module: &Module| {
            let cache = self.kernel_cache.as_deref();
            module.compile(self.nvrtc, &build.headers, &self.architecture, self.limits.has_wgmma, cache)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> =
                build.modules.iter().map(|module| (module, scope.spawn(|| compile(module)))).collect();
            for (module, thread) in threads {
                let cubin = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                let loaded = self.context.load_module(Ptx::from_binary(cubin))?;
                for entry in &module.entries {
                    let function = loaded.load_function(entry.name)?;
                    let max_bytes = entry.shared_bytes.max(build.co_resident_bytes.unwrap_or(0));
                    function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, max_bytes as i32)?;
                    if build.co_resident_bytes.is_some() {
                        function.set_attribute(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
                    }
                    entry.function.get_or_init(|| function);
                }
            }
            Ok(())
        })
    }
}

/// A cache file is a cubin after its hash. A damaged one is compiled again, since the driver would trust it. Each writer
/// renames a file of its own into place, so nodes can share the folder without locks.
fn cached(folder: &Path, name: &str, compile: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let stored = fs::read(folder.join(name)).unwrap_or_default();
    if let Some((_, cubin)) = stored.split_first_chunk().filter(|(hash, cubin)| blake3::hash(cubin) == **hash) {
        return Ok(cubin.to_vec());
    }
    let cubin = compile()?;
    if let Err(error) = store(folder, name, &cubin) {
        let option = OptionName("cache_dir");
        tracing::warn!("cannot cache compiled kernels in {}: {error}; change {option}", folder.display());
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
    use super::super::{Ptr, testing};
    use super::*;

    #[test]
    fn a_kernel_compiles_only_with_the_types_that_rust_passes() {
        #[repr(C)]
        struct Pair([u32; 3]);
        crate::runtime::cuda::device_types!(Pair);

        fn compiles<A: Arguments>(nvrtc: &Nvrtc) -> bool {
            let text = "#include \"types.cuh\"\nstruct Pair { u32 a, b; };\nKERNEL(32) copy(const float* x, u32 n) {}\n\
                        KERNEL(32) add(Pair pair) {}";
            let mut build = Build::new(&[]);
            let module = build.module(Source { path: "test.cu", text }, &[]);
            module.kernel::<A>(if A::cuda_types().len() == 1 { "add" } else { "copy" }, 32, 0);
            module.compile(nvrtc, &RUNTIME_HEADERS, "sm_90a", true, None).is_ok()
        }
        let Some(nvrtc) = testing::nvrtc() else { return };
        assert!(compiles::<(Ptr<f32>, u32)>(nvrtc));
        assert!(!compiles::<(Ptr<f32>, f32)>(nvrtc) && !compiles::<(Ptr<u32>, u32)>(nvrtc));
        assert!(!compiles::<(Pair,)>(nvrtc));
    }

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

    #[test]
    fn writers_that_all_miss_the_cache_leave_one_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        let all_have_missed = std::sync::Barrier::new(8);
        std::thread::scope(|scope| {
            for writer in 0..8 {
                let all_have_missed = &all_have_missed;
                let folder = folder.path();
                let compile = move || {
                    all_have_missed.wait();
                    Ok(vec![writer; 1 << 18])
                };
                scope.spawn(move || cached(folder, "kernel", compile).unwrap());
            }
        });
        let kept = cached(folder.path(), "kernel", || panic!("the file is damaged")).unwrap();
        assert_eq!(kept, vec![kept[0]; 1 << 18]);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
