//! Turns a model's inputs into the feeds of a program, and records what was assumed about them.
//!
//! Most models declare enough for one program to serve all inputs. Where an input's rank is left
//! open, or its value decides an axis, the program is specialised to the inputs at hand. [`Guards`]
//! then tell a session whether later inputs can use that program or need another import.

use whaam_ir::{
    Bindings, Dim, Port, Result, TensorType, TensorView, Val, bail, element_count, error,
};

use crate::file::declared::unnamed_axis;
use crate::import::partial_type::PartialType;
use crate::import::scope::Scope;
use crate::import::static_values::StaticValue;
use crate::proto::{ValueInfoProto, text};
use crate::{Assume, Declared, Document};

/// What the inputs of a program must have in common with those that it was imported for.
pub struct Guards {
    pub(super) ports: Vec<Port>,
    pub(super) open_types: Vec<ObservedType>,
    pub(super) values: Vec<ObservedValue>,
}

/// The ranks that were seen in an input whose declaration leaves some open.
pub(crate) struct ObservedType {
    input: String,
    ty: PartialType,
}

/// The number that a formula over the inputs' lengths and values was seen to have.
pub(crate) struct ObservedValue {
    pub dim: Dim,
    pub value: i64,
}

impl Guards {
    /// Whether the program is valid for `feeds`.
    pub fn hold(&self, feeds: &[(&str, TensorView<'_>)]) -> bool {
        let mut bindings = Bindings::default();
        for port in &self.ports {
            if let Some(feed) = find_feed(feeds, &port.name) {
                bindings.observe(port, feed);
            }
        }
        let same_ranks = |observed: &ObservedType| {
            find_feed(feeds, &observed.input).is_some_and(|feed| ranks_of(feed) == observed.ty)
        };
        let same_value = |observed: &ObservedValue| {
            bindings.eval(observed.dim).is_ok_and(|found| found == observed.value.into())
        };
        self.open_types.iter().all(same_ranks) && self.values.iter().all(same_value)
    }
}

fn find_feed<'f>(feeds: &'f [(&str, TensorView<'f>)], name: &str) -> Option<&'f TensorView<'f>> {
    let (_, feed) = feeds.iter().find(|(feed_name, _)| *feed_name == name)?;
    Some(feed)
}

/// The element type and the rank of `feed`, and what its items have in common.
fn ranks_of(feed: &TensorView<'_>) -> PartialType {
    let mut common: Option<PartialType> = None;
    for item in feed.items().iter().flatten() {
        let item_type = ranks_of(&item.view());
        common = Some(match common {
            // Items of different element types are refused when the program runs.
            Some(so_far) => so_far.join(&item_type).unwrap_or(so_far),
            None => item_type,
        });
    }
    let axes = Some(vec![None; feed.shape().len()]);
    PartialType { dtype: feed.dtype(), axes, item: common.map(Box::new) }
}

/// The inputs of a program that a caller gives.
pub(super) struct Feeds {
    pub ports: Vec<Port>,
    pub open_types: Vec<ObservedType>,
}

impl Feeds {
    /// Adds each of the model's inputs to the builder of `scope`, and defines its name there.
    pub fn declare<'g>(scope: &mut Scope<'g, '_>, document: &'g Document) -> Result<Self> {
        let mut feeds = Self { ports: Vec::new(), open_types: Vec::new() };
        for input in document.input_protos() {
            let name = text(&input.name);
            feeds.add(scope, input).map_err(|error| error.within(format!("input '{name}'")))?;
        }
        Ok(feeds)
    }

    fn add<'g>(&mut self, scope: &mut Scope<'g, '_>, input: &'g ValueInfoProto) -> Result<()> {
        let name = text(&input.name);
        let assume = scope.context.settings.assume;
        let mut partial = input.r#type.partial_type()?;
        if partial.has_open_rank() {
            let observed = observe_ranks(name, assume)?;
            partial = partial.with_ranks_from(Some(&observed));
            self.open_types.push(ObservedType { input: name.into(), ty: observed });
        }

        let ty = Declared::of(input).ty().unwrap_or_else(|| {
            let rank = partial.axes.as_ref().map_or(0, Vec::len);
            let shape: Vec<_> = (0..rank).map(|axis| unnamed_axis(name, axis)).collect();
            TensorType::new(partial.dtype, shape)
        });
        let value = scope.with_partial_type(scope.b.input(ty.clone()), &partial);
        track_elements(scope, name, value);
        scope.define(name, value);

        let port = Port { name: name.into(), ty, value: value.id };
        if let Assume::Inputs(samples) = assume
            && let Some(sample) = find_feed(samples, name)
        {
            scope.context.samples.borrow_mut().observe(&port, sample);
        }
        self.ports.push(port);
        Ok(())
    }
}

/// The ranks of the input called `name`, for a model that does not declare them.
fn observe_ranks(name: &str, assume: Assume<'_>) -> Result<PartialType> {
    let Assume::Inputs(samples) = assume else {
        let error = error!(Unsupported, "it declares no rank, which training needs");
        return Err(error.awaiting_inputs());
    };
    match find_feed(samples, name) {
        Some(sample) => Ok(ranks_of(sample)),
        None => bail!(Input, "it is missing"),
    }
}

/// A short vector of integers may be a shape, so each of its elements gets a symbol.
fn track_elements(scope: &Scope<'_, '_>, name: &str, input: Val<'_>) {
    if let Some(count) = element_count(&input.shape()).size()
        && input.rank() <= 1
        && Dim::follows(input.dtype(), count)
    {
        let dims = (0..count).map(|index| Dim::element(name, index)).collect();
        scope.facts.borrow_mut().declare(input, StaticValue::data(dims));
    }
}
