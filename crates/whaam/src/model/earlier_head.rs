//! Where release 0.1 put a new head, so that the checkpoints and adapters that it stored still open.
//!
//! It found only some kinds of last layers, knew one name for a mask, and took the channels' axis
//! from the rank. `trainer/choice.rs` turns to such a head if it is given a file that needs one.

use whaam_ir::TensorType;

use crate::Model;

/// What a head reads.
#[derive(PartialEq)]
pub(super) struct HeadPlace {
    pub features: String,
    pub ty: TensorType,
    pub channel_axis: usize,
    pub mask: Option<String>,
}

impl HeadPlace {
    /// Where the first release put a head that was asked for with `tensor` and `mask`, if it could,
    /// and if that is not this place.
    pub fn in_first_release(
        &self,
        model: &Model,
        tensor: &str,
        mask: Option<&str>,
    ) -> Option<Self> {
        let mut features = tensor.to_string();
        if tensor == "auto" {
            let outputs = model.output_names();
            let output = outputs.iter().find(|name| *name == "logits").or(outputs.first())?;
            features = whaam_edit::features_in_first_release(&model.document, output);
        }
        let mut ty = self.ty.clone();
        if features != self.features {
            ty = model.type_of(&features).ok()?;
        }

        let earlier = if ty.rank() == 3 {
            let usual = model.document.has_input("attention_mask").then_some("attention_mask");
            Self { features, ty, channel_axis: 2, mask: mask.or(usual).map(String::from) }
        } else if ty.rank() >= 2 {
            Self { features, ty, channel_axis: 1, mask: None }
        } else {
            return None;
        };
        (earlier != *self).then_some(earlier)
    }
}
