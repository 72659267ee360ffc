//! What crosses between C and Rust: statuses, messages and pointers. No panic does.
//!
//! Each unsafe function here needs a pointer that is NULL, or valid for what its other arguments say.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use brood_models::{Error, Result};

const OK: c_int = 0;
const FAILED: c_int = 1;
const BAD_INPUT: c_int = 2;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// A thread that is ending has no message any more.
pub(crate) fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// Runs a call's body. A panic poisons the model's lock, so no later call sees what it left half done.
pub(crate) fn guarded(body: impl FnOnce() -> Result<()>) -> c_int {
    let (status, message) = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return OK,
        Ok(Err(Error::Input(message))) => (BAD_INPUT, message),
        Ok(Err(other)) => (FAILED, other.to_string()),
        Err(panic) => {
            let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            (FAILED, format!("a fault in brood: {}", cause.unwrap_or("it has no message")))
        }
    };
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(message.replace('\0', "\\0")).unwrap_or_default()));
    status
}

pub(crate) fn null(name: &str) -> Error {
    Error::Input(format!("{name} is NULL"))
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: as the caller promises.
    unsafe { optional_text(pointer, name) }?.ok_or_else(|| null(name))
}

pub(crate) unsafe fn optional_text<'a>(pointer: *const c_char, name: &str) -> Result<Option<&'a str>> {
    // SAFETY: it is not NULL, so it is a string.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_str());
    text.transpose().map_err(|_| Error::Input(format!("{name} is not UTF-8")))
}

pub(crate) unsafe fn slice<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(null(name)),
        // SAFETY: it is not NULL, so it has `len` elements.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, len) }),
    }
}

pub(crate) unsafe fn write<T: Copy>(pointer: *mut T, value: T, name: &str) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe { write_all(pointer, &[value], name) }
}

pub(crate) unsafe fn write_all<T: Copy>(pointer: *mut T, values: &[T], name: &str) -> Result<()> {
    match values.len() {
        0 => {}
        _ if pointer.is_null() => return Err(null(name)),
        // SAFETY: it is not NULL, so it has room, and the values are the library's own.
        len => unsafe { pointer.copy_from_nonoverlapping(values.as_ptr(), len) },
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guarded(|| panic!("row {}\0", 7)), FAILED);
        // SAFETY: the message lasts until this thread's next failure.
        assert_eq!(unsafe { text(last_error(), "") }, Ok("a fault in brood: row 7\\0"));
    }
}
