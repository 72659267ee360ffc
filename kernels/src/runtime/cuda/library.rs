//! Finds NVIDIA's libraries where toolkits, conda and pip put them.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use libloading::Library;

use crate::error::{Error, Result};

/// The places to try, best first. The empty path stands for the system's own search.
fn folders() -> impl Iterator<Item = PathBuf> {
    let under = |root: PathBuf| [root.join("lib64"), root.join("lib")];
    let named = |variables: &'static [&str]| {
        variables.iter().filter_map(env::var_os).filter(|root| !root.is_empty()).map(PathBuf::from).flat_map(under)
    };
    named(&["CUDA_HOME", "CUDA_PATH"])
        .chain([PathBuf::new()])
        .chain(named(&["CONDA_PREFIX"]))
        .chain(under("/usr/local/cuda".into()))
        .chain(env::current_exe().into_iter().flat_map(|program| folders_installed_with(&program)))
        .chain(std::iter::once_with(pip_folders).flatten())
}

/// Where NVIDIA's wheels put their libraries, in a folder of Python's packages.
fn wheel_folders(site: &Path) -> Vec<PathBuf> {
    entries(&site.join("nvidia")).iter().map(|package| package.join("lib")).collect()
}

/// Those of the environment that pip installed `program` into, which need not be active. Packages lie in
/// `lib/python3.N/site-packages` beside its `bin`, or after `pip install --target` right beside it.
fn folders_installed_with(program: &Path) -> Vec<PathBuf> {
    let Some(prefix) = program.parent().and_then(Path::parent) else { return Vec::new() };
    let is_python =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"));
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib))).filter(is_python);
    let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    sites.chain([prefix.into()]).flat_map(|site| wheel_folders(&site)).collect()
}

/// Every `nvidia/*/lib` on the import path of the `python3` that the user would run.
fn pip_folders() -> Vec<PathBuf> {
    let mut python = Command::new("python3");
    python.args(["-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
    let listed = python.output().map(|output| output.stdout).unwrap_or_default();
    let listed = String::from_utf8_lossy(&listed);
    let sites = listed.lines().map(Path::new).filter(|site| site.is_absolute());
    sites.flat_map(wheel_folders).collect()
}

/// A folder's entries in order, or none if it cannot be read.
pub(super) fn entries(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Loads a library for the rest of the process.
pub(super) fn load(path: &Path) -> Option<&'static Library> {
    // SAFETY: NVIDIA's libraries have no initialiser with a precondition, and they are never unloaded.
    unsafe { Library::new(path) }.ok().map(|library| &*Box::leak(Box::new(library)))
}

/// Each library of one of these file names that loads, with its folder.
pub(super) fn candidates(names: &[String]) -> impl Iterator<Item = (&'static Library, PathBuf)> {
    folders()
        .flat_map(move |folder| names.iter().filter_map(move |name| Some((load(&folder.join(name))?, folder.clone()))))
}

/// Looks up a function.
///
/// # Safety
/// `Function` must be the type of a pointer to the function of that name.
pub(super) unsafe fn function<Function: Copy>(library: &'static Library, name: &str) -> Result<Function> {
    // SAFETY: the caller vouches for the type, and the library stays loaded.
    let symbol = unsafe { library.get::<Function>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| Error::Device(format!("the library is too old to have {name}; update it")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wheels_are_found_beside_the_program() {
        let prefix = tempfile::tempdir().unwrap();
        let folders = ["lib/python3.12/site-packages/nvidia/cu13/lib", "nvidia/nccl/lib"];
        let folders = folders.map(|folder| prefix.path().join(folder));
        for folder in &folders {
            std::fs::create_dir_all(folder).unwrap();
        }
        assert_eq!(folders_installed_with(&prefix.path().join("bin/brood")), folders);
    }
}
