//! The bf16 copies of f32 weights and feeds, which the libraries' calls read in their place.
//!
//! A copy mirrors a whole buffer, so it serves every view of that. Lowering only hands out these
//! views. The plan adds the kernels that fill them wherever they are out of date. A weight's copy
//! lasts from run to run, and the kernel that updates the weight writes both.

use whaam_compile::bind::{Storage, View};
use whaam_ir::DType;

use super::{Binder, elementwise};
use crate::plan::Rounding;

/// `view` in the bf16 copy of its buffer, if it is of a kind that gets one.
pub(super) fn view_of_copy(binder: &mut Binder<'_>, view: &View) -> Option<View> {
    let is_weight = *binder.storage(view) == Storage::State;
    let count = binder.buffer_bytes(view) / view.dtype.size();
    let is_whole_input = matches!(binder.storage(view), Storage::Feed | Storage::Constant(_))
        && view.count() >= count;
    if view.dtype != DType::F32 || !(is_weight || is_whole_input) {
        return None;
    }

    if !binder.device.roundings.contains_key(&view.buffer) {
        let source = View::row_major(view.buffer, DType::F32, &[count]);
        let copy = binder.allocate(DType::BF16, &[count], &[0]);
        let launch = elementwise::copy(binder.device.wide_loads, &source, &copy).finish();
        let is_kept = is_weight && binder.options.keep_rounded_weights;
        let rounding = Rounding { source: view.buffer, copy, launch, is_kept };
        binder.device.roundings.insert(view.buffer, rounding);
    }
    let buffer = binder.device.roundings[&view.buffer].copy.buffer;
    Some(View { buffer, dtype: DType::BF16, ..view.clone() })
}

/// The lasting copy of `target`, if that is all of a weight which has one.
pub(super) fn kept_copy(binder: &Binder<'_>, target: &View) -> Option<View> {
    let rounding = binder.device.roundings.get(&target.buffer)?;
    let is_whole = target.count() == rounding.copy.count();
    let copy = View { buffer: rounding.copy.buffer, dtype: DType::BF16, ..target.clone() };
    (rounding.is_kept && is_whole).then_some(copy)
}
