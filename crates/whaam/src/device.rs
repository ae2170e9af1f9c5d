//! Where a model runs and in which precision, and the back end that follows from that.

use std::str::FromStr;

use whaam_compile::{MemoryBudget, Passes};
use whaam_cpu::{CpuBackend, Isa};
#[cfg(feature = "cuda")]
use whaam_cuda::{Arithmetic, CudaBackend};
use whaam_distributed::Job;
use whaam_ir::{Program, bail};
use whaam_runtime::{Engine, ReferenceBackend, Runtime};

use crate::{Error, Result};

/// Where a model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// Tuned kernels on this machine's cores.
    #[default]
    Cpu,
    /// An NVIDIA GPU: the first that is visible, or among ranks each its own. It needs the feature `cuda`.
    Cuda,
    /// A slow, plain interpreter that computes in double precision, to check results against.
    Reference,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda),
            "reference" => Ok(Self::Reference),
            _ => bail!(Options, "there is no device '{name}'; expected cpu, cuda or reference"),
        }
    }
}

/// The type that matmuls compute in. Weights, moments and outputs keep their own types.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Every tensor's own type.
    #[default]
    F32,
    /// Large matmuls and convolutions round their f32 operands to bf16, and sum in f32. The
    /// activations between them, and their gradients, are stored in bf16. A device without such
    /// instructions computes in f32, which [`Options::warnings`](crate::Options::warnings) says.
    Bf16,
    /// On a GPU, matmuls and convolutions may round their f32 operands to 10 bits of fraction.
    Tf32,
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "f32" => Ok(Self::F32),
            "tf32" => Ok(Self::Tf32),
            "bf16" => Ok(Self::Bf16),
            _ => bail!(Options, "there is no precision '{name}'; expected f32, bf16 or tf32"),
        }
    }
}

/// The options that choose a back end.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub device: Device,
    pub precision: Precision,
    pub threads: Option<usize>,
}

#[cfg(not(feature = "cuda"))]
fn without_cuda<T>() -> Result<T> {
    bail!(Unsupported, "the device cuda needs the feature `cuda` of the crate whaam")
}

impl Target {
    fn cpu_backend(self) -> Result<CpuBackend> {
        let backend = CpuBackend::new(self.threads)?;
        Ok(if self.precision == Precision::Bf16 { backend.with_bf16() } else { backend })
    }

    #[cfg(feature = "cuda")]
    fn gpu_arithmetic(self) -> Arithmetic {
        match self.precision {
            Precision::F32 => Arithmetic::F32,
            Precision::Bf16 => Arithmetic::Bf16,
            Precision::Tf32 => Arithmetic::Tf32,
        }
    }

    /// The name of the hardware, or why it cannot be used.
    pub fn hardware(self) -> Result<&'static str> {
        match self.device {
            Device::Cpu => Ok(self.cpu_backend()?.isa().name()),
            #[cfg(feature = "cuda")]
            Device::Cuda => whaam_cuda::gpu_name(),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda => without_cuda(),
            Device::Reference => Ok("interpreter"),
        }
    }

    /// Whether the device has instructions for the precision.
    fn supports_precision(self) -> bool {
        match (self.device, self.precision) {
            (_, Precision::F32) => true,
            (Device::Cpu, Precision::Bf16) => {
                Isa::detect().is_ok_and(|isa| isa.with_bf16().is_some())
            }
            // A GPU that cannot be opened is an error later, and needs no warning now.
            #[cfg(feature = "cuda")]
            (Device::Cuda, _) => self.gpu_arithmetic().is_native().unwrap_or(true),
            _ => false,
        }
    }

    /// Whether activations are stored in bf16, unless the user says otherwise.
    pub fn stores_bf16(self) -> bool {
        self.precision == Precision::Bf16 && self.supports_precision()
    }

    /// Says so if the device lacks the instructions for the precision.
    pub fn precision_warning(self) -> Option<String> {
        if self.supports_precision() {
            return None;
        }
        let is_bf16 = self.precision == Precision::Bf16;
        let name = if is_bf16 { "bf16" } else { "tf32" };
        let hardware = if is_bf16 && self.device != Device::Cuda {
            "a processor with AVX-512 BF16"
        } else {
            "a GPU of compute capability 8.0 or above"
        };
        Some(format!(
            "precision {name} will be no faster here: it needs {hardware}, so whaam computes in f32"
        ))
    }

    /// Takes this rank's device, and returns whether the devices carry out collectives themselves.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn join(self, job: Job) -> bool {
        match self.device {
            #[cfg(feature = "cuda")]
            Device::Cuda => whaam_cuda::join(job),
            _ => false,
        }
    }

    /// An engine that runs `program` on this target.
    pub fn engine(
        self,
        program: Program,
        passes: Passes,
        budget: MemoryBudget,
    ) -> Result<Box<dyn Engine>> {
        Ok(match self.device {
            Device::Cpu => Box::new(Runtime::new(self.cpu_backend()?, program, passes, budget)?),
            #[cfg(feature = "cuda")]
            Device::Cuda => {
                let backend = CudaBackend::new(self.gpu_arithmetic())?;
                Box::new(Runtime::new(backend, program, passes, budget)?)
            }
            #[cfg(not(feature = "cuda"))]
            Device::Cuda => without_cuda()?,
            Device::Reference => Box::new(Runtime::new(ReferenceBackend, program, passes, budget)?),
        })
    }
}
