//! Lowers an ONNX model to a program.

pub(crate) mod annotations;
pub(crate) mod attributes;
pub(crate) mod captures;
pub(crate) mod custom;
pub(crate) mod diagnose;
pub(crate) mod dialect;
pub(crate) mod functions;
pub(crate) mod gradient;
pub(crate) mod loss;
pub(crate) mod node;
pub(crate) mod partial_type;
pub(crate) mod scope;
pub(crate) mod static_values;
pub(crate) mod variables;

use std::cell::RefCell;
use std::ops::RangeInclusive;

use whaam_ir::{
    Bindings, Builder, DType, Dim, Entry, Error, Port, Program, Result, StateSlot, Tensor,
    TensorType, TensorView, Val, ValueId, bail, ensure, error,
};

use crate::file::declared::unnamed_axis;
use crate::file::parameters::Place;
use crate::import::functions::{Frame, Functions};
use crate::import::partial_type::PartialType;
use crate::import::scope::{Context, Named, Scope};
use crate::import::static_values::StaticValue;
use crate::proto::{ValueInfoProto, text};
use crate::{
    CustomOp, Declared, Dialect, Differentiate, Document, LowerLoss, Parameter, ParameterTable, ops,
};

/// The versions of the standard operator set that whaam reads.
pub const OPSETS: RangeInclusive<i64> = 1..=29;
/// A tensor that does not train is a constant up to this many elements, so that it can be folded.
const LARGEST_CONSTANT: usize = 1024;

/// What import may take for granted where a rank or an axis depends on the inputs.
#[derive(Clone, Copy)]
pub enum Assume<'a> {
    /// Nothing, so that it fails with an error that [awaits inputs](Error::awaits_inputs).
    Nothing,
    /// That open lengths are no special cases, such as 1.
    TypicalLengths,
    /// What these inputs show.
    Inputs(&'a [(&'a str, TensorView<'a>)]),
}

/// What import needs besides the model.
pub struct ImportSettings<'a> {
    /// Lowers the Gradient op.
    pub differentiate: Differentiate,
    /// Lowers the losses that an editor adds.
    pub lower_loss: LowerLoss,
    /// Whether f16 and bf16 tensors, weights included, become f32.
    pub widens: bool,
    /// The user's own ops, which come before all others.
    pub ops: &'a [CustomOp],
    /// Where the random ops start.
    pub seed: u64,
    /// What may be taken for granted.
    pub assume: Assume<'a>,
    /// Whether the program will train, which is when PopART's dropout is on.
    pub trains: bool,
    /// How many processes run the model side by side, which its collectives reach.
    pub ranks: usize,
    /// Rewrites the nodes that the model's author reads differently from the standard.
    pub dialect: Option<&'a dyn Dialect>,
    /// Tensors of the main graph whose gradients will be asked for. Each keeps a value of its own.
    pub watched: &'a [String],
    /// Whether the entry gets a last output, a truth value that depends on every node with an effect,
    /// such as a check or a print. The effects then happen even if no other output is asked for.
    pub outputs_effects: bool,
}

impl ImportSettings<'_> {
    /// The type that stands for `dtype` in the program.
    pub(crate) fn computes(&self, dtype: DType) -> DType {
        if self.widens && matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype }
    }
}

/// A program with one entry, which gives the tensors that were asked for and updates all variables.
pub struct Imported {
    /// The program. Its slots of state have the names of their initializers.
    pub program: Program,
    /// What it took for granted.
    pub guards: Guards,
    /// The value of each name in the main graph.
    pub names: Vec<(String, ValueId)>,
    /// The slot of the random ops' seed and count of runs.
    pub random: Option<usize>,
}

/// What the inputs of a program must have in common with those that it was imported for.
pub struct Guards {
    ports: Vec<Port>,
    /// The forms of the inputs whose declarations left a rank open.
    forms: Vec<(String, PartialType)>,
    values: Vec<(Dim, i64)>,
}

