//! Convolutions and pools.

use whaam_ir::{
    Composite, Dim, Op, Result, Shape, TensorType, Val, Window, WindowAxis, ensure, error,
};

use crate::node::{Node, required};

/// The largest size, stride, dilation or pad of a window.
const LARGEST_SETTING: i64 = 1 << 20;

fn per_axis(n: &Node<'_, '_>, name: &'static str, count: usize, smallest: i64) -> Result<Vec<i64>> {
    let values = n.ints(name)?.unwrap_or_else(|| vec![smallest; count]);
    let fits = values.len() == count
        && values.iter().all(|value| (smallest..=LARGEST_SETTING).contains(value));
    ensure!(
        fits,
        Model,
        "'{name}' needs {count} numbers from {smallest} to {LARGEST_SETTING}, found {values:?}"
    );
    Ok(values)
}

fn window(n: &Node<'_, '_>, x: Val<'_>, sizes: &[i64]) -> Result<Window> {
    let rank = x.rank() - 2;
    let (strides, dilations) =
        (per_axis(n, "strides", rank, 1)?, per_axis(n, "dilations", rank, 1)?);
    let pads = per_axis(n, "pads", 2 * rank, 0)?;
    let mode = n.choice("auto_pad", &["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])?;
    let axis = |at: usize| {
        let [size, stride, dilation] =
            [sizes[at], strides[at], dilations[at]].map(|value| value as usize);
        let axis =
            WindowAxis { size, stride, dilation, pads: (pads[at].into(), pads[rank + at].into()) };
        let len = x.dim(2 + at);
        let total =
            ((len.ceil_div(strides[at]) - 1) * stride + axis.extent() - len).maximum(Dim::ZERO);
        let half = total.floor_div(2.into());
        let pads = match mode {
            "VALID" => (Dim::ZERO, Dim::ZERO),
            "SAME_UPPER" => (half, total - half),
            "SAME_LOWER" => (total - half, half),
            _ => axis.pads,
        };
        WindowAxis { pads, ..axis }
    };
    Ok((0..rank).map(axis).collect())
}

pub(super) fn conv<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, w) = (n.input_of_rank(0, 3)?, n.input(1)?);
    ensure!(
        w.rank() == x.rank(),
        Model,
        "the weight {} does not fit an input of {}",
        w.ty(),
        x.ty()
    );
    let sizes: Option<Vec<_>> = w.shape()[2..].iter().map(|dim| dim.known()).collect();
    let stated = n.ints("kernel_shape")?;
    let sizes = sizes.or(stated.clone()).filter(|sizes| sizes.len() == x.rank() - 2);
    let sizes = sizes.ok_or_else(|| error!(Unsupported, "the kernel must have a fixed size"))?;
    ensure!(
        stated.is_none_or(|stated| stated == sizes),
        Model,
        "kernel_shape differs from the weight {}",
        w.ty()
    );
    let groups = usize::try_from(n.int("group", 1)?).unwrap_or(0);
    let y = n.b.op(Op::Conv { window: window(n, x, &sizes)?, groups }, &[x, w]);
    let per_channel = [vec![w.dim(0)], vec![Dim::ONE; sizes.len()]].concat();
    Ok(n.optional(2).map_or(y, |bias| y + bias.reshape(&per_channel)))
}

/// A pool's window with the pads that the file states, and with those that `ceil_mode` adds.
fn pool_windows(n: &Node<'_, '_>, x: Val<'_>) -> Result<(Window, Window)> {
    required(n.ints("kernel_shape")?, "kernel_shape")?;
    let stated = window(n, x, &per_axis(n, "kernel_shape", x.rank() - 2, 1)?)?;
    let mut extended = stated.clone();
    if n.flag("ceil_mode", false)? {
        for (axis, &len) in extended.iter_mut().zip(&x.shape()[2..]) {
            let (reach, stride) = (len + axis.pads.0, axis.stride as i64);
            // A window may overhang the end, but must not start in the padding there.
            let last = (reach + axis.pads.1 - axis.extent())
                .ceil_div(stride)
                .minimum(reach.ceil_div(stride) - 1);
            axis.pads.1 = last * stride + axis.extent() - reach;
        }
    }
    Ok((stated, extended))
}

pub(super) fn max_pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It concerns only the indices, which are refused as an output.
    n.int("storage_order", 0)?;
    let x = n.input_of_rank(0, 3)?;
    let pool = Composite::MaxPool(pool_windows(n, x)?.1);
    Ok(if x.dtype().is_float() {
        x.apply(pool)
    } else {
        x.cast(whaam_ir::DType::F32).apply(pool).cast(x.dtype())
    })
}

/// A depthwise convolution with ones, divided by how many elements each window covers.
pub(super) fn average_pool<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let x = n.input_of_rank(0, 3)?;
    let channels = x
        .dim(1)
        .size()
        .ok_or_else(|| error!(Unsupported, "the number of channels must be fixed"))?;
    let (stated, extended) = pool_windows(n, x)?;
    let ones = |leading: usize, rest: Shape| {
        n.b.full(&TensorType::new(x.dtype(), [vec![leading.into(), Dim::ONE], rest].concat()), 1.0)
    };
    let sum = |x: Val<'b>, window: Window, groups: usize| {
        let filter = ones(groups, window.iter().map(|axis| axis.size.into()).collect());
        n.b.op(Op::Conv { window, groups }, &[x, filter])
    };
    let (mut counted, mut counting) = (x.shape()[2..].to_vec(), extended.clone());
    if n.flag("count_include_pad", false)? {
        for ((len, axis), stated) in counted.iter_mut().zip(&mut counting).zip(stated) {
            *len = *len + stated.pads.0 + stated.pads.1;
            axis.pads = (Dim::ZERO, axis.pads.1 - stated.pads.1);
        }
    }
    Ok(sum(x, extended, channels) / sum(ones(1, counted), counting, 1))
}
