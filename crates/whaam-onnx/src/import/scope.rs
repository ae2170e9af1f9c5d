//! The names that the nodes of one graph can read, and what all graphs of one import share.
//!
//! ONNX connects nodes by the names of tensors. A [`Scope`] maps those to values of the IR. The main
//! graph has one, and so has each subgraph and each call of a function.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use whaam_ir::{Bindings, Builder, Dim, Error, Op, Result, Val, bail, ensure, error};

use crate::import::functions::{Frame, Functions};
use crate::import::gradient;
use crate::import::inputs::ObservedValue;
use crate::import::static_values::{Effect, StaticFacts};
use crate::proto::{GraphProto, text};
use crate::{Assume, Document, ImportSettings, LowerLoss};

/// The most subgraphs and functions inside one another.
pub(crate) const MAX_NESTING: usize = 32;
/// What [`Assume::TypicalLengths`] takes an open length to be: one that no exporter treats specially.
const TYPICAL_LENGTH: i64 = 7;

/// What all scopes of one import share.
pub(crate) struct Context<'g> {
    pub settings: &'g ImportSettings<'g>,
    pub functions: Functions<'g>,
    pub losses: &'g [LowerLoss],
    /// The names in the main graph that gradients are taken with respect to, sorted.
    watched: Vec<&'g str>,
    /// The lengths and values of the inputs in [`Assume::Inputs`].
    pub samples: RefCell<Bindings>,
    /// The numbers that were taken from `samples`.
    pub guards: RefCell<Vec<ObservedValue>>,
    /// How many symbols stand for numbers that are measured at run time.
    pub measurements: Cell<u32>,
    pub nodes_lowered: Cell<usize>,
    /// If set, the main graph's unsupported nodes are skipped, and their errors listed here.
    pub skipped: Option<&'g RefCell<Vec<Error>>>,
}

impl<'g> Context<'g> {
    pub fn new(
        document: &'g Document,
        settings: &'g ImportSettings<'g>,
        skipped: Option<&'g RefCell<Vec<Error>>>,
    ) -> Result<Self> {
        let mut watched: Vec<_> = settings.watched.iter().map(String::as_str).collect();
        for node in &document.graph().node {
            watched.extend(gradient::names(node, "xs"));
        }
        watched.sort_unstable();
        Ok(Self {
            settings,
            functions: Functions::of(&document.model)?,
            losses: &document.losses,
            watched,
            samples: RefCell::default(),
            guards: RefCell::default(),
            measurements: Cell::new(0),
            nodes_lowered: Cell::new(0),
            skipped,
        })
    }
}

/// What a name stands for.
#[derive(Clone, Copy)]
pub(crate) enum Named<'b> {
    Value(Val<'b>),
    /// An optional input that the caller of a function left out.
    Absent,
    /// The output of a node that is unsupported, or that needs such a node.
    Skipped,
}

impl<'b> Named<'b> {
    pub fn value(self) -> Option<Val<'b>> {
        match self {
            Self::Value(value) => Some(value),
            Self::Absent | Self::Skipped => None,
        }
    }
}

/// One graph that is being lowered. `'g` borrows from the model, and `'b` from the builder.
pub(crate) struct Scope<'g, 'b> {
    /// The builder that the graph's core ops go to.
    pub b: &'b Builder,
    pub context: &'g Context<'g>,
    pub frame: &'g Frame<'g>,
    /// What is known of the builder's values. All scopes with the same builder share it.
    pub facts: Rc<RefCell<StaticFacts>>,
    /// What random ops draw from. It differs for each seed, run and iteration of a loop. Only a
    /// model with random ops has one.
    pub random_keys: Option<Val<'b>>,
    /// How many subgraphs and functions are around this graph.
    pub depth: usize,
    pub names: HashMap<&'g str, Named<'b>>,
    /// For a subgraph that is lowered in place, the scope whose names it can read too.
    pub parent: Option<&'g Scope<'g, 'b>>,
}

impl<'g, 'b> Scope<'g, 'b> {
    /// The first scope of `builder`, without names.
    pub fn new(builder: &'b Builder, context: &'g Context<'g>, frame: &'g Frame<'g>) -> Self {
        Self {
            b: builder,
            context,
            frame,
            facts: Rc::default(),
            random_keys: None,
            depth: 0,
            names: HashMap::new(),
            parent: None,
        }
    }

