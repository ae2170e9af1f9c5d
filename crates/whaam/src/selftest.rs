//! Checks a device against the reference interpreter, on the user's own hardware and drivers.

use crate::{Device, Options, Result};

/// What [`Device::self_test`] finds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfTest {
    /// The processor's instruction set, or the GPU's name.
    pub hardware: String,
    /// How many cases were run.
    pub cases: usize,
    /// A line for each case that did not agree with the reference.
    pub failures: Vec<String>,
}

impl Device {
    /// Compares every kernel and some small training runs with the reference, as `whaam selftest`
    /// does. After each group of cases, `on_group` gets its name and whether all passed.
    pub fn self_test(self, mut on_group: impl FnMut(&str, bool)) -> Result<SelfTest> {
        let options = Options::new().device(self);
        let hardware = options.target().hardware()?.into();
        let mut result = SelfTest { hardware, cases: 0, failures: Vec::new() };
        whaam_selftest::run(&|program| options.prepare_and_compile(program), |group, outcomes| {
            for (case, outcome) in outcomes.iter().enumerate() {
                if let Err(why) = outcome {
                    result.failures.push(format!("{group}, case {case}: {why}"));
                }
            }
            result.cases += outcomes.len();
            on_group(group, outcomes.iter().all(|outcome| outcome.is_ok()));
        });
        Ok(result)
    }
}
