//! Decides which values between stages stay on the device, from who reads them.
//!
//! A wrong choice would cost only time, since a run moves a value to whoever needs it.

use std::collections::BTreeSet;

use whaam_ir::{Graph, Op, ValueId};

use super::{Stage, StageKind};

/// The values of one graph that each side reads.
#[derive(Default)]
pub(super) struct Readers {
    on_host: BTreeSet<ValueId>,
    on_device: BTreeSet<ValueId>,
}

impl Readers {
    /// The host reads the first `host_result_count` of the graph's `results`.
    pub fn new(
        graph: &Graph,
        stages: &[Stage],
        results: &[ValueId],
        host_result_count: usize,
    ) -> Self {
        let mut readers = Self::default();
        readers.add(results, host_result_count);
        for stage in stages {
            let host_input_count = match &stage.kind {
                StageKind::Segment(_) => 0,
                // Of a branch's or a loop's inputs, the host needs only the condition.
                StageKind::Cut(cut) => match graph.nodes()[cut.node].op {
                    Op::Loop { .. } => 0,
                    Op::If | Op::While { .. } => 1,
                    _ => stage.inputs.len(),
                },
            };
            readers.add(&stage.inputs, host_input_count);
        }
        readers
    }

    fn add(&mut self, values: &[ValueId], host_count: usize) {
        self.on_host.extend(&values[..host_count]);
        self.on_device.extend(&values[host_count..]);
    }

    /// Whether a segment should leave `value` on the device. If the host reads it too, it gets a copy.
    pub fn stays(&self, value: ValueId) -> bool {
        self.on_device.contains(&value)
    }

    pub fn only_device_reads(&self, value: ValueId) -> bool {
        self.on_device.contains(&value) && !self.on_host.contains(&value)
    }
}
