//! What one step of a plan asks of the device: a generated kernel, a matmul, a copy or a collective.
//!
//! These are plain descriptions. They name memory by a buffer's number and an offset, because
//! addresses are not known until the plan runs.

use whaam_compile::bind::View;
use whaam_ir::{Collective, DType, Node};

use super::Convolution;
use super::jobs::{self, Job};
use crate::codegen::THREADS;

const PRELUDE: &str = include_str!("../../kernels/prelude.cu");

/// The work of one step.
pub(crate) enum Work {
    /// Copies the feeds out of the inbox, so that the next run may upload its feeds there.
    Receive,
    /// Runs a generated kernel.
    Launch(Launch),
    /// Calls cuBLASLt.
    MatMul(Box<MatMul>),
    /// Calls cuDNN.
    Convolution(Box<Convolution>),
    /// Copies the status and the outputs to the host, and lets the caller go on.
    Deliver(Vec<Access>),
    /// Runs a node that has no kernel in the reference interpreter. All views are row-major.
    OnHost { node: Box<Node>, inputs: Vec<View>, outputs: Vec<View> },
    /// Exchanges data with the other ranks through NCCL. Both views are row-major.
    Collective { collective: Collective, source: View, target: View },
}

impl Work {
    /// Whether it can be part of a CUDA graph. The others need the host in each run.
    pub fn is_recordable(&self) -> bool {
        !matches!(self, Self::OnHost { .. } | Self::Collective { .. })
    }

    /// All memory that it reads or writes, but for the status and the feeds' way to the device.
    pub fn accesses(&self) -> Vec<Access> {
        match self {
            Self::Receive => Vec::new(),
            Self::Launch(launch) => launch.accesses.clone(),
            Self::MatMul(matmul) => matmul.accesses(),
            Self::Convolution(convolution) => convolution.accesses(),
            Self::Deliver(outputs) => outputs.clone(),
            Self::OnHost { inputs, outputs, .. } => {
                inputs.iter().map(Access::read).chain(outputs.iter().map(Access::write)).collect()
            }
            Self::Collective { source, target, .. } => {
                vec![Access::read(source), Access::write(target)]
            }
        }
    }
}

/// A part of a buffer that a step reads or writes. A step that does both has two.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Access {
    pub start: Address,
    /// The size of the distinct elements.
    pub bytes: usize,
    /// Whether they are all that lies in the `bytes` from `start` on.
    pub is_dense: bool,
    pub writes: bool,
}

impl Access {
    pub fn read(view: &View) -> Self {
        let stored_axes = view.axes().filter(|&(_, stride)| stride != 0);
        let count: usize = stored_axes.map(|(len, _)| len).product();
        let is_dense = view.is_dense_in(&view.order());
        Self { start: Address::of(view), bytes: count * view.dtype.size(), is_dense, writes: false }
    }

    pub fn write(view: &View) -> Self {
        Self { writes: true, ..Self::read(view) }
    }

    /// Whether the order of the two may matter.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        let ends_before = |first: &Self, second: &Self| {
            first.start.byte_offset + first.bytes <= second.start.byte_offset
        };
        let are_apart = self.is_dense
            && other.is_dense
            && (ends_before(self, other) || ends_before(other, self));
        self.start.buffer == other.start.buffer && (self.writes || other.writes) && !are_apart
    }
}

/// A place in one of a plan's buffers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Address {
    pub buffer: usize,
    pub byte_offset: usize,
}

impl Address {
    /// Where the first element of `view` is.
    pub fn of(view: &View) -> Self {
        Self { buffer: view.buffer, byte_offset: view.offset * view.dtype.size() }
    }
}

/// The value of one parameter of a kernel.
#[derive(Clone, Copy)]
pub(crate) enum Argument {
    /// A number, in as many of the low bytes as its type has.
    Bits(u64),
    /// A pointer.
    Address(Address),
}

/// The size of a kernel's blocks.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Block {
    pub threads: usize,
    /// How many blocks must fit in a multiprocessor at once, which limits a thread's registers.
    /// `None` leaves that to the compiler.
    pub resident: Option<usize>,
}

impl Default for Block {
    fn default() -> Self {
        Self { threads: THREADS, resident: None }
    }
}

