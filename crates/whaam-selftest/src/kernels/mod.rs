//! Graphs that reach every kernel, on odd shapes.

mod elementwise;
mod indexing;
mod products;
mod rare;
mod reductions;
mod windows;

use whaam_ir::{Builder, Graph, Tensor, Val};

use crate::graph_of;

/// Graphs, each with its inputs.
#[derive(Default)]
pub struct Cases(pub Vec<(Graph, Vec<Tensor>)>);

impl Cases {
    fn add(
        &mut self,
        inputs: &[Tensor],
        function: impl for<'b> Fn(&'b Builder, &[Val<'b>]) -> Vec<Val<'b>>,
    ) {
        self.0.push((graph_of(inputs, function), inputs.into()));
    }
}

/// The cases of related kernels.
pub struct Family {
    name: &'static str,
    fill: fn(&mut Cases),
}

impl Family {
    /// What it covers, in words.
    pub fn name(&self) -> String {
        self.name.replace('_', " ")
    }

    /// Builds its cases.
    pub fn cases(&self) -> Cases {
        let mut cases = Cases::default();
        (self.fill)(&mut cases);
        cases
    }
}

macro_rules! families {
    ($($module:ident::$name:ident,)*) => {
        &[$(Family { name: stringify!($name), fill: $module::$name }),*]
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
    products::matrix_products_in_every_layout,
    products::attention_under_every_kind_of_mask,
    products::lstm_and_its_gradient,
    products::gru_and_its_gradient,
    reductions::reductions_over_any_axes,
    reductions::softmax_and_cross_entropy,
    reductions::layer_norm_and_its_gradient,
    reductions::groups_with_row_reductions,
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
];
