//! The names that the nodes of one graph can read, and the walk that lowers those nodes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use whaam_ir::{
    Bindings, Builder, Dim, Error, ErrorKind, Op, Origin, Phase, Result, Source, Val, bail, ensure,
    error,
};

use crate::file::order;
use crate::file::tensor::MAX_RANK;
use crate::import::annotations;
use crate::import::functions::{Frame, Functions};
use crate::import::node::Node;
use crate::import::static_values::StaticFacts;
use crate::proto::{GraphProto, NodeProto, ValueInfoProto, text};
use crate::{Assume, ImportSettings, ops};

/// The most subgraphs and functions inside one another.
pub(crate) const MAX_NESTING: usize = 32;
/// The most ONNX nodes, with each call of a function and each attempt at a loop's body counted.
pub(crate) const MAX_NODES: usize = 4_000_000;
/// The most core nodes in one graph.
const MAX_CORE_NODES: usize = 16_000_000;

/// What all scopes of one import share.
pub(crate) struct Context<'g> {
    pub settings: &'g ImportSettings<'g>,
    pub functions: Functions<'g>,
    /// The names in the main graph that gradients are taken with respect to.
    pub watched: Vec<&'g str>,
    /// The symbols of the inputs that were seen.
    pub samples: RefCell<Bindings>,
    pub guards: RefCell<Vec<(Dim, i64)>>,
    pub measurements: Cell<u32>,
    pub nodes_lowered: Cell<usize>,
    /// If set, the main graph's unsupported nodes are listed here and passed over.
    pub problems: Option<RefCell<Vec<Error>>>,
}

/// What a name stands for.
#[derive(Clone, Copy)]
pub(crate) enum Named<'b> {
    Value(Val<'b>),
    /// An optional input that the caller of a function left out.
    Absent,
    /// The output of a node that was passed over.
    Failed,
}

pub(crate) struct Scope<'g, 'b> {
    pub b: &'b Builder,
    pub context: &'g Context<'g>,
    pub frame: &'g Frame<'g>,
    pub facts: Rc<RefCell<StaticFacts>>,
    /// Differs for each seed, run and iteration. Only a model with random ops has one.
    pub random_keys: Option<Val<'b>>,
    pub depth: usize,
    pub names: HashMap<&'g str, Named<'b>>,
    /// The scope around a subgraph that is lowered in place.
    pub parent: Option<&'g Scope<'g, 'b>>,
}

impl<'g, 'b> Scope<'g, 'b> {
    pub fn is_main(&self) -> bool {
        self.depth == 0
    }

    /// An empty scope one level deeper, in the same builder.
    pub fn nested(&self) -> Result<Self> {
        ensure!(
            self.depth < MAX_NESTING,
            Model,
            "subgraphs and functions nest more than {MAX_NESTING} deep"
        );
        Ok(Self {
            facts: Rc::clone(&self.facts),
            depth: self.depth + 1,
            names: HashMap::new(),
            parent: None,
            ..*self
        })
    }

    pub fn define(&mut self, name: &'g str, value: Val<'b>) {
        let mut value = value.cast(self.context.settings.computes(value.dtype()));
        if self.is_main()
            && value.dtype().is_float()
            && self.context.watched.binary_search(&name).is_ok()
        {
            // It gets a node of its own, which no other name shares and nothing folds away.
            value = value.apply(Op::Reshape(value.shape()));
            self.facts.borrow_mut().forget(value);
        }
        self.names.insert(name, Named::Value(value));
    }