    /// An empty scope one level deeper, in the same builder.
    pub fn nested(&self) -> Result<Self> {
        self.check_nesting()?;
        Ok(Self {
            facts: Rc::clone(&self.facts),
            depth: self.depth + 1,
            names: HashMap::new(),
            parent: None,
            ..*self
        })
    }

    /// Fails if no further graph may be nested in this one.
    pub fn check_nesting(&self) -> Result<()> {
        let has_room = self.depth < MAX_NESTING;
        ensure!(has_room, Model, "subgraphs and functions nest more than {MAX_NESTING} deep");
        Ok(())
    }

    pub fn is_main(&self) -> bool {
        self.depth == 0
    }

    /// Makes `name` stand for `value`, in the type that the program computes in.
    pub fn define(&mut self, name: &'g str, value: Val<'b>) {
        let mut value = value.cast(self.context.settings.computes(value.dtype()));
        let is_watched = self.is_main() && self.context.watched.binary_search(&name).is_ok();
        if is_watched && (value.dtype().is_float() || value.dtype().is_integer()) {
            // A gradient for this name must count only the reads of this name. So it gets a node of
            // its own, which no other name shares and which is not folded into a constant.
            value = value.apply(Op::Reshape(value.shape()));
            self.facts.borrow_mut().forget(value);
        }
        self.names.insert(name, Named::Value(value));
    }

    /// Defines the sparse initializers of `graph` as dense constants.
    pub fn define_sparse(&mut self, graph: &'g GraphProto) -> Result<()> {
        for sparse in &graph.sparse_initializer {
            let dense = sparse.decode().map_err(|error| sparse.values.locate(error))?;
            self.define(text(&sparse.values.name), self.b.constant(dense));
        }
        Ok(())
    }

    /// What `name` stands for, here or in a scope around.
    pub fn find(&self, name: &str) -> Result<Named<'b>> {
        match (self.names.get(name), self.parent) {
            (Some(&named), _) => Ok(named),
            (None, Some(parent)) => parent.find(name),
            (None, None) => bail!(Model, "no input, initializer or node defines '{name}'"),
        }
    }

    /// The value called `name`.
    pub fn look_up(&self, name: &str) -> Result<Val<'b>> {
        self.find(name)?.value().ok_or_else(|| error!(Model, "'{name}' has no value"))
    }

    pub fn is_skipped(&self, name: &str) -> bool {
        matches!(self.find(name), Ok(Named::Skipped))
    }

    /// Makes each run that needs a result of this graph fail unless `condition` holds.
    pub fn require(&self, condition: Val<'b>, message: &'static str) {
        let effect = Effect { condition: condition.id, message, origin: self.b.origin() };
        self.facts.borrow_mut().effects.push(effect);
    }

    /// The number for `dim`, on which the program's structure depends. Unless it is a constant, it
    /// is taken from the sample inputs, and the program is valid only for inputs like those. Errors
    /// call it `what`.
    pub fn specialize(&self, dim: Dim, what: &str) -> Result<i64> {
        if let Some(value) = dim.known() {
            return Ok(value);
        }
        if dim.newest_measurement().is_some() {
            bail!(Unsupported, "{what} is computed from data, which is not supported");
        }
        if !matches!(self.context.settings.assume, Assume::Inputs(_)) {
            let error = error!(
                Unsupported,
                "{what} depends on an input; to train, it must be a constant in the model"
            );
            return Err(error.awaiting_inputs());
        }
        let value = self.context.samples.borrow_mut().eval(dim)?.bound()?;
        self.context.guards.borrow_mut().push(ObservedValue { dim, value });
        Ok(value)
    }

    /// Like [`specialize`](Self::specialize) for a truth value. If that depends only on the inputs'
    /// lengths, typical ones may stand in for them.
    pub fn specialize_condition(&self, condition: Dim, what: &str) -> Result<bool> {
        let is_of_lengths = Dim::symbols_in([condition]).iter().all(|symbol| symbol.is_symbol());
        if is_of_lengths && matches!(self.context.settings.assume, Assume::TypicalLengths) {
            return Ok(Bindings::assuming(TYPICAL_LENGTH).eval(condition)? != Dim::ZERO);
        }
        Ok(self.specialize(condition, what)? != 0)
    }
}
