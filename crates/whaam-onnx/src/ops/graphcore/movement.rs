//! Graphcore's ops that reshape, slice or gather a tensor, and Init, which makes one.
//!
//! Reshape and Slice are the first opset's, which have their shapes in attributes.
//!
//! `as_standard(n, 11)` lowers a node as the op of the same name in ONNX's opset 11.

use whaam_ir::{DType, Dim, Result, Span, Val, bail, ensure};

use crate::import::node::{Node, axes, checked_indices};
use crate::ops::as_standard;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "Reshape" 1 Exact => as_standard(n, 1)?;
    "Slice" 1 Exact => as_standard(n, 1)?;
    "DepthToSpace" 1 Exact => as_standard(n, 11)?;
    "Reverse" 1 Exact => reverse(n)?;
    "Subsample" 1 Exact => subsample(n)?;
    "Init" 1 None => init(n)?;
    "GroupedGather" 1 Exact => grouped_gather(n)?;
}

fn reverse<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let mut x = n.input(0)?;
    for axis in axes(&n.required_ints("dimensions")?, x.rank())? {
        x = x.flip(axis);
    }
    Ok(x)
}

/// Keeps every nth position of each leading axis, starting with the first.
fn subsample<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    /// Longer than any axis, and small enough that arithmetic on lengths cannot overflow.
    const STRIDE_LIMIT: i64 = 1 << 48;

    let mut x = n.input(0)?;
    let strides = n.required_ints("strides")?;
    let fits = strides.len() <= x.rank()
        && strides.iter().all(|stride| (1..STRIDE_LIMIT).contains(stride));
    ensure!(
        fits,
        Model,
        "expected a stride above 0 for each axis of {}, found {strides:?}",
        x.ty()
    );
    for (axis, step) in strides.into_iter().enumerate() {
        x = x.slice(Span { axis, start: Dim::ZERO, len: x.dim(axis).ceil_div(step), step });
    }
    Ok(x)
}

/// A tensor of zeros. The op may also ask for one that is not initialised, for which zeros do as well.
fn init<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    n.ignore(&["tensor_type", "init_type", "batch_axis"]);
    let dtype = popart_dtype(n.required_int("data_type")?)?;
    let shape = n.required_ints("shape")?;
    ensure!(shape.iter().all(|&len| len >= 0), Model, "the shape {shape:?} has a negative length");
    let shape: Vec<_> = shape.into_iter().map(Dim::from).collect();
    Ok(n.b.filled(dtype, &shape, 0.0))
}

/// The type with this code in PopART's `DataType`, whose codes are not ONNX's.
fn popart_dtype(code: i64) -> Result<DType> {
    Ok(match code {
        0 => DType::U8,
        1 => DType::I8,
        // 2 and 3 are the IPU's 8-bit floats.
        4 => DType::U16,
        5 => DType::I16,
        6 => DType::I32,
        7 => DType::I64,
        8 => DType::U32,
        9 => DType::U64,
        10 => DType::Bool,
        11 => DType::F32,
        12 => DType::F16,
        13 => DType::BF16,
        14 => DType::F64,
        _ => bail!(Unsupported, "the data_type {code} is not supported"),
    })
}

/// A batch of gathers. The first axis of both inputs counts the groups, and each group of indices
/// reads its own group of the data. With one group there is no such axis, and it is a plain Gather.
fn grouped_gather<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let data = n.input(0)?;
    // Despite its name, the attribute is the number of groups.
    let groups = Dim::from(n.count("group_size", Some(1))?);
    let axis = n.axis(0, data.rank())?;
    let indices = checked_indices(n.integers(1)?, data.dim(axis));
    if groups == Dim::ONE {
        return Ok(data.gather(axis, indices));
    }
    let fits = axis > 0 && !data.dim(0).contradicts(groups) && !indices.dim(0).contradicts(groups);
    ensure!(
        fits,
        Model,
        "expected {groups} groups on the first axis of both inputs, and another axis"
    );

    // With the indexed axis right after the groups', a group and an index together name one row.
    let shape = indices.shape();
    let flat = data.move_axis(axis, 1).indexed_by(&[n.b.positions(&shape, 0), indices], &shape);
    let mut gathered = flat.rows.gather(0, flat.indices);
    // The axes that stood between those two now follow the indices' axes, and go back before them.
    for between in 1..axis {
        gathered = gathered.move_axis(shape.len() + between - 1, between);
    }
    Ok(gathered)
}
