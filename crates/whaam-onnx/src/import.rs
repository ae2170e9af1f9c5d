//! Lowers an ONNX graph to a program.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use whaam_ir::{
    Builder, Dim, Entry, Op, Origin, Phase, Port, Program, Result, Source, StateSlot, TensorType,
    Val, bail, ensure, error,
};

use crate::known::{Knowledge, Known};
use crate::node::Node;
use crate::proto::{GraphProto, NodeProto, TensorProto, ValueInfoProto, text};
use crate::tensor::{self, MAX_RANK};
use crate::{
    Declared, DeclaredDim, Differentiate, Document, Parameter, ParameterTable, gradient, ops,
    order, variables,
};

const OPSETS: RangeInclusive<i64> = 7..=29;
/// A parameter that does not train is a constant up to this many elements, so that it can be folded.
const LARGEST_CONSTANT: usize = 1024;

/// The names that the nodes of one graph can read.
pub(crate) struct Scope<'g, 'b> {
    pub b: &'b Builder,
    pub opset: i64,
    pub differentiate: Differentiate,
    pub is_main: bool,
    pub knowledge: RefCell<Knowledge>,
    names: HashMap<&'g str, Val<'b>>,
    /// Initializers that become constants when they are first read.
    stored: HashMap<&'g str, &'g TensorProto>,
    /// The names that gradients are taken with respect to.
    watched: HashSet<&'g str>,
}

impl<'g, 'b> Scope<'g, 'b> {
    fn new(b: &'b Builder, opset: i64, differentiate: Differentiate) -> Self {
        let (knowledge, names, stored, watched) = Default::default();
        Self { b, opset, differentiate, is_main: false, knowledge, names, stored, watched }
    }

    /// An empty scope for a subgraph.
    pub fn nested<'h, 'c>(&self, b: &'c Builder) -> Scope<'h, 'c> {
        Scope::new(b, self.opset, self.differentiate)
    }

    pub fn define(&mut self, name: &'g str, mut value: Val<'b>, known: Option<Known>) {
        if self.watched.contains(name) && value.dtype().is_float() {
            // It gets a node of its own, which no other name shares and nothing folds away.
            value = value.apply(Op::Reshape(value.shape()));
            self.knowledge.get_mut().forget(value);
        }
        self.names.insert(name, value);
        known.into_iter().for_each(|known| self.knowledge.get_mut().declare(value, known));
    }

    pub fn look_up(&self, name: &str) -> Result<Val<'b>> {
        match (self.names.get(name), self.stored.get(name)) {
            (Some(&value), _) => Ok(value),
            (_, Some(stored)) => Ok(self
                .b
                .constant(stored.decode().map_err(|e| e.within(format!("tensor '{name}'")))?)),
            _ => bail!(Model, "no input, initializer or node defines '{name}'"),
        }
    }

    /// Lowers the nodes of `graph` that `wanted` need, and returns those values.
    pub fn lower(&mut self, graph: &'g GraphProto, wanted: &[&str]) -> Result<Vec<Val<'b>>> {
        ensure!(
            graph.sparse_initializer.is_empty(),
            Unsupported,
            "sparse initializers are not supported"
        );
        self.stored.extend(graph.initializer.iter().map(|tensor| (text(&tensor.name), tensor)));
        let outer = self.b.origin();
        for proto in order::needed_nodes(graph, wanted)? {
            let source =
                Source { name: proto.label().into(), op_type: Some(text(&proto.op_type).into()) };
            let origin = Origin { source: Some(Arc::new(source)), phase: Phase::Forward };
            self.b.set_origin(origin.clone());
            let lowered = self.lower_node(proto);
            // The builder's failure came first, and any other follows from it.
            self.b.check()?;
            lowered.map_err(|error| origin.blame(error))?;
        }
        self.b.set_origin(outer);
        wanted.iter().map(|name| self.look_up(name)).collect()
    }

    fn lower_node(&mut self, proto: &'g NodeProto) -> Result<()> {
        let inputs = proto
            .input
            .iter()
            .map(|name| (!name.is_empty()).then(|| self.look_up(name)).transpose());
        let node = Node::new(self, proto, inputs.collect::<Result<_>>()?);
        let outputs = ops::lower(&node)?;
        node.refuse_other_attributes()?;
        for (position, name) in proto.output.iter().enumerate().filter(|(_, name)| !name.is_empty())
        {
            let Some(&value) = outputs.get(position) else {
                bail!(Unsupported, "output {position}, '{name}', is not supported");
            };
            ensure!(value.rank() <= MAX_RANK, Model, "'{name}' has more than {MAX_RANK} axes");
            let value = self.knowledge.get_mut().folded(self.b, value);
            self.define(name, value, None);
        }
        Ok(())
    }
}

