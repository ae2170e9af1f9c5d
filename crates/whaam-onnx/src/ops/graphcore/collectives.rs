//! Graphcore's reductions across replicas.
//!
//! The replicas are the ranks that train together, or in a session of PopART's interface the copies of
//! the model within one program. Every reduction is an AllGather followed by a local reduction, so all
//! replicas combine the values in the same order and get the same bits.

use whaam_ir::{DType, Dim, Group, Op, Reduction, Result, Val, bail, ensure};

use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "ReplicatedAllReduce" 1 Exact Wide => all_reduce(n, n.input(0)?, replica_group(n)?)?;
    "ReplicatedReduceScatter" 1 Exact Wide => reduce_scatter(n)?;
}

/// The codes of PopART's `CommGroupType`.
mod group_type {
    pub const ALL: i64 = 0;
    pub const CONSECUTIVE: i64 = 1;
    /// Evenly spaced replicas, such as 0 and 2, and 1 and 3.
    pub const ORTHOGONAL: i64 = 2;
    pub const UNGROUPED: i64 = 3;
}

/// The codes of PopART's `CollectiveOperator`.
mod operator {
    pub const ADD: i64 = 0;
    pub const MEAN: i64 = 1;
    pub const MUL: i64 = 2;
    pub const MIN: i64 = 3;
    pub const MAX: i64 = 4;
    pub const LOGICAL_AND: i64 = 5;
    pub const LOGICAL_OR: i64 = 6;
    pub const SQUARE_ADD: i64 = 7;
    pub const LOCAL: i64 = 8;
}

/// Which replicas reduce together. PopART has two annotations for it: the older is
/// `[type, group size]`, and the newer is `[replicas, stride, group size]`.
fn replica_group(n: &Node<'_, '_>) -> Result<Group> {
    let replicas = n.scope.context.settings.ranks as i64;
    let older = n.ints("__collectiveCommGroup")?;
    let newer = n.ints("__collectiveReplicaGrouping")?;
    // A model that was made for several replicas also runs alone.
    if replicas == 1 {
        return checked_group(1, 1, replicas);
    }
    match (older.as_deref(), newer.as_deref()) {
        (_, Some(&[_, stride, size])) => checked_group(size, stride, replicas),
        (None | Some(&[group_type::ALL, _]), None) => checked_group(replicas, 1, replicas),
        (Some(&[group_type::CONSECUTIVE, size]), None) => checked_group(size, 1, replicas),
        (Some(&[group_type::ORTHOGONAL, size]), None) if size > 0 => {
            checked_group(size, replicas / size, replicas)
        }
        (Some(&[group_type::UNGROUPED, _]), None) => checked_group(1, 1, replicas),
        (older, newer) => {
            bail!(Model, "{:?} describes no group of replicas", older.or(newer).unwrap_or_default())
        }
    }
}

fn checked_group(size: i64, stride: i64, replicas: i64) -> Result<Group> {
    let divides = size > 0 && stride > 0 && replicas % size.saturating_mul(stride) == 0;
    ensure!(
        divides,
        Model,
        "groups of {size} at a stride of {stride} do not divide {replicas} replicas"
    );
    Ok(Group { size: size as usize, stride: stride as usize })
}

/// Combines the values that `x` has on the replicas of `group`, by the node's operator.
fn all_reduce<'b>(n: &Node<'_, 'b>, x: Val<'b>, group: Group) -> Result<Val<'b>> {
    let logical = |reduction| {
        let zero_or_one = x.cast(DType::Bool).cast(DType::I64);
        reduce_across(zero_or_one, group, reduction).cast(x.dtype())
    };
    Ok(match n.int("__collectiveOperator", operator::ADD)? {
        operator::ADD => reduce_across(x, group, Reduction::Sum),
        operator::MEAN => reduce_across(x, group, Reduction::Sum) / Dim::from(group.size),
        operator::MUL => reduce_across(x, group, Reduction::Product),
        operator::MIN => reduce_across(x, group, Reduction::Min),
        operator::MAX => reduce_across(x, group, Reduction::Max),
        operator::LOGICAL_AND => logical(Reduction::Min),
        operator::LOGICAL_OR => logical(Reduction::Max),
        operator::SQUARE_ADD => reduce_across(x * x, group, Reduction::Sum),
        operator::LOCAL => x,
        code => bail!(Model, "there is no collective operator {code}"),
    })
}

fn reduce_across(x: Val<'_>, group: Group, reduction: Reduction) -> Val<'_> {
    let stacked = if group.size == 1 { x.unsqueeze(0) } else { x.apply(Op::AllGather(group)) };
    stacked.reduce(reduction, &[0]).squeeze(&[0])
}

/// Each replica gets its share of the flattened reduction, which is padded with zeros to divide evenly.
fn reduce_scatter<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let group = replica_group(n)?;
    let whole = all_reduce(n, n.input(0)?, group)?.ravel();
    if group.size == 1 {
        return Ok(whole);
    }
    let members = Dim::from(group.size);
    let share = whole.dim(0).ceil_div(group.size as i64);
    // No op gives a replica its position in the group. But if all of them sum and scatter
    // `[0, 1, ...]`, the one at position p gets p times the group's size.
    let position = n.b.iota(members).apply(Op::ReduceScatter(group)) / members;
    let padded = whole.pad(0, [Dim::ZERO, share * members - whole.dim(0)], 0.0);
    Ok(padded.reshape(&[members, share]).gather(0, position))
}
