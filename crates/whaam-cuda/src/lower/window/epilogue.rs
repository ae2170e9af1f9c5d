//! Lets the kernel of a convolution take over the activation that follows it, which saves a pass over
//! the result. cuDNN can add a residual and apply Relu. A depthwise kernel can apply Relu or a clamp.

use whaam_compile::KernelInfo;
use whaam_compile::bind::{View, group_name};
use whaam_ir::{Activation, DType, Result};

use super::library;
use crate::lower::Binder;
use crate::lower::epilogue::ActivatedSum;
use crate::plan::Work;

/// If the latest kernel is a convolution that can do the current node's work as well, makes it do so
/// and returns the node's result.
pub(crate) fn absorb(binder: &mut Binder<'_>) -> Result<Option<View>> {
    let node = binder.node;
    let Some(epilogue) = ActivatedSum::of(node) else { return Ok(None) };
    if !binder.options.fuse_epilogues {
        return Ok(None);
    }
    let replacement = match binder.extend_last_kernel(None).kernel {
        Work::Convolution(_) => in_library(binder, &epilogue)?,
        Work::Launch(_) => in_depthwise_kernel(binder, &epilogue)?,
        _ => None,
    };
    let Some(Replacement { work, result }) = replacement else { return Ok(None) };

    let name = match node.regions.first() {
        Some(group) => group_name(group),
        None => node.op.name().to_string(),
    };
    let kernel = binder.extend_last_kernel(None);
    kernel.kernel = work;
    kernel.info.name += &format!("+{name}");
    kernel.info.absorb(KernelInfo::new("", node));
    Ok(Some(result))
}

/// A kernel that does the work of the latest one and of the current node.
struct Replacement {
    work: Work,
    result: View,
}

/// Whether the input at `position` is all of `result`, and nothing else will read that.
fn is_sole_use_of(binder: &Binder<'_>, position: usize, result: &View) -> bool {
    binder.input(position).coincides(result) && binder.is_last_reader(position)
}

fn output_type(binder: &Binder<'_>) -> DType {
    binder.graph.ty(binder.node.outputs[0]).dtype
}

fn in_library(binder: &mut Binder<'_>, epilogue: &ActivatedSum) -> Result<Option<Replacement>> {
    let Work::Convolution(call) = &binder.extend_last_kernel(None).kernel else { return Ok(None) };
    let call = call.clone();
    let result = call.result().clone();
    let (convolved, others): (Vec<usize>, Vec<usize>) =
        epilogue.terms.iter().partition(|&&term| is_sole_use_of(binder, term, &result));
    // A value of f32 may be stored in bf16, but not the other way round.
    let has_its_type = result.dtype.size() <= output_type(binder).size();
    if epilogue.activation != Activation::Relu || convolved.len() != 1 || !has_its_type {
        return Ok(None);
    }

    let residual = others.first().map(|&term| binder.input(term).broadcast(&result.shape));
    let Some(call) = library::with_relu(binder, &call, residual)? else { return Ok(None) };
    Ok(Some(Replacement { work: Work::Convolution(Box::new(call)), result }))
}

fn in_depthwise_kernel(
    binder: &mut Binder<'_>,
    epilogue: &ActivatedSum,
) -> Result<Option<Replacement>> {
    let Some(mut layer) = binder.device.last_depthwise.take() else { return Ok(None) };
    let bounds = match epilogue.activation {
        Activation::Relu => 0.0..=f64::INFINITY,
        Activation::Clamp(low, high) => low.0..=high.0,
        _ => return Ok(None),
    };
    let &[term] = &epilogue.terms[..] else { return Ok(None) };
    if !is_sole_use_of(binder, term, &layer.target) {
        return Ok(None);
    }
    // Another kernel may have come after it, and even have changed its result in place.
    if binder.extend_last_kernel(None).kernel.accesses() != layer.kernel()?.finish().accesses {
        return Ok(None);
    }

    layer.bounds = Some(bounds);
    layer.target = binder.allocate(output_type(binder), &layer.target.shape, &layer.target.order());
    Ok(Some(Replacement { work: Work::Launch(layer.kernel()?.finish()), result: layer.target }))
}