    pub fn find(&self, name: &str) -> Result<Named<'b>> {
        let found = std::iter::successors(Some(self), |scope| scope.parent)
            .find_map(|scope| scope.names.get(name));
        found
            .copied()
            .ok_or_else(|| error!(Model, "no input, initializer or node defines '{name}'"))
    }

    pub fn look_up(&self, name: &str) -> Result<Val<'b>> {
        let Named::Value(value) = self.find(name)? else { bail!(Model, "'{name}' has no value") };
        Ok(value)
    }

    pub fn new_symbol(&self, is_length: bool) -> Dim {
        Dim::measured(
            self.context.measurements.replace(self.context.measurements.get() + 1),
            is_length,
        )
    }

    /// The number for `dim`, on which `what` depends. Unless it is a constant, it is taken from the
    /// inputs that were seen, and the program is valid only for such inputs.
    pub fn specialize(&self, dim: Dim, what: &str) -> Result<i64> {
        match (dim.known(), &self.context.settings.assume) {
            (Some(value), _) => Ok(value),
            _ if dim.newest_measurement().is_some() => {
                bail!(Unsupported, "{what} is computed from data, which is not supported")
            }
            (_, Assume::Inputs(_)) => {
                let value = self.context.samples.borrow_mut().eval(dim)?.bound()?;
                self.context.guards.borrow_mut().push((dim, value));
                Ok(value)
            }
            _ => Err(error!(
                Unsupported,
                "{what} depends on an input; to train, it must be a constant in the model"
            )
            .awaiting_inputs()),
        }
    }

    /// Like [`specialize`](Self::specialize) for a truth value, for which typical lengths may stand in.
    pub fn specialize_condition(&self, holds: Dim, what: &str) -> Result<bool> {
        /// A length that no exporter treats specially.
        const TYPICAL: i64 = 7;
        let is_of_lengths = Dim::symbols_in([holds]).iter().all(|symbol| symbol.is_symbol());
        match self.context.settings.assume {
            Assume::TypicalLengths if is_of_lengths => {
                Ok(Bindings::assuming(TYPICAL).eval(holds)? != Dim::ZERO)
            }
            _ => Ok(self.specialize(holds, what)? != 0),
        }
    }

    /// Lowers `graph` in place, applied to `arguments`.
    pub fn call(&self, graph: &GraphProto, arguments: &[Val<'b>]) -> Result<Vec<Val<'b>>> {
        let mut scope = Scope { parent: Some(self), ..self.nested()? };
        let (expected, found) = (graph.input.len(), arguments.len());
        let is_captured = |input: &ValueInfoProto| self.find(text(&input.name)).is_ok();
        let fits = expected == found || (found == 0 && graph.input.iter().all(is_captured));
        ensure!(fits, Model, "its subgraph takes {expected} inputs, but gets {found}");
        for tensor in &graph.initializer {
            let value = tensor
                .decode()
                .map_err(|error| error.within(format!("tensor '{}'", text(&tensor.name))))?;
            scope.define(text(&tensor.name), self.b.constant(value));
        }
        scope.define_sparse(graph)?;
        graph
            .input
            .iter()
            .zip(arguments)
            .for_each(|(input, &value)| scope.define(text(&input.name), value));
        let outputs: Vec<_> = graph.output.iter().map(|output| text(&output.name)).collect();
        scope.lower(&graph.node, &outputs)?;
        outputs.iter().map(|name| scope.look_up(name)).collect()
    }

    /// Makes each run that needs a result of this graph fail unless `condition` holds.
    pub fn require(&self, condition: Val<'b>, message: &'static str) {
        self.facts.borrow_mut().required.push((condition.id, message, self.b.origin()));
    }

    pub fn define_sparse(&mut self, graph: &'g GraphProto) -> Result<()> {
        for sparse in &graph.sparse_initializer {
            let name = text(&sparse.values.name);
            self.define(
                name,
                self.b.constant(
                    sparse.decode().map_err(|error| error.within(format!("tensor '{name}'")))?,
                ),
            );
        }
        Ok(())
    }

    /// Lowers those of `nodes` that `wanted` need.
    pub fn lower(&mut self, nodes: &'g [NodeProto], wanted: &[&str]) -> Result<()> {
        let outer = self.b.origin();
        for proto in order::needed_nodes(nodes, wanted)? {
            let lowered = self.context.nodes_lowered.replace(self.context.nodes_lowered.get() + 1);
            ensure!(
                lowered < MAX_NODES && self.b.graph().nodes().len() < MAX_CORE_NODES,
                Model,
                "the model expands to more than {MAX_NODES} nodes"
            );
            let source = Source {
                name: format!("{}{}", self.frame.path, proto.label()),
                op_type: Some(text(&proto.op_type).into()),
                hints: annotations::hints(proto),
            };
            let origin = Origin { source: Some(Arc::new(source)), phase: Phase::Forward };
            self.b.set_origin(origin.clone());
            let b = self.b;
            let lowered = b.attempt(|| self.lower_node(proto).map_err(|error| origin.blame(error)));
            match (lowered, &self.context.problems) {
                (Err(error), Some(problems))
                    if self.is_main() && error.kind() == ErrorKind::Unsupported =>
                {
                    problems.borrow_mut().push(error);
                    self.pass_over(proto);
                }
                (lowered, _) => lowered?,
            }
        }
        self.b.set_origin(outer);
        Ok(())
    }

    fn pass_over(&mut self, proto: &'g NodeProto) {
        self.names.extend(proto.output.iter().map(|name| (name.as_str(), Named::Failed)));
    }

    fn lower_node(&mut self, proto: &'g NodeProto) -> Result<()> {
        if self.context.problems.is_some()
            && proto.reads().any(|name| matches!(self.find(name), Ok(Named::Failed)))
        {
            self.pass_over(proto);
            return Ok(());
        }
        let input = |name: &String| match name.is_empty() {
            true => Ok(None),
            false => self
                .find(name)
                .map(|named| if let Named::Value(value) = named { Some(value) } else { None }),
        };
        let outputs = ops::lower(Node::new(
            self,
            proto,
            proto.input.iter().map(input).collect::<Result<_>>()?,
        ))?;
        for (position, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty())
        {
            let Some(&value) = outputs.get(position) else {
                bail!(Unsupported, "output {position}, '{name}', is not supported");
            };
            ensure!(value.rank() <= MAX_RANK, Model, "'{name}' has more than {MAX_RANK} axes");
            let value = self.facts.borrow_mut().folded(self.b, value);
            self.define(name, self.with_plain_lengths(value)?);
        }
        Ok(())
    }

    /// Gives a length whose formula has grown too long a symbol of its own.
    fn with_plain_lengths(&self, value: Val<'b>) -> Result<Val<'b>> {
        let plain = |dim: Dim| {
            if dim.is_unwieldy() {
                Ok(self.measure(self.b.dim_value(dim), true)?[0])
            } else {
                Ok(dim)
            }
        };
        Ok(value.reshape(&value.shape().into_iter().map(plain).collect::<Result<Vec<_>>>()?))
    }
}
