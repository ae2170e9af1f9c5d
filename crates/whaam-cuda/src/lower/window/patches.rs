//! Unfold, also known as im2col, which copies what each tap of a window reads into a tensor of
//! patches. Fold is its transpose, and adds the patches back up.
//!
//! For an image of `[..., positions...]`, the kernels take patches as `[..., taps..., positions...]`,
//! with one axis of taps for each spatial axis.

use whaam_compile::bind::{View, channels_last};
use whaam_ir::{DType, Result, Window};

use super::{Direction, Sum, Taps, channel_vectors, float_at, store_floats, thread_per_vector};
use crate::codegen::{Code, cuda};
use crate::lower::{Binder, emit, narrow};

/// Lowers the op Unfold. Taps in the padding read `fill`.
pub(crate) fn lower_unfold(binder: &mut Binder<'_>, window: &Window, fill: f64) -> Result<View> {
    let output = narrow::output_in(binder, 0, &channels_last(window.len() + 3));
    let patches = split_tap_axis(binder, &output, window);
    emit_unfold(binder, window, fill, &binder.input(0), &patches)?;
    Ok(output)
}

/// Lowers the op Fold.
pub(crate) fn lower_fold(binder: &mut Binder<'_>, window: &Window) -> Result<View> {
    let output = narrow::output_in(binder, 0, &channels_last(window.len() + 2));
    let patches = split_tap_axis(binder, &binder.input(0), window);
    emit_fold(binder, window, &patches, None, &output)?;
    Ok(output)
}

/// Turns patches with a single axis of taps, as the ops have them, into what the kernels take.
pub(super) fn split_tap_axis(binder: &mut Binder<'_>, patches: &View, window: &Window) -> View {
    let tap_axis = patches.rank() - window.len() - 1;
    let mut shape = patches.shape.clone();
    shape.splice(tap_axis..=tap_axis, window.iter().map(|axis| axis.size));
    binder.reshaped(patches, &shape)
}

/// Adds a kernel that fills `patches` from `image`.
pub(super) fn emit_unfold(
    binder: &mut Binder<'_>,
    window: &Window,
    fill: f64,
    image: &View,
    patches: &View,
) -> Result<()> {
    // One thread writes all taps of a position.
    let tap_axes = image.rank() - window.len()..image.rank();
    let mut other_axes = patches.order();
    other_axes.retain(|axis| !tap_axes.contains(axis));

    let vectors = channel_vectors(binder, window, patches, image);
    let mut code = Code::default();
    let position = thread_per_vector(&mut code, &patches.shape, &other_axes, vectors);
    let fill = code.pass_float(fill);
    let taps = Taps::new(window, Direction::ToInput, &image.shape)?;
    taps.for_each(&mut code, &position, &|code, tap| {
        let value = format!("{}.at[in_vector]", code.declare_vector(vectors, DType::F32));
        code.for_each_element(vectors, |code| cuda!(code, "{value} = {fill};"));
        cuda!(code, "if ({}) {{", tap.is_inside);
        code.for_each_element(vectors, |code| {
            cuda!(code, "{value} = {};", float_at(code, image, &tap.in_source));
        });
        code.append("}");

        let mut in_patches = position.clone();
        in_patches[tap_axes.clone()].clone_from_slice(&tap.in_window);
        store_floats(code, vectors, patches, &in_patches, &value);
    });
    emit(binder, "Unfold", code);
    Ok(())
}

/// Adds a kernel that sets each element of `image` to its `addend`, plus all that `patches` hold for
/// that element.
pub(super) fn emit_fold(
    binder: &mut Binder<'_>,
    window: &Window,
    patches: &View,
    addend: Option<&View>,
    image: &View,
) -> Result<()> {
    let leading_axes = image.rank() - window.len();
    let mut shape_without_taps = patches.shape.clone();
    shape_without_taps.drain(leading_axes..image.rank());

    let taps = Taps::new(window, Direction::ToOutput, &shape_without_taps)?;
    let vectors = channel_vectors(binder, window, image, patches);
    let sum = Sum { target: image, vectors, addend, bounds: None };
    let code = taps.sum_kernel(&sum, &|code, tap, total| {
        let (leading, spatial) = tap.in_source.split_at(leading_axes);
        format!(
            "{total} + {}",
            float_at(code, patches, &[leading, &tap.in_window, spatial].concat())
        )
    });
    emit(binder, "Fold", code);
    Ok(())
}
