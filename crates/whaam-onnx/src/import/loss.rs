//! The node that stands for a loss.

use whaam_ir::{Result, Val};

use crate::Document;
use crate::import::node::{Node, required};
use crate::proto::{NodeProto, text};

/// The domain of the nodes that only whaam reads.
pub const INTERNAL_DOMAIN: &str = "whaam.internal";

/// Gives the value of the loss that some text describes. Losses live in a later crate.
pub type LowerLoss = for<'b> fn(&str, &[Val<'b>]) -> Result<Val<'b>>;

pub(crate) fn is_loss(node: &NodeProto) -> bool {
    text(&node.domain) == INTERNAL_DOMAIN && node.is("Loss")
}

pub(crate) fn lower_loss<'b>(n: &Node<'_, 'b>) -> Result<Vec<Val<'b>>> {
    Ok(vec![(n.scope.context.settings.lower_loss)(
        &required(n.string("kind")?, "kind")?,
        &n.all_inputs()?,
    )?])
}

impl Document {
    /// Whether it has a loss that only whaam knows.
    pub fn has_loss(&self) -> bool {
        self.graph().node.iter().any(is_loss)
    }
}
