//! Branches and loops, which run the graphs in their regions.

use whaam_ir::{Dim, Graph, Region, Result, Tensor, TensorType};

use crate::run;

/// [`Op::If`](whaam_ir::Op::If): the inputs are the condition and then the captures.
pub(super) fn branch(regions: &[Region], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let holds = inputs[0].integers()[0] != 0;
    let taken = if holds { &regions[0] } else { &regions[1] };
    run(taken, &inputs[1..])
}

/// [`Op::Loop`](whaam_ir::Op::Loop): the first `carried` inputs and outputs are the loop's state.
/// The other inputs are captures, and the other outputs get one layer from each iteration.
pub(super) fn repeat(
    body: &Graph,
    count: Dim,
    carried: usize,
    inputs: &[Tensor],
    output_types: &[TensorType],
) -> Result<Vec<Tensor>> {
    let count = count.bound()?.max(0) as usize;
    let mut state = inputs[..carried].to_vec();
    let captures = &inputs[carried..];
    let mut stacks = Vec::new();
    for ty in &output_types[carried..] {
        stacks.push(Tensor::zeros(ty.dtype, &ty.sizes()?)?);
    }

    for iteration in 0..count {
        let counter = Tensor::new(&[iteration as i64], &[])?;
        state = run(body, &[&[counter], &state[..], captures].concat())?;
        let layers = state.split_off(carried);
        for (stack, layer) in stacks.iter_mut().zip(layers) {
            let size = layer.bytes().len();
            stack.bytes_mut()?[iteration * size..][..size].copy_from_slice(layer.bytes());
        }
    }

    state.append(&mut stacks);
    Ok(state)
}
