//! NVRTC, loaded at run time. cudarc's loader knows neither CUDA 13's file name nor pip's folders.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, PoisonError};

use libloading::Library;

use super::Source;
use super::library::{self, function};
use crate::error::{Error, Result};

type Program = *mut c_void;
type Strings = *const *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub(crate) struct Nvrtc {
    pub(crate) version: [c_int; 2],
    /// Compute capabilities that it compiles for, such as 90.
    capabilities: Vec<c_int>,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (Size, Read),
    cubin: (Size, Read),
}

impl Nvrtc {
    /// The first NVRTC that knows the GPU and whose cubins the driver can load.
    pub(super) fn get(driver_major: i32, capability: i32) -> Result<&'static Self> {
        static FOUND: Mutex<Vec<&'static Nvrtc>> = Mutex::new(Vec::new());
        let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
        let suits = |nvrtc: &Self| nvrtc.version[0] <= driver_major && nvrtc.capabilities.contains(&capability);
        if let Some(known) = found.iter().find(|nvrtc| suits(nvrtc)) {
            return Ok(known);
        }
        let names: Vec<_> = (12..=driver_major).rev().map(|major| format!("libnvrtc.so.{major}")).collect();
        let mut loaded = library::candidates(&names).filter_map(|(library, folder)| Self::bind(library, &folder).ok());
        let nvrtc = Box::leak(Box::new(loaded.find(suits).ok_or_else(|| {
            let package = if driver_major == 12 { "nvidia-cuda-nvrtc-cu12" } else { "nvidia-cuda-nvrtc" };
            Error::Device(format!(
                "found no {} that compiles for sm_{capability}; run `pip install {package}`, or set CUDA_HOME to a \
                 CUDA toolkit",
                names.join(" or ")
            ))
        })?));
        found.push(nvrtc);
        Ok(nvrtc)
    }

    fn bind(library: &'static Library, folder: &Path) -> Result<Self> {
        // NVRTC opens this sibling by its bare name, which the system finds only if it is already loaded.
        let is_builtins = |name: &str| name.starts_with("libnvrtc-builtins.so.");
        for path in library::entries(folder) {
            if path.file_name().and_then(|name| name.to_str()).is_some_and(is_builtins) {
                library::load(&path);
            }
        }
        type Ask = unsafe extern "C" fn(*mut c_int) -> c_int;
        type AskTwo = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
        // SAFETY: the types are those of nvrtc.h, and each call gets room for as many integers as it writes.
        unsafe {
            let (mut major, mut minor, mut count) = (0, 0, 0);
            function::<AskTwo>(library, "nvrtcVersion")?(&mut major, &mut minor);
            function::<Ask>(library, "nvrtcGetNumSupportedArchs")?(&mut count);
            let mut capabilities = vec![0; count as usize];
            function::<Ask>(library, "nvrtcGetSupportedArchs")?(capabilities.as_mut_ptr());
            Ok(Self {
                version: [major, minor],
                capabilities,
                create: function(library, "nvrtcCreateProgram")?,
                compile: function(library, "nvrtcCompileProgram")?,
                destroy: function(library, "nvrtcDestroyProgram")?,
                log: (function(library, "nvrtcGetProgramLogSize")?, function(library, "nvrtcGetProgramLog")?),
                cubin: (function(library, "nvrtcGetCUBINSize")?, function(library, "nvrtcGetCUBIN")?),
            })
        }
    }

    /// Compiles the text of the file `file_name` to a cubin.
    pub(super) fn compile(
        &self,
        file_name: &str,
        text: &str,
        headers: &[Source],
        options: &[String],
    ) -> Result<Vec<u8>> {
        let names = CStrings::new(headers.iter().map(|header| -> &str { header.name() }).chain([file_name]));
        let texts = CStrings::new(headers.iter().map(|header| header.text).chain([text]));
        let options = CStrings::new(options.iter().map(String::as_str));
        let (name, text) = (names.pointers[headers.len()], texts.pointers[headers.len()]);
        let mut program = ptr::null_mut();
        // SAFETY: the strings outlive the program, each list is as long as its count, and each output is read into a
        // buffer of the size that NVRTC gave for it.
        unsafe {
            let count = headers.len() as c_int;
            if (self.create)(&mut program, text, name, count, texts.pointers.as_ptr(), names.pointers.as_ptr()) != 0 {
                return Err(Error::Device(format!("NVRTC could not take {file_name}")));
            }
            let status = (self.compile)(program, options.pointers.len() as c_int, options.pointers.as_ptr());
            let (size, read) = if status == 0 { self.cubin } else { self.log };
            let mut len = 0;
            size(program, &mut len);
            let mut output = vec![0; len];
            read(program, output.as_mut_ptr());
            (self.destroy)(&mut program);
            if status == 0 {
                return Ok(output);
            }
            let log = CStr::from_bytes_until_nul(&output).unwrap_or_default().to_string_lossy();
            Err(Error::Device(format!("NVRTC {}.{} failed on {file_name}: {log}", self.version[0], self.version[1])))
        }
    }
}

/// A list of strings as C takes it.
struct CStrings {
    pointers: Vec<*const c_char>,
    _owners: Vec<CString>,
}

impl CStrings {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let owners: Vec<_> = texts.map(|text| CString::new(text).expect("kernel sources hold no NUL")).collect();
        Self { pointers: owners.iter().map(|text| text.as_ptr()).collect(), _owners: owners }
    }
}
