//! Reductions across replicas. Outside PopART's sessions, those are the ranks that train together.

use whaam_ir::{DType, Dim, Group, Op, Reduction, Result, Val, bail, ensure};

use crate::import::node::Node;

operators! { n:
    "ReplicatedAllReduce" 1 Exact Wide => all_reduce(n, n.input(0)?, group(n)?)?;
    "ReplicatedReduceScatter" 1 Exact Wide => reduce_scatter(n)?;
}

const OPERATOR: &str = "__collectiveOperator";

fn group(n: &Node<'_, '_>) -> Result<Group> {
    let replicas = n.scope.context.settings.ranks as i64;
    let (size, stride) = match (
        n.ints("__collectiveCommGroup")?.as_deref(),
        n.ints("__collectiveReplicaGrouping")?.as_deref(),
    ) {
        _ if replicas == 1 => (1, 1),
        (_, Some(&[_, stride, size])) => (size, stride),
        (None | Some([0, _]), None) => (replicas, 1),
        (Some(&[1, size]), None) => (size, 1),
        (Some(&[2, size @ (1..)]), None) => (size, replicas / size),
        (Some([3, _]), None) => (1, 1),
        (own, other) => {
            bail!(Model, "{:?} describes no group of replicas", own.or(other).unwrap_or_default())
        }
    };
    let fits = size > 0 && stride > 0 && replicas % size.saturating_mul(stride) == 0;
    ensure!(
        fits,
        Model,
        "groups of {size} at a stride of {stride} do not divide {replicas} replicas"
    );

    Ok(Group { size: size as usize, stride: stride as usize })
}

fn all_reduce<'b>(n: &Node<'_, 'b>, x: Val<'b>, group: Group) -> Result<Val<'b>> {
    let all = |x: Val<'b>, reduction| {
        let stacked = if group.size == 1 { x.unsqueeze(0) } else { x.apply(Op::AllGather(group)) };
        stacked.reduce(reduction, &[0]).squeeze(&[0])
    };
    let truth = |reduction| all(x.cast(DType::Bool).cast(DType::I64), reduction).cast(x.dtype());
    Ok(match n.int(OPERATOR, 0)? {
        0 => all(x, Reduction::Sum),
        1 => all(x, Reduction::Sum) / Dim::from(group.size),
        2 => all(x, Reduction::Product),
        3 => all(x, Reduction::Min),
        4 => all(x, Reduction::Max),
        5 => truth(Reduction::Min),
        6 => truth(Reduction::Max),
        7 => all(x * x, Reduction::Sum),
        8 => x,
        code => bail!(Model, "there is no collective operator {code}"),
    })
}

/// Each replica gets its share of the flattened result, which is padded with zeros.
fn reduce_scatter<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let group = group(n)?;
    let (whole, size) = (all_reduce(n, n.input(0)?, group)?.ravel(), Dim::from(group.size));
    if group.size == 1 {
        return Ok(whole);
    }
    let share = whole.dim(0).ceil_div(group.size as i64);
    let position = n.b.iota(size).apply(Op::ReduceScatter(group)) / size;
    let padded = whole.pad(0, [Dim::ZERO, share * size - whole.dim(0)], 0.0);
    Ok(padded.reshape(&[size, share]).gather(0, position))
}
