//! The methods with which lowering adds a closure to the plan, and gets the slots that it will use.
//!
//! The binder is shared with other back ends and lives in another crate, so they come as a trait.

use whaam_compile::KernelInfo;
use whaam_ir::{DType, Result};
use whaam_kernels::Workers;

use super::Binder;
use crate::frame::{Frame, Slot};
use crate::plan::Kernel;
use crate::view::InMemory;

/// What lowering a node for the CPU may ask of the binder.
pub(super) trait Emit {
    /// Adds `kernel` to the plan. A profile shows it under `name`, as doing `flops` operations.
    fn emit_boxed(&mut self, name: &str, flops: u64, kernel: Kernel);

    /// Memory for `len` floats, which lives only while the current node runs.
    fn temporary(&mut self, len: usize) -> Slot;

    /// The input at `position` in row-major layout, copied if it must be.
    fn row_major_input(&mut self, position: usize) -> Slot;

    /// The first `N` inputs, likewise.
    fn row_major_inputs<const N: usize>(&mut self) -> [Slot; N] {
        std::array::from_fn(|position| self.row_major_input(position))
    }

    /// Adds a kernel that cannot fail, and whose time goes to memory and not to arithmetic.
    fn emit(
        &mut self,
        name: &str,
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>) + Send + Sync + 'static,
    ) {
        self.emit_with_flops(name, 0, kernel);
    }

    /// Adds a kernel that cannot fail, and does `flops` operations.
    fn emit_with_flops(
        &mut self,
        name: &str,
        flops: u64,
        kernel: impl Fn(&Frame<'_>, &mut Workers<'_>) + Send + Sync + 'static,
    ) {
        let never_fails: Kernel = Box::new(move |frame, workers| {
            kernel(frame, workers);
            Ok(())
        });
        self.emit_boxed(name, flops, never_fails);
    }

    /// Adds a kernel that may fail.
    fn emit_fallible(
        &mut self,
        name: &str,
        kernel: impl Fn(&Frame<'_>) -> Result<()> + Send + Sync + 'static,
    ) {
        self.emit_boxed(name, 0, Box::new(move |frame, _| kernel(frame)));
    }
}

impl Emit for Binder<'_> {
    fn emit_boxed(&mut self, name: &str, flops: u64, kernel: Kernel) {
        push_kernel(self, KernelInfo { flops, ..KernelInfo::new(name, self.node) }, kernel);
    }

    fn temporary(&mut self, len: usize) -> Slot {
        self.allocate(DType::F32, &[len], &[0]).slot()
    }

    fn row_major_input(&mut self, position: usize) -> Slot {
        self.dense_input(position).slot()
    }
}

/// Adds `kernel` to the plan, with all that is to be known about it.
pub(super) fn push_kernel(binder: &mut Binder<'_>, info: KernelInfo, kernel: Kernel) {
    // A later node may depend on this kernel, so it can no longer move into an earlier matmul.
    binder.device.open_matmul = None;
    binder.push(info, kernel);
}
