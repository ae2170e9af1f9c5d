//! The interface through which sessions and trainers run a program, whatever its device.
//!
//! It is a trait object, so that the code above it is compiled once and not for each back end.
//! [`Runtime`](crate::Runtime) implements it for one device. In distributed training, all ranks
//! together are an engine too.

use std::sync::Arc;

use whaam_compile::{PausedRun, PlanInfo};
use whaam_ir::{Program, Result, Source, Tensor, TensorView, bail};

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

    /// Whether this process can run the model while any others do something else.
    fn can_run_alone(&self) -> bool {
        true
    }

    /// Like [`run`](Self::run) for the model's own entry, if this process [can](Self::can_run_alone).
    fn run_alone(&self, entry: usize, feeds: &[(&str, TensorView<'_>)]) -> Result<Vec<Tensor>> {
        self.run(entry, feeds, None)
    }

    /// Begins a [`run`](Self::run), and pauses it before the node that comes from `stop`.
    ///
    /// It runs nothing and gives `None` if the device or the entry cannot pause, if the user wants
    /// activations recomputed, or if `overlapping_runs` at once would be over the memory limit.
    fn run_until(
        &self,
        _entry: usize,
        _feeds: &[(&str, TensorView<'_>)],
        _stop: &Arc<Source>,
        _overlapping_runs: usize,
    ) -> Result<Option<PausedRun>> {
        Ok(None)
    }

    /// Ends a `run` that was begun with the same entry and inputs, and returns its outputs. What it
    /// reads of the state from now on is current.
    fn resume(
        &self,
        _entry: usize,
        _feeds: &[(&str, TensorView<'_>)],
        _run: PausedRun,
    ) -> Result<Vec<Tensor>> {
        bail!(Internal, "this engine pauses no run")
    }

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
