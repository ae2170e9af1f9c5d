//! The state of a session while its program is built.
//!
//! State is what outlives a micro-batch: weights, variables, and the tensors of the optimiser. Each is
//! a numbered slot. Replicas that have the same value of a weight share one slot for it.

use std::collections::{BTreeMap, HashMap};

use whaam_ir::{Builder, Port, StateSlot, Tensor, TensorType, Val};

/// The next value of each slot that changes.
pub(super) type Updates<'b> = BTreeMap<usize, Val<'b>>;

pub(super) struct State<'b> {
    b: &'b Builder,
    pub slots: Vec<StateSlot>,
    /// For each name that the host can read and write, the slot of each replica.
    pub by_name: HashMap<String, Vec<usize>>,
}

impl<'b> State<'b> {
    pub fn new(b: &'b Builder) -> Self {
        Self { b, slots: Vec::new(), by_name: HashMap::new() }
    }

    /// The value that `slot` has before the micro-batch.
    pub fn read(&self, slot: usize) -> Val<'b> {
        self.b.val(self.slots[slot].port.value)
    }

    pub fn name(&self, slot: usize) -> &str {
        &self.slots[slot].port.name
    }

    /// Adds a slot that the host cannot name. Without an `initial` value, it starts as zeros.
    pub fn add(&mut self, name: &str, ty: TensorType, initial: Option<Tensor>) -> usize {
        let port = Port { name: name.into(), value: self.b.input(ty.clone()).id, ty };
        self.slots.push(StateSlot { port, initial, layout_of: None, is_frozen: false });
        self.slots.len() - 1
    }

    /// Adds a slot that belongs to the one of a weight, such as a moment. Its name is the weight's
    /// behind `prefix`, and it serves the replicas that share that weight.
    pub fn add_for_weight(
        &mut self,
        weight_slot: usize,
        prefix: &str,
        ty: TensorType,
        initial: Option<Tensor>,
    ) -> usize {
        let weight = self.slots[weight_slot].port.clone();
        let name = format!("{prefix}{}", weight.name);
        let has_weights_shape = ty.shape == weight.ty.shape;
        let slot = self.add(&name, ty, initial);
        // In the weight's layout, the update sweeps over both in one order.
        if has_weights_shape {
            self.slots[slot].layout_of = Some(weight_slot);
        }

        // The other replicas' entries are set when their own slots of the weight come by.
        let weight_slots = self.by_name[&weight.name].clone();
        let slots = self.by_name.entry(name).or_insert_with(|| vec![slot; weight_slots.len()]);
        for (replica, &replicas_weight) in weight_slots.iter().enumerate() {
            if replicas_weight == weight_slot {
                slots[replica] = slot;
            }
        }
        slot
    }
}
