//! What the optimiser must know about other processes that train the same model.
//!
//! In distributed training a rank may update only a shard of each weight, or only some weights. Most
//! of an optimiser works element by element and does not care. This trait covers the rest, so that
//! this crate needs no knowledge of collectives. `whaam-distributed` implements it.

use whaam_ir::{TensorType, Val};

/// The ranks that update the rest of the model. The defaults are for a rank that updates it all.
pub trait Peers<'b> {
    /// Whether this rank updates a flat shard of each weight, and keeps moments only for that.
    fn is_sharded(&self) -> bool {
        false
    }

    /// The part of `weight` that this rank updates.
    fn local_part(&self, weight: Val<'b>) -> Val<'b> {
        weight
    }

    /// Whole weights of these types, from this rank's `parts` of them and the other ranks'.
    fn join_parts(&self, parts: Vec<Val<'b>>, _types: &[TensorType]) -> Vec<Val<'b>> {
        parts
    }

    /// Two sums over a whole weight, from those over this rank's part of it.
    fn sum_over_weight(&self, sums: [Val<'b>; 2]) -> [Val<'b>; 2] {
        sums
    }

    /// Whether this rank is the one to count the weight in `slot` towards a sum over the model. A
    /// weight that several ranks hold must count only once.
    fn counts_weight(&self, _slot: usize) -> bool {
        true
    }

    /// A sum over all weights, from that over the ones that this rank counts.
    fn sum_over_model(&self, sum: Val<'b>) -> Val<'b> {
        sum
    }

    /// Whether a rank may have no weights to update.
    fn may_lack_weights(&self) -> bool {
        false
    }
}

/// For a process that updates the whole model by itself.
pub struct NoPeers;

impl Peers<'_> for NoPeers {}
