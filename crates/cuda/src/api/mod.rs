//! NVIDIA's five libraries, as tables of functions.
//!
//! Types and constants are cudarc's, and each signature, except the `raw` ones, is checked against cudarc's while
//! compiling. The functions themselves come from the very files that [`find`] chose, all at once: cudarc's own
//! loader would prefer whichever toolkit is installed system-wide, and would panic in mid-run at a missing symbol.

mod find;
mod tables;

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use anyhow::Result;

pub use find::LibraryInfo;
pub(crate) use find::{Loaded, Toolkit, driver, nccl, nvrtc, toolkit};
pub(crate) use tables::{CublasLt, Cudnn, Driver, Nccl, Nvrtc};

/// Returns the value that `call` writes through its out-parameter.
///
/// # Safety
/// If `call` succeeds, it must have written a valid value.
pub(crate) unsafe fn out_param<T>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    call(value.as_mut_ptr())?;
    // SAFETY: the caller promises that a call that succeeds has written it.
    Ok(unsafe { value.assume_init() })
}

/// # Safety
/// `pointer` is null or points to a C string.
pub(crate) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller promises that it is a C string.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}
