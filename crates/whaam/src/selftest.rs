//! Checks a device against the reference interpreter, on the user's own hardware and drivers.

use std::collections::BTreeMap;

use whaam_compile::Passes;
use whaam_selftest::Case;

use crate::{Device, Options, Precision, Result};

/// What [`Device::self_test`] finds.
#[doc(hidden)]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SelfTest {
    /// The processor's instruction set, or the GPU's name.
    pub hardware: String,
    /// On a GPU, the version of each of NVIDIA's libraries that was found, by name.
    pub versions: BTreeMap<String, String>,
    /// How many cases were run.
    pub cases: usize,
    /// A line for each case that did not agree with the reference. It names each optional pass
    /// without which the case does agree.
    pub failures: Vec<String>,
}

impl Device {
    /// Compares every kernel and some small training runs with the reference, as `whaam selftest`
    /// does. After each group of cases, `on_group` gets its name and whether all passed.
    #[doc(hidden)]
    pub fn self_test(self, mut on_group: impl FnMut(&str, bool)) -> Result<SelfTest> {
        let options = Options::new().device(self);
        let hardware = options.target().hardware()?.into();
        let versions = self.library_versions()?;
        let mut result = SelfTest { hardware, versions, cases: 0, failures: Vec::new() };

        // A GPU has other kernels for bf16, which nothing else would check on the user's card.
        let in_bf16 = options.clone().precision(Precision::Bf16);
        let has_bf16 = self == Self::Cuda && in_bf16.target().stores_bf16();
        for group in whaam_selftest::groups() {
            if group.is_bf16 && !has_bf16 {
                continue;
            }
            let options = if group.is_bf16 { &in_bf16 } else { &options };
            let earlier_failures = result.failures.len();
            for (number, case) in group.cases.iter().enumerate() {
                if let Err(why) = check(case, options) {
                    let remedy = remedy(case, options);
                    result.failures.push(format!("{}, case {number}: {why}. {remedy}", group.name));
                }
            }
            result.cases += group.cases.len();
            on_group(&group.name, result.failures.len() == earlier_failures);
        }
        Ok(result)
    }

    fn library_versions(self) -> Result<BTreeMap<String, String>> {
        match self {
            #[cfg(feature = "cuda")]
            Self::Cuda => whaam_cuda::library_versions(),
            _ => Ok(BTreeMap::new()),
        }
    }
}

fn check(case: &Case, options: &Options) -> Result<()> {
    case(&|program| options.prepare_and_compile(program))
}

/// Runs a failing case again without each optional pass, and says which of them is at fault.
fn remedy(case: &Case, options: &Options) -> String {
    let mut all_off = options.clone();
    for name in Passes::names() {
        all_off = all_off.pass(name, false);
    }
    if check(case, &all_off).is_err() {
        return "It also fails with every optional pass off".into();
    }

    let helps = |name: &&str| check(case, &options.clone().pass(*name, false)).is_ok();
    let at_fault: Vec<_> = Passes::names().filter(helps).collect();
    if at_fault.is_empty() {
        return "It agrees with every optional pass off, but not with only one".into();
    }
    format!("It agrees with the pass '{}' off", at_fault.join("' or '"))
}