fn input_type(input: &ValueInfoProto) -> Result<TensorType> {
    ensure!(input.r#type.tensor_type.is_set(), Unsupported, "only tensors are supported as inputs");
    let dtype = tensor::dtype(input.r#type.tensor_type.elem_type.unwrap_or_default().into())?;
    let Declared { name, shape, .. } = Declared::of(input);
    let shape = shape
        .ok_or_else(|| error!(Unsupported, "an input that declares no rank is not supported"))?;
    ensure!(shape.len() <= MAX_RANK, Model, "it has more than {MAX_RANK} axes");
    let dim = |(axis, dim): (usize, DeclaredDim)| match dim {
        DeclaredDim::Fixed(len) => len.into(),
        DeclaredDim::Named(name) => Dim::symbol(&name),
        DeclaredDim::Unnamed => Dim::symbol(&format!("{name}.shape[{axis}]")),
    };
    Ok(TensorType::new(dtype, shape.into_iter().enumerate().map(dim).collect::<Vec<_>>()))
}

fn declare_feed<'g>(scope: &mut Scope<'g, '_>, input: &'g ValueInfoProto) -> Result<Port> {
    let name = text(&input.name);
    let ty = input_type(input).map_err(|error| error.within(format!("input '{name}'")))?;
    let count = whaam_ir::element_count(&ty.shape).size();
    let count = count
        .filter(|&count| count <= Dim::MOST_ELEMENTS && ty.rank() <= 1 && ty.dtype.is_integer());
    let known = count
        .map(|count| Known::InputValues((0..count).map(|at| Dim::element(name, at)).collect(), 0));
    let value = scope.b.input(ty.clone());
    scope.define(name, value, known);
    Ok(Port { name: name.into(), ty, value: value.id })
}

/// Makes `parameter` readable under the name of each of its sites. Returns its slot, if it needs one.
fn declare_parameter<'g>(
    scope: &mut Scope<'g, '_>,
    document: &'g Document,
    parameter: &Parameter,
) -> Result<Option<StateSlot>> {
    let initial = document.read(parameter)?;
    let is_state = parameter.changes() || initial.count() > LARGEST_CONSTANT;
    let value =
        if is_state { scope.b.input(initial.ty()) } else { scope.b.constant(initial.clone()) };
    for site in &parameter.sites {
        let name = text(&document.graph().initializer[site.initializer].name);
        scope.define(name, if site.transposed { value.transpose() } else { value }, None);
    }
    let port = Port { name: parameter.name.clone(), ty: initial.ty(), value: value.id };
    Ok(is_state.then_some(StateSlot {
        port,
        initial: Some(initial),
        layout_of: None,
        is_frozen: !parameter.is_variable,
    }))
}

/// A program with one entry, which gives the tensors called `outputs` and updates all variables.
/// Its slots of state have the
/// names of their parameters.
pub fn import(
    document: &Document,
    table: &ParameterTable,
    outputs: &[&str],
    differentiate: Differentiate,
) -> Result<Program> {
    let (graph, (oldest, newest)) = (document.graph(), OPSETS.into_inner());
    let opset = document.opset().unwrap_or(newest);
    ensure!(
        OPSETS.contains(&opset),
        Unsupported,
        "it uses opset {opset}; whaam reads opsets {oldest} to {newest}"
    );
    ensure!(
        !document.model.opset_import.is_empty(),
        Model,
        "it names no opset, so it may be truncated"
    );
    let b = Builder::default();
    let watched = graph.node.iter().flat_map(|node| gradient::names(node, "xs")).collect();
    let mut scope = Scope { is_main: true, watched, ..Scope::new(&b, opset, differentiate) };
    let feeds = document
        .input_protos()
        .map(|input| declare_feed(&mut scope, input))
        .collect::<Result<Vec<_>>>()?;
    let mut state = Vec::new();
    for parameter in &table.parameters {
        state.extend(declare_parameter(&mut scope, document, parameter)?);
    }
    for (proto, weight) in graph.initializer.iter().zip(&document.weights) {
        if let Some(weight) =
            weight.as_ref().filter(|_| !scope.names.contains_key(text(&proto.name)))
        {
            scope.define(text(&proto.name), b.constant(weight.clone()), None);
        }
    }
    for name in outputs {
        let is_known = scope.names.contains_key(name)
            || graph.output.iter().any(|output| text(&output.name) == *name)
            || graph.node.iter().any(|node| node.output.iter().any(|output| output == name));
        let declared =
            || document.outputs().into_iter().map(|output| output.name).collect::<Vec<_>>();
        ensure!(is_known, Options, "there is no tensor '{name}'; the outputs are {:?}", declared());
    }
    let (variables, last_values): (Vec<_>, Vec<_>) =
        variables::last_values(graph)?.into_iter().unzip();
    let mut outputs: Vec<_> = scope
        .lower(graph, &[outputs, &last_values].concat())?
        .iter()
        .map(|value| value.id)
        .collect();
    let slot = |name: &str| state.iter().position(|slot| slot.port.name == name);
    let updates = variables.iter().zip(outputs.split_off(outputs.len() - variables.len()));
    let updates = updates.filter_map(|(name, value)| Some((slot(name)?, value))).collect();
    let entry = Entry { feeds: (0..feeds.len()).collect(), outputs, updates };
    Ok(Program { graph: b.finish(&[])?, feeds, state, entries: vec![entry] })
}
