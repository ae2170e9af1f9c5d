//! Matrix products.

use whaam_ir::{Dim, Result, Val, broadcast_shapes, ensure};

use crate::node::Node;

pub(super) fn matmul<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    product(n.input_of_rank(0, 1)?, n.input_of_rank(1, 1)?)
}

/// Brings every NumPy rank and broadcast into the core's form.
fn product<'b>(left: Val<'b>, right: Val<'b>) -> Result<Val<'b>> {
    let a = if left.rank() == 1 { left.unsqueeze(0) } else { left };
    let b = if right.rank() == 1 { right.unsqueeze(1) } else { right };
    let (a_shape, b_shape) = (a.shape(), b.shape());
    let ((a_batch, a_matrix), (b_batch, b_matrix)) =
        (a_shape.split_at(a.rank() - 2), b_shape.split_at(b.rank() - 2));
    let batch = broadcast_shapes(a_batch, b_batch)?;
    // A right operand without a batch is shared, so that its gradient needs no sum afterwards.
    let b = match b_batch.iter().all(|&dim| dim == Dim::ONE) {
        true => b.reshape(b_matrix),
        false => b.broadcast(&[&batch, b_matrix].concat()),
    };
    let product = a.broadcast(&[&batch, a_matrix].concat()).matmul(b);
    let added =
        [(left.rank() == 1).then_some(batch.len()), (right.rank() == 1).then_some(batch.len() + 1)];
    Ok(product.squeeze(&added.into_iter().flatten().collect::<Vec<_>>()))
}

pub(super) fn gemm<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (a, b) = (n.input_of_rank(0, 1)?, n.input(1)?);
    let fits = b.rank() == 2 && (a.rank() == 2 || n.opset >= 29);
    ensure!(fits, Model, "expected matrices, found {} and {}", a.ty(), b.ty());
    let oriented =
        |x: Val<'b>, flag| n.flag(flag, false).map(|set| if set { x.transpose() } else { x });
    let scaled = |x: Val<'b>, factor: f64| if factor == 1.0 { x } else { x * factor };
    let product = product(oriented(a, "transA")?, oriented(b, "transB")?)?;
    let product = scaled(product, n.float("alpha", 1.0)?);
    Ok(match (n.optional(2), n.float("beta", 1.0)?) {
        (None, _) | (_, 0.0) => product,
        (Some(addend), beta) => product + scaled(addend, beta).broadcast(&product.shape()),
    })
}
