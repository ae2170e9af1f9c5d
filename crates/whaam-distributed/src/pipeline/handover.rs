//! Joins a stage's forward and backward passes into one entry, which pauses between the two.
//!
//! A paused run has given no outputs yet, and takes no further inputs. So host ops pass messages
//! through a [`Handover`]: one packs the activations just before the pause, and another unpacks their
//! gradients right after it. Both work in the run's own memory, since fresh tensors of that size would
//! cost a page fault for each of their pages.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use whaam_ir::{
    Builder, DType, HostOp, Op, Origin, Phase, Result, Source, Tensor, TensorType, Val, error,
};

use crate::context::lock;
use crate::engine::{byte_ranges, encode_views};

const NEXT_STAGE: &str = "the next stage";

/// Where a stage's program and the code that runs it exchange messages in the middle of a run.
#[derive(Clone)]
pub(super) struct Handover {
    activations: Arc<Mutex<Option<Result<Vec<u8>>>>>,
    gradients: Arc<Mutex<Received>>,
    /// The source of the op before which a run pauses.
    pub pause: Arc<Source>,
}

#[derive(Default)]
struct Received {
    message: Vec<u8>,
    /// Where each tensor is in the message.
    tensors: Vec<Range<usize>>,
}

impl Handover {
    pub fn new() -> Self {
        let pause = Origin::named(NEXT_STAGE, Phase::Backward).source;
        Self {
            activations: Arc::default(),
            gradients: Arc::default(),
            pause: pause.expect("a named origin has a source"),
        }
    }

    /// The message for the next stage, from the run that has just paused.
    pub fn take_activations(&self) -> Result<Vec<u8>> {
        lock(&self.activations)
            .take()
            .ok_or_else(|| error!(Internal, "a stage has sent nothing"))?
    }

    /// Leaves the next stage's `message` for the run that is about to go on.
    pub fn put_gradients(&self, message: Vec<u8>) -> Result<()> {
        *lock(&self.gradients) = Received { tensors: byte_ranges(&message)?, message };
        Ok(())
    }

    /// Adds the ops. Returns the gradients that come back for `activations`, which are of `types`.
    pub fn exchange<'b>(
        &self,
        b: &'b Builder,
        activations: &[Val<'b>],
        types: Vec<TensorType>,
    ) -> Vec<Val<'b>> {
        let outer_origin = b.origin();
        let token_type = TensorType::new(DType::F32, []);

        let outbox = Arc::clone(&self.activations);
        let send = HostOp::direct("Send", vec![token_type.clone()], move |activations, _| {
            *lock(&outbox) = Some(encode_views(activations));
        });
        b.set_origin(Origin::named(NEXT_STAGE, Phase::Forward));
        let sent = send.apply(b, activations);

        // An op that is not direct may fail, so the scheduler writes no state before it.
        let pause = HostOp::new("Pause", token_type, |_| Tensor::zeros(DType::F32, &[]));
        b.set_origin(Origin { source: Some(Arc::clone(&self.pause)), phase: Phase::Backward });
        let resumed = pause.apply(b, &[sent]);

        let inbox = Arc::clone(&self.gradients);
        let receive = HostOp::direct("Receive", types, move |_, gradients| {
            let Received { message, tensors } = std::mem::take(&mut *lock(&inbox));
            for (gradient, bytes) in gradients.iter_mut().zip(tensors) {
                gradient.copy_from_slice(&message[bytes]);
            }
        });
        let gradients = b.node(Op::Host(receive), &[resumed], Vec::new());

        b.set_origin(outer_origin);
        gradients
    }
}