/// A generated kernel, and how it is launched.
#[derive(Clone, Default)]
pub(crate) struct Launch {
    /// The source of the device functions that it calls, other than the prelude's.
    pub library: &'static str,
    /// The declarations of the parameters that follow `status`, each with a comma before it.
    pub parameters: String,
    pub body: String,
    /// One for each of `parameters`.
    pub arguments: Vec<Argument>,
    /// The size of the grid, along x and y.
    pub blocks: [u32; 2],
    pub block: Block,
    /// The memory that it reads and writes, each part once.
    pub accesses: Vec<Access>,
    /// Whether it does nothing once a check has failed. A CUDA graph cannot stop halfway, so this is
    /// how a failed step leaves the weights as they were.
    pub skips_after_failure: bool,
    /// Whether a count or an offset is past the 32 bits that kernels use.
    pub overflows: bool,
    /// Whether it may wait, and become a job of another launch.
    pub may_be_shared: bool,
    /// Its number among the launches of a recurrent layer's time loop, if it is one of those.
    pub time: Option<usize>,
    /// The launches that have become its jobs.
    pub further_jobs: Vec<Job>,
}

impl Launch {
    /// The whole text that NVRTC compiles. The kernel is named `whaam`, and its first parameter
    /// points to the run's status.
    pub fn source(&self) -> String {
        let Self { library, parameters, body, .. } = self;
        let bounds = match self.block {
            Block { threads, resident: Some(resident) } => format!("{threads}, {resident}"),
            Block { threads, resident: None } => threads.to_string(),
        };
        let guard = if self.skips_after_failure { "if (*status) return;\n" } else { "" };
        let kernel = format!(r#"extern "C" __global__ void __launch_bounds__({bounds}) whaam"#);
        if self.further_jobs.is_empty() {
            return format!(
                "{PRELUDE}{library}\n{kernel}(u64* status{parameters}) {{\n{guard}{body}}}\n"
            );
        }
        // The first two parameters hide the built-in variables.
        let job =
            "static INLINE void run_job(Coordinates blockIdx, Coordinates gridDim, u64* status";
        format!(
            "{PRELUDE}{library}{}\n{job}{parameters}) {{\n{body}}}\n\
             {kernel}(u64* status, const Word* table, int job_count) {{\n{guard}{}}}\n",
            jobs::LIBRARY,
            self.dispatch_to_job()
        )
    }
}

/// `result = left * right + addend`, for each matrix of a batch. Only the two factors may be
/// transposed.
pub(crate) struct MatMul {
    pub batches: usize,
    pub left: Matrices,
    pub right: Matrices,
    pub addend: Addend,
    pub result: Matrices,
    pub epilogue: Option<Epilogue>,
    pub allows_tf32: bool,
}

/// A function that a matmul applies to its result, after the addend.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue {
    Relu,
    /// GELU in its form with tanh. It may also store its input.
    Gelu {
        saved_input: Option<Matrices>,
    },
}

impl MatMul {
    fn accesses(&self) -> Vec<Access> {
        let read = |matrices: &Matrices| {
            let batches = if matrices.batch_stride == 0 { 1 } else { self.batches };
            let count = batches * matrices.stored_rows * matrices.stored_columns;
            let bytes = count * matrices.dtype.size();
            Access { start: matrices.start, bytes, is_dense: false, writes: false }
        };
        let result = Access { writes: true, ..read(&self.result) };
        let mut accesses = vec![read(&self.left), read(&self.right), result];
        if let Some(Epilogue::Gelu { saved_input: Some(saved) }) = &self.epilogue {
            accesses.push(Access { writes: true, ..read(saved) });
        }
        match self.addend {
            Addend::Zero => {}
            Addend::Bias(start) => {
                let bytes = self.result.stored_columns * self.result.dtype.size();
                accesses.push(Access { start, bytes, is_dense: true, writes: false });
            }
            Addend::Matrices(addend) => accesses.push(read(&addend)),
        }
        accesses
    }
}

/// A batch of row-major matrices. Strides count elements.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    pub start: Address,
    pub dtype: DType,
    pub stored_rows: usize,
    pub stored_columns: usize,
    /// Whether the matmul takes the transpose of what is stored.
    pub is_transposed: bool,
    pub row_stride: usize,
    pub batch_stride: usize,
}

impl Matrices {
    /// Whether each row starts at a multiple of `bytes`.
    pub fn is_aligned_to(&self, bytes: usize) -> bool {
        let strides = [self.row_stride, self.batch_stride].map(|stride| stride * self.dtype.size());
        self.start.byte_offset.is_multiple_of(bytes)
            && strides.iter().all(|stride| stride.is_multiple_of(bytes))
    }
}

/// What a matmul adds to its result.
pub(crate) enum Addend {
    Zero,
    /// One number for each column.
    Bias(Address),
    Matrices(Matrices),
}
