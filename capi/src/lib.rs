//! The C API. `include/brood.h` is its contract, and says what each function asks of its pointers.
//!
//! As a Rust crate this is internal to brood: Rust programs use `brood_models`.
#![allow(unsafe_code, clippy::missing_safety_doc)]

mod boundary;
mod json;

use std::ffi::{c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, TryLockError};

use brood_models::{Error, Feed, FinishReason, Model, Result};

use self::boundary::{guarded, null, optional_text, slice, text, write, write_all};

/// `brood_model`. The lock turns a second call at once, or one from a callback, into an error.
pub struct Handle {
    model: Mutex<Model>,
    vocabulary_size: usize,
}

/// `brood_feed`.
#[repr(C)]
pub struct RawFeed {
    slot: usize,
    ids: *const u32,
    count: usize,
    logits: *mut f32,
}

type OnToken = unsafe extern "C" fn(*mut c_void, u32, f64, *const c_char, usize) -> c_int;

fn locked(handle: Option<&Handle>) -> Result<MutexGuard<'_, Model>> {
    handle.ok_or_else(|| null("model"))?.model.try_lock().map_err(|cause| match cause {
        TryLockError::WouldBlock => Error::Input("the model is busy with another call".into()),
        TryLockError::Poisoned(_) => Error::Device("the model broke in an earlier call; open it again".into()),
    })
}

/// The message of this thread's last failure.
#[unsafe(no_mangle)]
pub extern "C" fn brood_last_error() -> *const c_char {
    boundary::last_error()
}

/// Opens a model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_open(name: *const c_char, options: *const c_char, model: *mut *mut Handle) -> c_int {
    // SAFETY: the header asks for two strings, and room for a pointer.
    guarded(|| unsafe {
        write(model, std::ptr::null_mut(), "model")?;
        let opened = Model::open_with(text(name, "name")?, &json::options(optional_text(options, "options")?)?)?;
        let handle = Handle { vocabulary_size: opened.vocabulary_size(), model: opened.into() };
        write(model, Box::into_raw(Box::new(handle)), "model")
    })
}

/// Frees a model.
#[unsafe(no_mangle)]
pub extern "C" fn brood_close(model: Option<Box<Handle>>) {
    guarded(|| {
        drop(model);
        Ok(())
    });
}

/// The number of a model's ids.
#[unsafe(no_mangle)]
pub extern "C" fn brood_vocabulary_size(model: Option<&Handle>) -> usize {
    model.map_or(0, |handle| handle.vocabulary_size)
}

/// A prompt's ids.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_encode(
    model: Option<&Handle>,
    prompt: *const c_char,
    ids: *mut u32,
    capacity: usize,
    len: *mut usize,
) -> c_int {
    // SAFETY: the header asks for a string, room for `capacity` ids, and room for a length.
    guarded(|| unsafe {
        let encoded = locked(model)?.encode(&json::prompt(text(prompt, "prompt")?)?)?;
        write(len, encoded.len(), "len")?;
        write_all(ids, &encoded[..capacity.min(encoded.len())], "ids")
    })
}

/// The text of ids.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_decode(
    model: Option<&Handle>,
    ids: *const u32,
    count: usize,
    text: *mut c_char,
    capacity: usize,
    len: *mut usize,
) -> c_int {
    // SAFETY: the header asks for `count` ids, room for `capacity` bytes, and room for a length.
    guarded(|| unsafe {
        let decoded = locked(model)?.decode(slice(ids, count, "ids")?)?.into_bytes();
        write(len, decoded.len(), "len")?;
        write_all(text.cast(), &decoded[..capacity.min(decoded.len())], "text")
    })
}

/// Continues a prompt.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_generate(
    model: Option<&Handle>,
    prompt: *const c_char,
    sampling: *const c_char,
    on_token: Option<OnToken>,
    user: *mut c_void,
    finish_reason: *mut *const c_char,
) -> c_int {
    guarded(|| {
        // SAFETY: the header asks for two strings.
        let (prompt, sampling) = unsafe { (text(prompt, "prompt")?, optional_text(sampling, "sampling")?) };
        let (mut model, on_token) = (locked(model)?, on_token.ok_or_else(|| null("on_token"))?);
        let mut generation = model.generate(&json::prompt(prompt)?, &json::sampling(sampling)?)?;
        let reason = loop {
            let Some(token) = generation.next().transpose()? else {
                break if generation.complete()?.finish_reason == FinishReason::Length { c"length" } else { c"stop" };
            };
            // SAFETY: the text outlives the call, and the header asks for a callback that returns.
            if unsafe { on_token(user, token.id, token.logprob, token.text.as_ptr().cast(), token.text.len()) } != 0 {
                break c"cancelled";
            }
        };
        // SAFETY: the header asks for NULL, or room for a pointer.
        if finish_reason.is_null() { Ok(()) } else { unsafe { write(finish_reason, reason.as_ptr(), "finish_reason") } }
    })
}

/// Feeds ids to a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn brood_step(model: Option<&Handle>, feeds: *const RawFeed, count: usize) -> c_int {
    // SAFETY: the header asks for `count` feeds, each with its ids, and with NULL or room for a vocabulary of logits.
    guarded(|| unsafe {
        let raw = slice(feeds, count, "feeds")?;
        let feed = |raw: &RawFeed| {
            let make = if raw.logits.is_null() { Feed::without_logits } else { Feed::with_logits };
            Ok(make(raw.slot, slice(raw.ids, raw.count, "a feed's ids")?))
        };
        let all = locked(model)?.step(&raw.iter().map(feed).collect::<Result<Vec<_>>>()?)?;
        raw.iter().zip(all).try_for_each(|(raw, logits)| write_all(raw.logits, &logits, "a feed's logits"))
    })
}

/// Empties a slot.
#[unsafe(no_mangle)]
pub extern "C" fn brood_clear(model: Option<&Handle>, slot: usize) -> c_int {
    guarded(|| locked(model)?.clear(slot))
}
