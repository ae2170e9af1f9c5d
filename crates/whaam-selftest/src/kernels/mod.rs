//! Small graphs that between them reach every kernel of a back end. Each runs on the device, and its
//! results are compared with the reference interpreter's.
//!
//! Their sizes are odd on purpose. They leave remainders after every vector width and tile, and some
//! are large enough to be split among threads. A family is a function that adds cases, and its name
//! is what `whaam selftest` prints. To add one, write the function and list it below.

mod attention;
mod elementwise;
mod groups;
mod indexing;
mod matmuls;
mod rare;
mod reductions;
mod windows;

use whaam_ir::{Builder, Graph, Tensor, Val};

use crate::graph_of;

/// Graphs, each with its inputs.
#[derive(Default)]
pub struct Cases(pub Vec<(Graph, Vec<Tensor>)>);

impl Cases {
    /// Adds the graph of `formula`, which gets one value for each of the `inputs`.
    fn add<const N: usize>(
        &mut self,
        inputs: &[Tensor],
        formula: impl for<'b> Fn(&'b Builder, [Val<'b>; N]) -> Vec<Val<'b>>,
    ) {
        let graph = graph_of(inputs, |builder, values| {
            formula(builder, values.try_into().expect("the formula names each input"))
        });
        self.0.push((graph, inputs.into()));
    }
}

/// The cases of related kernels.
pub struct Family {
    name: &'static str,
    add_cases: fn(&mut Cases),
}

impl Family {
    /// What it covers, in words.
    pub fn name(&self) -> String {
        self.name.replace('_', " ")
    }

    /// Builds its cases.
    pub fn cases(&self) -> Cases {
        let mut cases = Cases::default();
        (self.add_cases)(&mut cases);
        cases
    }
}

macro_rules! families {
    ($($module:ident::$name:ident,)*) => {
        &[$(Family { name: stringify!($name), add_cases: $module::$name }),*]
    };
}

/// What every back end has kernels for.
pub const TUNED: &[Family] = families![
    elementwise::unary_functions_on_ordinary_and_extreme_values,
    elementwise::transcendental_functions_keep_their_relative_accuracy,
    elementwise::binary_functions_with_broadcasts_and_transposes,
    elementwise::integers_truth_values_and_casts_in_one_group,
    elementwise::adam,
    elementwise::adam_on_some_rows_of_a_table,
    indexing::gathers_scatters_and_windows,
    matmuls::matrix_products_in_every_layout,
    matmuls::quantised_matmuls_and_their_gradients,
    attention::attention_under_every_kind_of_mask,
    attention::rotary_embedding_and_its_transpose,
    matmuls::lstm_and_its_gradient,
    matmuls::gru_and_its_gradient,
    reductions::reductions_over_any_axes,
    reductions::softmax_and_cross_entropy,
    reductions::layer_norm_and_its_gradient,
    reductions::groups_with_row_reductions,
    groups::vectors_in_aligned_and_shifted_views,
    groups::norms_with_residuals_and_sums,
    groups::sums_beside_their_terms,
    windows::convolutions_and_their_gradients,
    windows::max_pools_with_ties_and_nans,
];

/// What a back end may leave to the reference.
pub const RARE: &[Family] = families![
    rare::other_functions_in_both_precisions,
    rare::integer_functions_and_random_bits,
    rare::casts_of_extreme_values,
    rare::running_sums_and_scatters_that_reduce,
    rare::patches_and_their_transpose,
    windows::convolutions_of_volumes,
];

/// What a back end that computes in bf16 has other kernels for. These must be continuous functions,
/// since their results are compared with exact ones.
pub(crate) const BF16: &[Family] = families![
    attention::attention_in_bf16,
    groups::layers_in_bf16,
    matmuls::quantised_matmuls_in_bf16,
    matmuls::recurrent_layers_in_bf16,
    windows::convolutions_in_bf16,
];
