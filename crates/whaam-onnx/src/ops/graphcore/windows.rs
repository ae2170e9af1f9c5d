//! Windows whose place is known only at run time, and updates of variables.

use whaam_ir::{Combine, DType, Dim, IndexKind, Op, Result, Shape, Span, Val, ensure};

use crate::import::node::{Node, axes, required};

operators! { n:
    "DynamicSlice" 1 Exact => dynamic_window(n)?;
    "DynamicUpdate" 1 Exact => dynamic_window(n)?;
    "DynamicAdd" 1 Exact => dynamic_window(n)?;
    "DynamicZero" 1 Exact => dynamic_window(n)?;
    "CopyVarUpdate" 1 Exact => copy_var_update(n)?;
}

/// The result is the variable's next value. Import makes it an update of the program's state.
fn copy_var_update<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    ensure!(n.scope.is_main(), Unsupported, "a variable cannot be updated inside a subgraph");
    let (variable, updater) = (n.input(0)?, n.input(1)?);
    let same_size = |axis| !variable.dim(axis).contradicts(updater.dim(axis));
    let fits = variable.dtype() == updater.dtype()
        && variable.rank() == updater.rank()
        && (0..variable.rank()).all(same_size);
    ensure!(fits, Model, "expected an updater of {}, found {}", variable.ty(), updater.ty());
    Ok(updater.reshape(&variable.shape()))
}

fn dynamic_window<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, index, overlaps) = (n.input(0)?, n.input(1)?, !n.flag("noOverlap", false)?);
    let axes = axes(&required(n.ints("axes")?, "axes")?, x.rank())?;
    let sizes: Shape = required(n.ints("sizes")?, "sizes")?.into_iter().map(Dim::from).collect();
    let count = Dim::from(axes.len());
    let fits = !axes.is_empty()
        && sizes.len() == axes.len()
        && !whaam_ir::element_count(&index.shape()).contradicts(count);
    ensure!(
        fits,
        Model,
        "expected one size and one start for each of the axes {axes:?}, found {sizes:?} and {}",
        index.ty()
    );
    let starts = index.reshape(&[count]).cast(DType::I64);
    let checked = |(at, &axis): (usize, &usize)| {
        starts
            .slice(Span::new(0, at, 1))
            .apply(Op::CheckIndex { len: x.dim(axis), kind: IndexKind::Start })
    };
    let starts = n.b.concat(&axes.iter().enumerate().map(checked).collect::<Vec<_>>(), 0);
    let mut window = x.ty();
    axes.iter().zip(&sizes).for_each(|(&axis, &size)| window.shape[axis] = size);
    let update = || {
        let given = n.input(2)?;
        // A window of one leading position may come without that axis.
        let given = if given.rank() + 1 == x.rank() { given.unsqueeze(0) } else { given };
        let fits = given.rank() == x.rank()
            && (0..x.rank()).all(|axis| !given.dim(axis).contradicts(window.shape[axis]));
        ensure!(fits, Model, "expected an update of {window}, found {}", given.ty());
        Ok(given.reshape(&window.shape))
    };
    let (update, combine, overlaps) = match n.op_type() {
        "DynamicSlice" => {
            let shape = n.optional(2).map_or(window.shape.clone(), Val::shape);
            return Ok(n.b.op(Op::DynamicSlice { axes, sizes }, &[x, starts]).reshape(&shape));
        }
        "DynamicUpdate" => (update()?, Combine::Replace, overlaps),
        "DynamicAdd" => (update()?, Combine::Add, true),
        _ => (n.b.full(&window, 0.0), Combine::Replace, true),
    };
    Ok(n.b.op(Op::DynamicUpdate { axes, combine, overlaps }, &[x, starts, update]))
}
