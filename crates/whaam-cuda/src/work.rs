//! What one step of a plan asks of the device.

use whaam_compile::bind::View;
use whaam_ir::{Collective, DType, Node};

const PRELUDE: &str = include_str!("../kernels/prelude.cu");

/// A place in one of a plan's buffers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub buffer: usize,
    pub bytes: usize,
}

impl Address {
    pub fn of(view: &View) -> Self {
        Self { buffer: view.buffer, bytes: view.offset * view.dtype.size() }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Argument {
    /// A number, in as many of the low bytes as its type has.
    Bits(u64),
    Address(Address),
}

/// A generated kernel and how it is called. Its first parameter is the run's status.
#[derive(Default)]
pub(crate) struct Launch {
    pub library: &'static str,
    pub parameters: String,
    pub body: String,
    pub arguments: Vec<Argument>,
    pub blocks: [u32; 2],
    pub written: Vec<usize>,
    /// Whether it does nothing once a check has failed, as whatever writes to state must.
    pub is_guarded: bool,
    /// Whether a count or an offset is past the 32 bits that kernels use.
    pub overflows: bool,
}

impl Launch {
    pub fn source(&self) -> String {
        let Self { library, parameters, body, .. } = self;
        let guard = if self.is_guarded { "if (*status) return;\n" } else { "" };
        format!(
            "{PRELUDE}{library}\nextern \"C\" __global__ void __launch_bounds__(THREADS) whaam(u64* status{parameters}) {{\n{guard}{body}}}\n"
        )
    }
}

/// A batch of row-major matrices, or of their transposes.
#[derive(Clone, Copy)]
pub(crate) struct Matrices {
    pub first: Address,
    pub dtype: DType,
    /// The rows and the columns as they are stored.
    pub stored: [usize; 2],
    pub is_transposed: bool,
    pub row_stride: usize,
    pub batch_stride: usize,
}

pub(crate) enum Addend {
    Zero,
    /// One number for each column.
    Bias(Address),
    Matrices(Matrices),
}

/// `result = left * right + addend`, of which the result and the addend are not transposed.
pub(crate) struct Product {
    pub batches: usize,
    pub left: Matrices,
    pub right: Matrices,
    pub addend: Addend,
    pub result: Matrices,
    pub allows_tf32: bool,
}

pub(crate) enum Work {
    /// Takes the feeds from where they were staged, so that the next run may stage its own.
    Receive,
    Launch(Launch),
    Product(Box<Product>),
    /// Copies the status and the outputs to the host, and lets the caller go on.
    Deliver,
    /// A node for the CPU, between row-major inputs and outputs.
    OnHost(Box<Node>, [Vec<View>; 2]),
    /// From the first row-major view to the second.
    Collective(Collective, [View; 2]),
}

impl Work {
    /// Whether it can be a part of a CUDA graph.
    pub fn is_recordable(&self) -> bool {
        !matches!(self, Self::OnHost(..) | Self::Collective(..))
    }
}
