//! Nodes that stand for one of whaam's built-in losses, inside a custom loss or before a gradient.
//!
//! Losses are built from core ops, in a crate that this one does not depend on. So the [`Document`]
//! holds a function for each, and the node says which. No saved file has such a node.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use whaam_ir::{Result, Val, bail};

use crate::import::node::Node;
use crate::proto::{NodeProto, text};
use crate::{Attribute, Document};

/// The domain of the nodes and functions that whaam adds for a loss.
pub const INTERNAL_DOMAIN: &str = "whaam.internal";

/// Builds the value of a loss from the inputs of its node.
pub type LowerLoss =
    Arc<dyn for<'b> Fn(&[Val<'b>]) -> Result<Val<'b>> + Send + Sync + RefUnwindSafe>;

impl NodeProto {
    /// The node for the loss at `index` in [`Document::losses`].
    pub fn loss(index: usize, operands: &[&str], output: &str) -> Self {
        let node = Self::new("Loss", operands, &[output]).in_domain(INTERNAL_DOMAIN);
        node.with("index", Attribute::Int(index as i64))
    }

    /// The position in [`Document::losses`] of what this node computes, if it is a loss node.
    pub fn loss_index(&self) -> Option<usize> {
        if text(&self.domain) != INTERNAL_DOMAIN || !self.is("Loss") {
            return None;
        }
        self.int("index")?.try_into().ok()
    }
}

impl Document {
    /// Whether the main graph has a loss node, and so cannot be saved as it is.
    pub fn has_loss(&self) -> bool {
        self.graph().node.iter().any(|node| node.loss_index().is_some())
    }
}

/// Lowers the node `n`, which stands for the loss at `index`.
pub(crate) fn lower<'b>(n: &Node<'_, 'b>, index: usize) -> Result<Vec<Val<'b>>> {
    let Some(lower_loss) = n.scope.context.losses.get(index) else {
        bail!(Model, "a file cannot use the ops of '{INTERNAL_DOMAIN}'");
    };
    Ok(vec![lower_loss(&n.all_inputs()?)?])
}
