//! Keeps the bf16 copies of weights and feeds in step with their sources during a plan.

use std::collections::BTreeMap;

use whaam_compile::KernelInfo;
use whaam_compile::bind::View;

use super::{Launch, Step, Work};

/// The bf16 copy of an f32 buffer.
pub(crate) struct Rounding {
    /// The number of the f32 buffer.
    pub source: usize,
    /// All of the copy.
    pub copy: View,
    /// The kernel that fills it.
    pub launch: Launch,
    /// Whether it lasts from run to run. It is then up to date when the plan starts and when it ends.
    pub is_kept: bool,
}

impl Rounding {
    /// The step that fills the copy, on behalf of `cause`.
    fn step(&self, cause: &Step) -> Step {
        let info = KernelInfo { name: "Cast".into(), flops: 0, ..cause.info.clone() };
        Step { info, origin: cause.origin.clone(), kernel: Work::Launch(self.launch.clone()) }
    }
}

/// `steps` with the kernels that fill each copy whenever it is out of date. `roundings` are listed by
/// their sources.
pub(super) fn fill_copies(steps: Vec<Step>, roundings: &BTreeMap<usize, Rounding>) -> Vec<Step> {
    let by_copy: BTreeMap<usize, &Rounding> =
        roundings.values().map(|rounding| (rounding.copy.buffer, rounding)).collect();
    let mut is_current: BTreeMap<usize, bool> =
        roundings.values().map(|rounding| (rounding.source, rounding.is_kept)).collect();

    let mut filled = Vec::new();
    for step in steps {
        let accesses = step.kernel.accesses();
        for access in accesses.iter().filter(|access| !access.writes) {
            if let Some(rounding) = by_copy.get(&access.start.buffer)
                && !is_current[&rounding.source]
            {
                filled.push(rounding.step(&step));
                is_current.insert(rounding.source, true);
            }
        }

        let mut written: Vec<usize> = accesses
            .iter()
            .filter(|access| access.writes)
            .map(|access| access.start.buffer)
            .collect();
        written.sort();
        written.dedup();
        let mut repairs = Vec::new();
        for rounding in written.iter().filter_map(|buffer| roundings.get(buffer)) {
            if !rounding.is_kept {
                is_current.insert(rounding.source, false);
            } else if !written.contains(&rounding.copy.buffer) {
                repairs.push(rounding.step(&step));
            }
        }
        filled.push(step);
        filled.append(&mut repairs);
    }
    filled
}