impl Guards {
    /// Whether they hold for `feeds`.
    pub fn hold(&self, feeds: &[(&str, TensorView<'_>)]) -> bool {
        let mut bindings = Bindings::default();
        self.ports.iter().for_each(|port| {
            find(feeds, &port.name).into_iter().for_each(|feed| bindings.observe(port, feed))
        });
        self.forms
            .iter()
            .all(|(name, form)| find(feeds, name).is_some_and(|feed| observed(feed) == *form))
            && self
                .values
                .iter()
                .all(|&(dim, value)| bindings.eval(dim).is_ok_and(|found| found == value.into()))
    }
}

fn find<'f>(feeds: &'f [(&str, TensorView<'f>)], name: &str) -> Option<&'f TensorView<'f>> {
    feeds.iter().find(|feed| feed.0 == name).map(|feed| &feed.1)
}

/// The ranks that `feed` has.
fn observed(feed: &TensorView<'_>) -> PartialType {
    let items = feed.items().iter().flatten().map(|item| observed(&item.view()));
    let item = items.reduce(|all, own| all.join(&own).unwrap_or(all));
    PartialType {
        item: item.map(Box::new),
        ..PartialType::tensor(feed.dtype(), vec![None; feed.shape().len()])
    }
}

fn is_open(form: &PartialType) -> bool {
    form.axes.is_none() || form.item.as_deref().is_some_and(is_open)
}

/// `declared` with the ranks that it leaves open taken from `seen`.
fn completed(declared: PartialType, seen: Option<PartialType>) -> PartialType {
    let (axes, item) = seen.map_or((None, None), |seen| (seen.axes, seen.item));
    PartialType {
        axes: declared.axes.or(axes),
        item: declared.item.map(|own| completed(*own, item.map(|item| *item)).into()),
        ..declared
    }
}

fn declare_feed<'g>(
    scope: &mut Scope<'g, '_>,
    input: &'g ValueInfoProto,
    forms: &mut Vec<(String, PartialType)>,
) -> Result<Port> {
    let (name, mut form) = (text(&input.name), input.r#type.form()?);
    let seen = if let Assume::Inputs(feeds) = scope.context.settings.assume {
        Some(find(feeds, name))
    } else {
        None
    };
    match seen.filter(|_| is_open(&form)) {
        Some(Some(feed)) => {
            forms.push((name.into(), observed(feed)));
            form = completed(form, Some(observed(feed)));
        }
        Some(None) => bail!(Input, "it is missing"),
        None if is_open(&form) => {
            return Err(
                error!(Unsupported, "it declares no rank, which training needs").awaiting_inputs()
            );
        }
        None => {}
    }
    let open = || {
        (0..form.axes.as_ref().map_or(0, Vec::len))
            .map(|axis| unnamed_axis(name, axis))
            .collect::<Vec<_>>()
    };
    let ty = Declared::of(input).ty().unwrap_or_else(|| TensorType::new(form.dtype, open()));
    let value = scope.with_partial_type(scope.b.input(ty.clone()), &form);
    if let Some(count) = whaam_ir::element_count(&ty.shape)
        .size()
        .filter(|&count| ty.rank() <= 1 && Dim::follows(ty.dtype, count))
    {
        scope.facts.borrow_mut().declare(
            value,
            StaticValue::InputValues((0..count).map(|at| Dim::element(name, at)).collect(), 0),
        );
    }
    scope.define(name, value);
    let port = Port { name: name.into(), ty, value: value.id };
    seen.flatten()
        .into_iter()
        .for_each(|feed| scope.context.samples.borrow_mut().observe(&port, feed));
    Ok(port)
}

/// A constant, or a slot of `state` if the tensor changes or is large.
fn stored<'b>(
    scope: &Scope<'_, 'b>,
    state: &mut Vec<StateSlot>,
    name: &str,
    initial: Tensor,
    parameter: Option<&Parameter>,
) -> Result<Val<'b>> {
    let (b, dtype) = (scope.b, scope.context.settings.computes(initial.dtype()));
    let initial = if dtype == initial.dtype() { initial } else { initial.view().cast(dtype)? };
    if !parameter.is_some_and(Parameter::changes)
        && (initial.count() <= LARGEST_CONSTANT || !initial.dtype().is_plain())
    {
        return Ok(b.constant(initial));
    }
    let value = b.input(initial.ty());
    let port = Port { name: name.into(), ty: initial.ty(), value: value.id };
    state.push(StateSlot {
        port,
        initial: Some(initial),
        layout_of: None,
        is_frozen: !parameter.is_some_and(|own| own.is_variable),
    });
    Ok(value)
}

fn declare_stored<'g>(
    scope: &mut Scope<'g, '_>,
    document: &'g Document,
    table: &'g ParameterTable,
) -> Result<Vec<StateSlot>> {
    let (graph, mut state) = (document.graph(), Vec::new());
    for parameter in &table.parameters {
        let mut value =
            stored(scope, &mut state, &parameter.name, document.read(parameter)?, Some(parameter))?;
        for site in &parameter.sites {
            let name = match site.place {
                Place::Initializer(position) => text(&graph.initializer[position].name),
                Place::Attribute(..) => &parameter.name,
            };
            scope.define(name, if site.transposed { value.transpose() } else { value });
            // A gradient for this name must include the reads of its copies.
            value = if site.transposed { value } else { scope.look_up(name)? };
        }
    }
    for (proto, weight) in graph.initializer.iter().zip(&document.weights) {
        let name = text(&proto.name);
        if !scope.names.contains_key(name) {
            let tensor = weight
                .clone()
                .map_or_else(|| proto.decode(), Ok)
                .map_err(|error| error.within(format!("tensor '{name}'")))?;
            scope.define(name, stored(scope, &mut state, name, tensor, None)?);
        }
    }
    scope.define_sparse(graph).map(|()| state)
}

