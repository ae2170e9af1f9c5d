//! What JavaScript needs besides the C functions: memory for its arguments, and a callback.

use std::ffi::{c_char, c_int, c_void};

use whaam::DType;
use whaam_ir::Tensor;

use crate::ffi::Function;

#[link(wasm_import_module = "host")]
unsafe extern "C" {
    /// Hands an event to the listener of the call that is under way.
    safe fn on_event(event: *const c_char) -> c_int;
    /// Says why the module is about to trap.
    safe fn on_panic(message: *const u8, size: usize);
}

/// Memory that JavaScript fills. It starts with the address of its bytes.
#[repr(C)]
struct Allocation {
    data: *mut u8,
    storage: Tensor,
}

/// Gives `size` bytes that are aligned for any type, or null if there is no room.
#[unsafe(no_mangle)]
extern "C" fn whaam_allocate(size: usize) -> Option<Box<Allocation>> {
    let mut storage = Tensor::zeros(DType::U8, &[size]).ok()?;
    Some(Box::new(Allocation { data: storage.bytes_mut().ok()?.as_mut_ptr(), storage }))
}

#[unsafe(no_mangle)]
extern "C" fn whaam_release(_allocation: Option<Box<Allocation>>) {}

/// The `whaam_callback` that calls JavaScript.
#[unsafe(no_mangle)]
extern "C" fn whaam_host_callback() -> Function {
    extern "C" fn call_host(event: *const c_char, _context: *mut c_void) -> c_int {
        on_event(event)
    }
    Some(call_host)
}

/// A panic cannot be caught here, so JavaScript is told its message first.
#[unsafe(no_mangle)]
extern "C" fn whaam_report_panics() {
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.to_string();
        on_panic(message.as_ptr(), message.len());
    }));
}
