//! Branches and loops.

use whaam_ir::{Graph, Region, Result, Tensor, TensorType};

use crate::run;

pub(crate) fn branch(regions: &[Region], inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let holds = inputs[0].integers()[0] != 0;
    run(&regions[usize::from(!holds)], &inputs[1..])
}

pub(crate) fn repeat(
    body: &Graph,
    count: usize,
    carried: usize,
    inputs: &[Tensor],
    outputs: &[TensorType],
) -> Result<Vec<Tensor>> {
    let (mut state, captures) = (inputs[..carried].to_vec(), &inputs[carried..]);
    let stacks = outputs[carried..].iter().map(|ty| Tensor::zeros(ty.dtype, &ty.sizes()?));
    let mut stacks = stacks.collect::<Result<Vec<_>>>()?;
    for iteration in 0..count {
        let counter = Tensor::new(&[iteration as i64], &[])?;
        state = run(body, &[&[counter], &state[..], captures].concat())?;
        for (stack, layer) in stacks.iter_mut().zip(state.split_off(carried)) {
            let layer = layer.bytes();
            stack.bytes_mut()?[iteration * layer.len()..][..layer.len()].copy_from_slice(layer);
        }
    }
    Ok([state, stacks].concat())
}