/// Adds the seed and a count of the runs to `state`, and returns their update.
fn declare_random(
    scope: &mut Scope<'_, '_>,
    state: &mut Vec<StateSlot>,
) -> Result<(usize, ValueId)> {
    let (b, initial) = (scope.b, Tensor::new(&[scope.context.settings.seed as i64, 0], &[2])?);
    let keys = b.input(initial.ty());
    let port = Port { name: "random".into(), ty: initial.ty(), value: keys.id };
    state.push(StateSlot { port, initial: Some(initial), layout_of: None, is_frozen: false });
    scope.random_keys = Some(keys);
    Ok((state.len() - 1, (keys + b.iota(2)).id))
}

fn check_names(document: &Document, scope: &Scope<'_, '_>, outputs: &[&str]) -> Result<()> {
    let graph = document.graph();
    let computed = graph.node.iter().flat_map(|node| &node.output).map(String::as_str);
    let names: std::collections::HashSet<_> =
        computed.chain(graph.output.iter().map(|output| text(&output.name))).collect();
    if let Some(name) =
        outputs.iter().find(|&name| !names.contains(name) && !scope.names.contains_key(name))
    {
        let declared: Vec<_> = document.outputs().into_iter().map(|output| output.name).collect();
        bail!(Options, "there is no tensor '{name}'; the outputs are {declared:?}");
    }
    Ok(())
}

/// The program that gives the tensors called `outputs`.
pub fn import(
    document: &Document,
    table: &ParameterTable,
    outputs: &[&str],
    settings: &ImportSettings<'_>,
) -> Result<Imported> {
    Ok(import_or_list(document, table, outputs, settings, false)?.0)
}

/// Like [`import`]. If it `lists`, it goes on past unsupported nodes, and leaves out what needs them.
pub(crate) fn import_or_list(
    document: &Document,
    table: &ParameterTable,
    outputs: &[&str],
    settings: &ImportSettings<'_>,
    lists: bool,
) -> Result<(Imported, Vec<Error>)> {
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
    let mut watched: Vec<_> =
        graph.node.iter().flat_map(|node| gradient::names(node, "xs")).collect();
    watched.extend(settings.watched.iter().map(String::as_str));
    watched.sort_unstable();
    let (samples, guards, measurements, nodes_lowered) = Default::default();
    let (functions, problems) = (Functions::of(&document.model)?, lists.then(RefCell::default));
    let context = Context {
        settings,
        functions,
        watched,
        samples,
        guards,
        measurements,
        nodes_lowered,
        problems,
    };
    let (b, frame) =
        (Builder::default(), Frame { opset, path: String::new(), attributes: Default::default() });
    let (facts, names, mut forms) = Default::default();
    let mut scope = Scope {
        b: &b,
        context: &context,
        frame: &frame,
        facts,
        random_keys: None,
        depth: 0,
        names,
        parent: None,
    };

    let feed = |input| {
        declare_feed(&mut scope, input, &mut forms)
            .map_err(|error| error.within(format!("input '{}'", text(&input.name))))
    };
    let feeds = document.input_protos().map(feed).collect::<Result<Vec<_>>>()?;
    let mut state = declare_stored(&mut scope, document, table)?;
    let random = ops::is_random(&document.model)
        .then(|| declare_random(&mut scope, &mut state))
        .transpose()?;
    check_names(document, &scope, outputs)?;
    let variables = variables::last_values(graph)?;
    let last_values: Vec<_> = variables.iter().map(|variable| variable.1).collect();
    scope.lower(&graph.node, &[outputs, &last_values].concat())?;

    let is_made = |name: &str| !matches!(scope.find(name), Ok(Named::Failed));
    let mut outputs: Vec<_> = outputs
        .iter()
        .filter(|name| is_made(name))
        .map(|name| Ok(scope.facts.borrow().after_effects(scope.look_up(name)?).id))
        .collect::<Result<_>>()?;
    if settings.outputs_effects {
        outputs.push(scope.facts.borrow().after_effects(b.scalar(DType::Bool, 1.0)).id);
    }
    let slot = |name: &str| state.iter().position(|slot| slot.port.name == name);
    let updates = variables
        .iter()
        .filter_map(|(name, last)| Some((slot(name)?, scope.look_up(last).ok()?.id)));
    // Runs that update state take turns, so keys that nothing reads stay as they are.
    let is_drawn =
        |&(slot, _): &(usize, ValueId)| b.graph().use_counts()[state[slot].port.value.index()] > 1;
    let updates = updates
        .chain(random.filter(is_drawn))
        .map(|(slot, value)| whaam_ir::StateUpdate { slot, value })
        .collect();
    let entry = Entry { feeds: (0..feeds.len()).collect(), outputs, updates, evaluates: false };
    let names = scope
        .names
        .keys()
        .filter_map(|&name| Some((name.into(), scope.look_up(name).ok()?.id)))
        .collect();
    let guards = Guards { ports: feeds.clone(), forms, values: context.guards.take() };
    let program = Program { graph: b.finish(&[])?, feeds, state, entries: vec![entry] };
    Ok((
        Imported { program, guards, names, random: random.map(|update| update.0) },
        context.problems.as_ref().map(RefCell::take).unwrap_or_default(),
    ))
}
