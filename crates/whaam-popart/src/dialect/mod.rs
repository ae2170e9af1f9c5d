//! PopART's dialect of ONNX, as rewrites of single nodes into standard ONNX.
//!
//! PopART departs from the standard in a few ops, and programs that were written for it rely on that.
//! For example, a ReduceSum with `axes=[]` reduces nothing in PopART and everything in ONNX. The
//! importer hands each node to [`PopartDialect`], which changes its attributes or inputs until the
//! standard op computes PopART's result. So the standard ops know nothing of PopART.
//!
//! The ops of the domain `ai.graphcore` are not here but in `whaam-onnx`, since any session loads them.

mod mixed_types;
mod scan;

use whaam_ir::{DType, Result, Shape, Val};
use whaam_onnx::{Attribute, Dialect, DialectNode};

/// How a session of PopART's interface reads a model.
pub(crate) struct PopartDialect {
    /// Whether the session trains, which switches Dropout on.
    pub trains: bool,
    /// Whether GroupNormalization deals channels out to its groups in turn.
    pub strides_groups: bool,
}

impl Dialect for PopartDialect {
    fn lower<'b>(&self, mut node: DialectNode<'_, 'b>) -> Result<Vec<Val<'b>>> {
        if mixed_types::is_accepted_by(node.op_type()) {
            return mixed_types::lower(node);
        }
        match (node.domain(), node.op_type()) {
            ("", "Scan") if node.opset() >= 9 => return scan::lower(node),
            ("", "ConvTranspose") => swap_odd_pad(&mut node)?,
            ("", "Dropout") => self.switch_dropout(&mut node)?,
            ("", "Resize") if node.opset() < 11 => round_down(&mut node)?,
            ("", "Resize") => check_scales_against_sizes(&mut node),
            ("", "Upsample") => round_down(&mut node)?,
            ("", "Scatter" | "ScatterElements" | "ScatterND") => crop_updates(&mut node),
            ("", op_type) if op_type.starts_with("Reduce") => keep_empty_axes(&mut node)?,
            ("ai.graphcore", "GroupNormalization") if self.strides_groups => {
                node.set_attribute("__strided_groups", Attribute::Int(1));
            }
            _ => {}
        }
        node.lower()
    }
}

impl PopartDialect {
    /// In PopART the kind of session decides whether Dropout is on, and the mask is always boolean.
    /// Opset 12 says the same with its input `training_mode`.
    fn switch_dropout(&self, node: &mut DialectNode<'_, '_>) -> Result<()> {
        const TRAINING_MODE: usize = 2;

        let is_on = self.trains && !node.flag("is_test")?;
        if node.input(TRAINING_MODE).is_none() {
            node.set_input(TRAINING_MODE, node.builder().scalar(DType::Bool, is_on.into()));
        }
        node.set_opset(node.opset().max(12));
        Ok(())
    }
}

/// Where a ConvTranspose derives its pads from the shape of its output, an odd total leaves one pad
/// over. PopART follows an early text of the standard, which put it on the other side.
fn swap_odd_pad(node: &mut DialectNode<'_, '_>) -> Result<()> {
    const MODES: [&str; 4] = ["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"];

    let mode = node.string("auto_pad")?.unwrap_or_else(|| "NOTSET".into());
    let derives_pads = mode.starts_with("SAME") || node.has_attribute("output_shape");
    // An unknown mode stays, so that the standard op refuses it.
    let is_known = MODES.iter().any(|known| known.eq_ignore_ascii_case(&mode));
    if derives_pads && is_known {
        // With an `output_shape`, the other modes choose the same side as SAME_LOWER.
        let swapped = if mode == "SAME_UPPER" { "SAME_LOWER" } else { "SAME_UPPER" };
        node.set_attribute("auto_pad", Attribute::Text(swapped.into()));
    }
    Ok(())
}

/// Before opset 11 the standard does not say how the nearest pixel is found. PopART rounds down like
/// PyTorch, and has a `nearest_mode` of that name, which the importer reads in any file.
fn round_down(node: &mut DialectNode<'_, '_>) -> Result<()> {
    if node.string("nearest_mode")?.unwrap_or_default().is_empty() {
        node.set_attribute("nearest_mode", Attribute::Text("pytorch".into()));
    }
    Ok(())
}

/// PopART refuses a Resize that has both scales and sizes, where the standard op follows the sizes. Here
/// it fails only if the two disagree.
fn check_scales_against_sizes(node: &mut DialectNode<'_, '_>) {
    const SCALES: usize = 2;
    const SIZES: usize = 3;

    let Some(x) = node.input(0) else { return };
    let for_each_axis =
        |position| node.input(position).filter(|input| input.shape()[..] == [x.rank().into()]);
    if let Some(scales) = for_each_axis(SCALES)
        && let Some(sizes) = for_each_axis(SIZES)
    {
        let b = node.builder();
        let lens: Vec<_> = x.shape().iter().map(|&len| b.dim_value(len).unsqueeze(0)).collect();
        let scaled = b.concat(&lens, 0).cast(DType::F64) * scales.cast(DType::F64);
        let agree = (scaled - sizes.cast(DType::F64)).abs().less(1.0);
        node.set_input(0, x.provided(agree, "the scales and the sizes disagree; give only one"));
    }
}

/// Like PyTorch, PopART lets a scatter have more updates than indices, and uses the leading ones.
fn crop_updates(node: &mut DialectNode<'_, '_>) {
    const UPDATES: usize = 2;

    // Inputs that do not fit each other stay as they are, so that the standard op reports them.
    if let Some(mut updates) = node.input(UPDATES)
        && let Some(shape) = shape_of_updates(node)
        && updates.rank() == shape.len()
    {
        for (axis, len) in shape.into_iter().enumerate() {
            updates = updates.narrow(axis, 0, len);
        }
        node.set_input(UPDATES, updates);
    }
}

/// The shape that the standard demands of a scatter's updates, if the indices fit the data.
fn shape_of_updates(node: &DialectNode<'_, '_>) -> Option<Shape> {
    let data = node.input(0)?;
    let mut shape = node.input(1)?.shape();
    if node.op_type() != "ScatterND" {
        return (shape.len() == data.rank()).then_some(shape);
    }
    // The last axis of the indices holds tuples, each of which names a slice of the data.
    let indexed_axes = shape.pop()?.size()?;
    shape.extend(data.shape().get(indexed_axes..)?);
    Some(shape)
}

/// In PopART a reduction over an empty list of axes reduces nothing. The standard reduces all axes,
/// unless `noop_with_empty_axes` is set.
fn keep_empty_axes(node: &mut DialectNode<'_, '_>) -> Result<()> {
    let lists_no_axes = node.ints("axes")?.is_some_and(|axes| axes.is_empty());
    if lists_no_axes && !node.has_attribute("noop_with_empty_axes") {
        node.set_attribute("noop_with_empty_axes", Attribute::Int(1));
    }
    Ok(())
}
