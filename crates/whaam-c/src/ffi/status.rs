//! Turns errors and panics into statuses, and keeps each thread's last messages.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::json;
use whaam::{Error, ErrorKind, Result};
use whaam_ir::error;

/// A `whaam_status`.
#[repr(i32)]
pub(crate) enum Status {
    Ok = 0,
    Options = 1,
    Model = 2,
    Unsupported = 3,
    Input = 4,
    Data = 5,
    Io = 6,
    Memory = 7,
    Diverged = 8,
    Interrupted = 9,
    Internal = 10,
}

/// What a thread's calls have to say.
#[derive(Default)]
struct Messages {
    /// The warnings of the call that is under way.
    pending: Vec<String>,
    last_error: CString,
    /// JSON, unless there are none.
    last_warnings: Option<CString>,
}

thread_local! {
    static MESSAGES: RefCell<Messages> = RefCell::default();
}

/// `None` while the thread ends, when its messages may be gone already.
fn with_messages<R>(work: impl FnOnce(&mut Messages) -> R) -> Option<R> {
    MESSAGES.try_with(|messages| work(&mut messages.borrow_mut())).ok()
}

/// Does the `work` of one call. Nothing unwinds out of it.
pub(crate) fn guarded(work: impl FnOnce() -> Result<()>) -> Status {
    // A callback may make calls in the middle of another.
    let outer_warnings = with_messages(|messages| std::mem::take(&mut messages.pending));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let failure = outcome.unwrap_or_else(|panic| Err(as_error(&*panic))).err();

    with_messages(|messages| {
        let warnings = std::mem::replace(&mut messages.pending, outer_warnings.unwrap_or_default());
        messages.last_warnings = (!warnings.is_empty()).then(|| c_text(json!(warnings)));
        messages.last_error = failure.as_ref().map(c_text).unwrap_or_default();
    });
    failure.map_or(Status::Ok, |error| status_of(error.kind()))
}

/// Adds to the warnings of the call that is under way.
pub(crate) fn warn(warnings: impl IntoIterator<Item = String>) {
    with_messages(|messages| messages.pending.extend(warnings));
}

/// A message may quote a name from a file, and so hold a zero byte.
pub(super) fn c_text(text: impl ToString) -> CString {
    CString::new(text.to_string().replace('\0', "\\0")).unwrap_or_default()
}

fn as_error(panic: &(dyn Any + Send)) -> Error {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or_else(|| panic.downcast_ref::<&str>().copied());
    error!(Internal, "a bug in whaam: {}", message.unwrap_or("a panic without a message"))
}

fn status_of(kind: ErrorKind) -> Status {
    match kind {
        ErrorKind::Options => Status::Options,
        ErrorKind::Model => Status::Model,
        ErrorKind::Unsupported => Status::Unsupported,
        ErrorKind::Input => Status::Input,
        ErrorKind::Data => Status::Data,
        ErrorKind::Io => Status::Io,
        ErrorKind::Memory => Status::Memory,
        ErrorKind::Diverged => Status::Diverged,
        ErrorKind::Interrupted => Status::Interrupted,
        _ => Status::Internal,
    }
}

#[unsafe(no_mangle)]
extern "C" fn whaam_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

#[unsafe(no_mangle)]
extern "C" fn whaam_last_error() -> *const c_char {
    with_messages(|messages| messages.last_error.as_ptr()).unwrap_or(c"".as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn whaam_last_warnings() -> *const c_char {
    let json = with_messages(|messages| Some(messages.last_warnings.as_ref()?.as_ptr()));
    json.flatten().unwrap_or(c"[]".as_ptr())
}
