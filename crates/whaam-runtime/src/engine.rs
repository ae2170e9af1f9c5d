//! The interface through which sessions and trainers run a program, whatever its device.
//!
//! It is a trait object, so that the code above it is compiled once and not for each back end.
//! [`Runtime`](crate::Runtime) implements it for one device. In distributed training, all ranks
//! together are an engine too.

use whaam_compile::PlanInfo;
use whaam_ir::{Program, Result, Tensor, TensorView};

use crate::MemoryNeed;

/// A program with its state. Entries and slots are named by their positions in the [`Program`].
pub trait Engine: Send + Sync {
    /// The program, without the first values of its state.
    fn program(&self) -> &Program;

    /// Runs an entry on named inputs, and returns its outputs. A run that fails changes no state.
    ///
    /// If `profile` is given, it receives the plan with each kernel's time. Calls that update the
    /// state take turns; others run side by side.
    fn run(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        profile: Option<&mut PlanInfo>,
    ) -> Result<Vec<Tensor>>;

    /// Describes what [`run`](Self::run) would do, and changes no state. Where the kernels depend on
    /// data, it has to run all but the updates to find out.
    fn plan(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<PlanInfo>;

    /// The most bytes that state and workspace may take together, if there is a limit.
    fn memory_limit(&self) -> Option<usize>;

    /// If the memory limit is too small for [`run`](Self::run) to take these inputs, raises `need` to
    /// one that is not. It changes no state.
    fn raise_need(
        &self,
        entry: usize,
        feeds: &[(&str, TensorView<'_>)],
        need: &mut MemoryNeed,
    ) -> Result<()>;

    /// Runs an entry's passes now, and not when it is first used.
    fn prepare(&self, entry: usize) -> Result<()>;

    /// The value of a slot of state.
    fn read_state(&self, slot: usize) -> Result<Tensor>;

    /// Overwrites slots of state, each with its tensor: all of them, or after a failure none.
    fn write_state(&self, values: Vec<(usize, Tensor)>) -> Result<()>;
}
