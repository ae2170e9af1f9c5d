//! What the caller of an import decides.

use whaam_ir::{DType, TensorView, Val};

use crate::{CustomOp, Dialect, Differentiate};

/// What an import needs besides the model.
pub struct ImportSettings<'a> {
    /// Lowers the Gradient op.
    pub differentiate: Differentiate,
    /// Whether f16 and bf16 tensors become f32. Large frozen matrices are still stored as they are.
    pub widens: bool,
    /// The user's own ops, which take the place of any others of the same name.
    pub ops: &'a [CustomOp],
    /// Where the random ops start.
    pub seed: u64,
    /// What may be taken for granted about the inputs.
    pub assume: Assume<'a>,
    /// Whether the program will train, which is when PopART's dropout is on.
    pub trains: bool,
    /// How many copies of the model run side by side. Its collective ops work across them.
    pub ranks: usize,
    /// Adds up a float64 vector over all shares of a batch, if a run may see only one of them. BatchNorm
    /// in training mode then takes the whole batch's statistics.
    pub sum_over_shares: Option<for<'b> fn(Val<'b>) -> Val<'b>>,
    /// Rewrites the nodes that the model's author reads differently from the standard.
    pub dialect: Option<&'a dyn Dialect>,
    /// Tensors of the main graph whose gradients will be asked for. Each keeps a value of its own.
    pub watched: &'a [String],
    /// Whether the entry gets a last output, a truth value that depends on every node with an effect,
    /// such as a check or a print. The effects then happen even if no other output is asked for.
    pub outputs_effects: bool,
    /// Whether each KV cache holds all earlier tokens and nothing else, and no sequence is padded. New
    /// keys and values are then simply joined to it, whatever layout their op defines.
    pub appends_to_cache: bool,
}

/// What an import may take for granted where a rank or an axis depends on the inputs.
///
/// A program's ranks and axes are fixed, but a model's need not be. A Squeeze without axes, for
/// example, gives another rank when the batch happens to have one example.
#[derive(Clone, Copy)]
pub enum Assume<'a> {
    /// Nothing. The import then fails with an error that
    /// [awaits inputs](whaam_ir::Error::awaits_inputs).
    Nothing,
    /// That open lengths are no special cases, such as 1.
    TypicalLengths,
    /// Whatever these inputs show. The import's [`Guards`](crate::Guards) record what it relied on.
    Inputs(&'a [(&'a str, TensorView<'a>)]),
}

impl ImportSettings<'_> {
    /// The settings for running a standard model whose lengths are no special cases.
    pub const fn new(differentiate: Differentiate) -> Self {
        Self {
            differentiate,
            widens: false,
            ops: &[],
            seed: 0,
            assume: Assume::TypicalLengths,
            trains: false,
            ranks: 1,
            sum_over_shares: None,
            dialect: None,
            watched: &[],
            outputs_effects: false,
            appends_to_cache: false,
        }
    }

    /// The type that stands for `dtype` in the program.
    pub(crate) fn computes(&self, dtype: DType) -> DType {
        if self.widens && dtype.is_half() { DType::F32 } else { dtype }
    }
}
