//! The state of a session while its program is built.

use std::collections::{BTreeMap, HashMap};

use whaam_ir::{Builder, Port, StateSlot, StateUpdate, Tensor, TensorType, Val};

/// The next values of slots.
pub(super) type Updates<'b> = BTreeMap<usize, Val<'b>>;

pub(super) fn ids(updates: &Updates<'_>) -> Vec<StateUpdate> {
    updates.iter().map(|(&slot, value)| StateUpdate { slot, value: value.id }).collect()
}

pub(super) struct State<'b> {
    b: &'b Builder,
    pub slots: Vec<StateSlot>,
    /// For each name that users know, the slot of each replica.
    pub named: HashMap<String, Vec<usize>>,
}

impl<'b> State<'b> {
    pub fn new(b: &'b Builder) -> Self {
        Self { b, slots: Vec::new(), named: HashMap::new() }
    }

    pub fn read(&self, slot: usize) -> Val<'b> {
        self.b.val(self.slots[slot].port.value)
    }

    pub fn add(&mut self, name: &str, ty: TensorType, initial: Option<Tensor>) -> usize {
        let port = Port { name: name.into(), value: self.b.input(ty.clone()).id, ty };
        self.slots.push(StateSlot { port, initial, layout_of: None, is_frozen: false });
        self.slots.len() - 1
    }

    /// Adds a slot that goes with the one of a weight, for all replicas that share that.
    pub fn add_beside(
        &mut self,
        weight: usize,
        prefix: &str,
        ty: TensorType,
        initial: Option<Tensor>,
    ) -> usize {
        let Port { name: own, ty: weight_type, .. } = self.slots[weight].port.clone();
        let (name, shares_layout) = (format!("{prefix}{own}"), ty.shape == weight_type.shape);
        let (slot, owners) = (self.add(&name, ty, initial), self.named[&own].clone());
        self.slots[slot].layout_of = shares_layout.then_some(weight);
        let slots = self.named.entry(name).or_insert_with(|| vec![slot; owners.len()]);
        slots
            .iter_mut()
            .zip(owners)
            .filter(|pair| pair.1 == weight)
            .for_each(|pair| *pair.0 = slot);
        slot
    }
}
