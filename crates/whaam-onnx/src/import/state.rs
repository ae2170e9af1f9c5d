//! Declares the tensors that a model stores, each as a constant or as a slot of the program's state.
//!
//! A constant is part of the graph, and can be folded. A slot of state is an input that the runtime
//! keeps between runs: a weight, a variable, or the random ops' counter.

use whaam_ir::{Port, Result, StateSlot, StateUpdate, Tensor, Val};

use crate::file::quantization::smallest_scale;
use crate::import::scope::Scope;
use crate::import::variables::Variable;
use crate::proto::text;
use crate::{Document, Parameter, ParameterTable, Place, ops};

/// A tensor that never changes is a constant up to this many elements.
const LARGEST_CONSTANT: usize = 1024;

/// The state of the program that is being imported.
pub(super) struct State {
    pub slots: Vec<StateSlot>,
    /// How a run advances the random ops' keys, if the model has such ops.
    pub random: Option<StateUpdate>,
}

impl State {
    /// Adds all stored tensors to the builder of `scope`, and defines their names there.
    pub fn declare<'g>(
        scope: &mut Scope<'g, '_>,
        document: &'g Document,
        table: &'g ParameterTable,
    ) -> Result<Self> {
        let graph = document.graph();
        let mut state = Self { slots: Vec::new(), random: None };
        for parameter in &table.parameters {
            // A quantised weight needs its float copy only to train.
            if parameter.changes() || parameter.quantization().is_none() {
                state.add_parameter(scope, document, parameter)?;
            }
        }

        // The initializers that are left are no parameters, such as integer indices.
        for (proto, weight) in graph.initializer.iter().zip(&document.weights) {
            let name = text(&proto.name);
            if scope.names.contains_key(name) {
                continue;
            }
            let tensor = match weight {
                Some(weight) => weight.clone(),
                None => proto.decode().map_err(|error| proto.locate(error))?,
            };
            let value = state.add_tensor(scope, name, tensor, None)?;
            scope.define(name, value);
        }
        scope.define_sparse(graph)?;

        if ops::is_random(&document.model) {
            state.add_random_keys(scope)?;
        }
        Ok(state)
    }

    /// Adds one value for `parameter`, and defines the name of each stored copy in terms of it.
    fn add_parameter<'g>(
        &mut self,
        scope: &mut Scope<'g, '_>,
        document: &'g Document,
        parameter: &'g Parameter,
    ) -> Result<()> {
        let initial = document.read(parameter)?;
        let mut value = self.add_tensor(scope, &parameter.name, initial, Some(parameter))?;
        for site in &parameter.sites {
            let name = match site.place.position() {
                Some(position) => text(&document.graph().initializer[position].name),
                None => &parameter.name,
            };
            if let Place::Quantized { quantization, .. } = &site.place {
                // Nodes read the floats behind these integers, as they do for QuantizeLinear's.
                let shadow = quantization.codes(value)?;
                let codes = shadow.cast(quantization.dtype);
                scope.facts.borrow_mut().shadows.insert(codes.id, Some(shadow.id));
                scope.define(name, codes);
            } else if let Place::Scale(_) = site.place {
                scope.define(name, value.abs().max(smallest_scale(parameter.ty.dtype)));
            } else if site.transposed {
                scope.define(name, value.transpose());
            } else {
                scope.define(name, value);
                // `define` may give the name a node of its own. Later copies are read through that,
                // so that a gradient for this name includes theirs.
                value = scope.look_up(name)?;
            }
        }
        Ok(())
    }

    /// A constant, or else a slot if the tensor changes or is large.
    fn add_tensor<'b>(
        &mut self,
        scope: &Scope<'_, 'b>,
        name: &str,
        mut initial: Tensor,
        parameter: Option<&Parameter>,
    ) -> Result<Val<'b>> {
        let dtype = scope.context.settings.computes(initial.dtype());
        let changes = parameter.is_some_and(Parameter::changes);
        let is_large = initial.count() > LARGEST_CONSTANT && dtype.is_plain();
        // Matmuls and lookups can read a frozen matrix in the file's type, which halves its memory.
        let stays_narrow = !changes && is_large && initial.shape().len() == 2;
        if dtype != initial.dtype() && !stays_narrow {
            initial = initial.view().cast(dtype)?;
        }
        if !changes && !is_large {
            return Ok(scope.b.constant(initial));
        }

        // Running the model changes only variables. A training step thaws the weights later.
        let is_frozen = !parameter.is_some_and(|parameter| parameter.is_variable);
        let value = scope.b.input(initial.ty());
        let port = Port { name: name.into(), ty: initial.ty(), value: value.id };
        self.slots.push(StateSlot { port, initial: Some(initial), layout_of: None, is_frozen });
        Ok(value.cast(dtype))
    }

    /// Adds the slot `[seed, runs]`, from which every random op derives its numbers.
    fn add_random_keys(&mut self, scope: &mut Scope<'_, '_>) -> Result<()> {
        let initial = Tensor::new(&[scope.context.settings.seed as i64, 0], &[2])?;
        let keys = scope.b.input(initial.ty());
        scope.random_keys = Some(keys);

        // Adding `[0, 1]` keeps the seed and counts the run.
        let next_keys = keys + scope.b.iota(2);
        self.random = Some(StateUpdate { slot: self.slots.len(), value: next_keys.id });
        let port = Port { name: "random".into(), ty: initial.ty(), value: keys.id };
        let initial = Some(initial);
        self.slots.push(StateSlot { port, initial, layout_of: None, is_frozen: false });
        Ok(())
    }

    /// What a run writes to the state, once all nodes are lowered.
    pub fn updates(&self, scope: &Scope<'_, '_>, variables: &[Variable<'_>]) -> Vec<StateUpdate> {
        let mut updates = Vec::new();
        for variable in variables {
            if let Some(slot) = self.slots.iter().position(|slot| slot.port.name == variable.name)
                && let Ok(value) = scope.look_up(variable.last_value)
            {
                updates.push(StateUpdate { slot, value: value.id });
            }
        }

        // Runs that update state cannot overlap, so keys that no op draws from stay as they are.
        // Their one other use is their own update.
        if let Some(update) = self.random {
            let keys = self.slots[update.slot].port.value;
            if scope.b.graph().use_counts()[keys.index()] > 1 {
                updates.push(update);
            }
        }
        updates
    }
}
