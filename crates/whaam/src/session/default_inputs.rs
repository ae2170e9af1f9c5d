//! Supplies the inputs that a batch may lack.
//!
//! A decoder that was exported for generation takes a KV cache and positions, which a data set of
//! texts does not hold. They are made here from the batch's tokens and mask, and so are a language
//! model's labels. The user can fix the value of any other input.

use whaam_data::{BatchOptions, Column};
use whaam_edit::DecoderRole;
use whaam_ir::{
    Bindings, DType, Dim, IGNORED_LABEL, Port, Tensor, TensorType, TensorView, ensure, error,
};

use crate::Result;
use crate::data::checks::first_changed;
use crate::tensor::{EngineFeed, NamedTensor, as_engine_feed, find_input};

/// The input that picks the branch of a decoder that Optimum has merged.
pub(crate) const CACHE_SWITCH: &str = "use_cache_branch";

/// Knows how to make some of a program's inputs.
#[derive(Clone, Default)]
pub(crate) struct DefaultInputs {
    /// All of the program's inputs, whose shapes decide how often a fixed value is repeated.
    ports: Vec<Port>,
    /// Where two are for the same input, the first counts.
    defaults: Vec<DefaultInput>,
    /// The model's inputs that were compiled in, and so are none of the program's.
    pub constants: Vec<NamedTensor>,
}

#[derive(Clone)]
struct DefaultInput {
    port: Port,
    value: DefaultValue,
    /// What the names of its tokens and mask start with, as in `decoder_input_ids`.
    prefix: String,
}

#[derive(Clone)]
enum DefaultValue {
    /// What the user has set.
    Fixed(Tensor),
    /// False, for the [`CACHE_SWITCH`].
    SwitchedOff,
    /// `batch` is the first axis of the tokens.
    EmptyCache {
        batch: Option<Dim>,
    },
    Positions,
    /// The tokens themselves, with padding ignored.
    TokenLabels,
}

impl DefaultInputs {
    /// For a program with the inputs `ports`, of which the user has `fixed` some.
    pub fn new(ports: &[Port], fixed: &[NamedTensor]) -> Result<Self> {
        let mut defaults = Vec::new();
        // In reverse, so that the last value given for an input counts.
        for NamedTensor { name, tensor } in fixed.iter().rev() {
            let port = ports.iter().find(|port| port.name == *name).ok_or_else(|| {
                let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
                error!(Options, "there is no input '{name}' to fix; the inputs are {names:?}")
            })?;
            let value = DefaultValue::Fixed(converted(name, tensor, port.ty.dtype)?);
            defaults.push(DefaultInput { port: port.clone(), value, prefix: String::new() });
        }

        for tokens in ports {
            let Some(prefix) = tokens.name.strip_suffix("input_ids") else { continue };
            for port in ports {
                let name = port.name.strip_prefix(prefix);
                let value = match name.and_then(|name| DecoderRole::of(name, port.ty.rank())) {
                    Some(DecoderRole::CacheSwitch) => DefaultValue::SwitchedOff,
                    Some(DecoderRole::Positions) => DefaultValue::Positions,
                    Some(DecoderRole::Past) => {
                        DefaultValue::EmptyCache { batch: tokens.ty.shape.first().copied() }
                    }
                    _ => continue,
                };
                defaults.push(DefaultInput { port: port.clone(), value, prefix: prefix.into() });
            }
        }
        Ok(Self { ports: ports.into(), defaults, constants: Vec::new() })
    }

    /// Notes the inputs that were compiled in, so that data with other values for them is refused.
    pub fn with_constants(self, constants: &[NamedTensor]) -> Self {
        Self { constants: constants.into(), ..self }
    }

    /// Also makes the labels of a language model, which go to `port`.
    pub fn add_token_labels(&mut self, port: &Port) {
        let value = DefaultValue::TokenLabels;
        self.defaults.push(DefaultInput { port: port.clone(), value, prefix: String::new() });
    }

    /// Whether it can make the input called `name`.
    pub fn provides(&self, name: &str) -> bool {
        self.defaults.iter().any(|default| default.port.name == name)
    }

    /// The names of the inputs from whose values it makes others.
    pub fn sources(&self) -> Vec<String> {
        let mut sources = Vec::new();
        for DefaultInput { value, prefix, .. } in &self.defaults {
            if matches!(value, DefaultValue::Positions | DefaultValue::TokenLabels) {
                sources.extend([format!("{prefix}input_ids"), format!("{prefix}attention_mask")]);
            }
        }
        sources
    }

    /// Whether the user has fixed the value of the input called `name`.
    pub fn is_fixed(&self, name: &str) -> bool {
        let default = self.defaults.iter().find(|default| default.port.name == name);
        default.is_some_and(|default| matches!(default.value, DefaultValue::Fixed(_)))
    }

    /// What it makes up for data that `has` only some inputs, in words.
    pub fn describe(&self, has: impl Fn(&str) -> bool) -> Option<String> {
        let mut made = Vec::new();
        let mut cache_inputs = Vec::new();
        for DefaultInput { port, value, .. } in &self.defaults {
            let name = &port.name;
            if has(name) || self.is_fixed(name) {
                continue;
            }
            match value {
                DefaultValue::SwitchedOff => made.push(format!("'{name}' as false")),
                DefaultValue::Positions => made.push(format!("'{name}' counted from 0")),
                DefaultValue::EmptyCache { .. } => cache_inputs.push(name),
                DefaultValue::Fixed(_) | DefaultValue::TokenLabels => {}
            }
        }
        match cache_inputs[..] {
            [] => {}
            [only] => made.push(format!("'{only}' as an empty cache")),
            [first, .., last] => made.push(format!("'{first}' to '{last}' as an empty cache")),
        }
        if made.is_empty() {
            return None;
        }
        Some(format!("Feeding what the data lacks: {}. --set gives other values", made.join(", ")))
    }

    /// The `given` inputs, and all that can be added to them.
    pub fn complete(&self, mut given: Vec<NamedTensor>) -> Result<Vec<NamedTensor>> {
        let added = self.missing(&as_engine_feed(&given), &|_| true)?;
        given.extend(added);
        Ok(given)
    }

    /// Makes the inputs that `feed` lacks, if their name `is_needed`.
    pub fn missing(
        &self,
        feed: &EngineFeed<'_>,
        is_needed: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<NamedTensor>> {
        let mut made: Vec<NamedTensor> = Vec::new();
        for default in &self.defaults {
            let name = &default.port.name;
            let is_there =
                find_input(feed, name).is_some() || made.iter().any(|input| input.name == *name);
            if is_there || !is_needed(name) {
                continue;
            }
            if let Some(tensor) = self.make(default, feed)? {
                made.push(NamedTensor::new(name, tensor));
            }
        }
        Ok(made)
    }

    /// The value of `default` beside `feed`, unless that lacks the tokens to make it from.
    fn make(&self, default: &DefaultInput, feed: &EngineFeed<'_>) -> Result<Option<Tensor>> {
        let ty = &default.port.ty;
        let matrix = |name: &str| {
            let input = find_input(feed, &format!("{}{name}", default.prefix));
            input.filter(|input| input.shape().len() == 2)
        };
        let mask = matrix("attention_mask");
        let tensor = match (&default.value, matrix("input_ids")) {
            (DefaultValue::Fixed(value), _) => {
                repeated(&default.port.name, value, ty, &mut self.lengths_in(feed))?
            }
            (DefaultValue::SwitchedOff, _) => {
                let off = Tensor::zeros(ty.dtype, &[])?;
                repeated(&default.port.name, &off, ty, &mut self.lengths_in(feed))?
            }
            // The engine will name the input that is missing.
            (_, None) => return Ok(None),
            (&DefaultValue::EmptyCache { batch }, Some(tokens)) => {
                empty_cache(ty, batch, tokens.shape()[0])?
            }
            (DefaultValue::Positions, Some(tokens)) => {
                let positions = places(tokens, mask).into_iter().map(|place| place.position);
                Tensor::from_integers(ty.dtype, tokens.shape(), positions)?
            }
            (DefaultValue::TokenLabels, Some(tokens)) => token_labels(ty.dtype, tokens, mask)?,
        };
        Ok(Some(tensor))
    }

    /// The lengths that `feed` gives to the symbolic axes.
    fn lengths_in(&self, feed: &EngineFeed<'_>) -> Bindings {
        let mut bindings = Bindings::default();
        for port in &self.ports {
            if let Some(given) = find_input(feed, &port.name) {
                bindings.observe(port, given);
            }
        }
        bindings
    }
}

/// `value` as `dtype`, if that keeps it but for the rounding of floats.
pub(crate) fn converted(name: &str, value: &Tensor, dtype: DType) -> Result<Tensor> {
    let result = value.view().cast(dtype)?;
    let must_be_exact = !dtype.is_float() && dtype.is_plain() && value.dtype().is_plain();
    ensure!(
        !must_be_exact || first_changed(value, dtype)?.is_none(),
        Options,
        "the fixed value of '{name}' does not fit {dtype}"
    );
    Ok(result)
}

/// `value` repeated along the leading axes of `ty`. An axis that nothing decides keeps its length.
pub(crate) fn repeated(
    name: &str,
    value: &Tensor,
    ty: &TensorType,
    bindings: &mut Bindings,
) -> Result<Tensor> {
    let value_shape: Vec<_> = value.shape().iter().copied().skip_while(|&len| len == 1).collect();
    let leading_axes = ty.rank().saturating_sub(value_shape.len());

    let mut shape = Vec::new();
    for (axis, &dim) in ty.shape.iter().enumerate() {
        let undecided = if axis < leading_axes { 1 } else { value_shape[axis - leading_axes] };
        shape.push(bindings.eval(dim).ok().and_then(Dim::size).unwrap_or(undecided));
    }
    ensure!(
        shape.ends_with(&value_shape),
        Input,
        "input '{name}': expected {ty}, found the fixed value {}",
        value.ty()
    );

    let single_row = value.reshaped(&[1, value.count()])?;
    let copies = shape[..leading_axes].iter().product();
    Column::take(&single_row, &vec![0; copies], BatchOptions::default())?.reshaped(&shape)
}

/// A KV cache of no positions. The batch is on the axis that is named like the tokens' `batch`, or else
/// on the first of several open ones.
fn empty_cache(ty: &TensorType, batch: Option<Dim>, batch_size: usize) -> Result<Tensor> {
    let mut shape: Vec<_> = ty.shape.iter().map(|dim| dim.size().unwrap_or(0)).collect();
    let open_axes: Vec<_> =
        (0..ty.rank()).filter(|&axis| ty.shape[axis].size().is_none()).collect();
    if let Some(&batch_axis) = open_axes.iter().find(|&&axis| Some(ty.shape[axis]) == batch) {
        shape[batch_axis] = batch_size;
    } else if let [batch_axis, _, ..] = open_axes[..] {
        shape[batch_axis] = batch_size;
    }
    Tensor::zeros(ty.dtype, &shape)
}

fn token_labels(
    dtype: DType,
    tokens: &TensorView<'_>,
    mask: Option<&TensorView<'_>>,
) -> Result<Tensor> {
    let mut labels = tokens.integers();
    for (label, place) in labels.iter_mut().zip(places(tokens, mask)) {
        // A text's first token would be predicted from nothing, or from padding.
        if place.is_padding || place.position == 0 {
            *label = IGNORED_LABEL.into();
        }
    }
    Tensor::from_integers(dtype, tokens.shape(), labels)
}

/// Where a token stands in its text.
struct Place {
    /// How many tokens that are no padding come before it.
    position: i128,
    is_padding: bool,
}

/// The place of each of `tokens`. A mask that is longer than they are starts with the cache.
fn places(tokens: &TensorView<'_>, mask: Option<&TensorView<'_>>) -> Vec<Place> {
    let rows = tokens.shape()[0];
    let length = tokens.shape()[1];
    let mask = mask.filter(|mask| mask.shape()[0] == rows && mask.shape()[1] >= length);
    let mask_length = mask.map_or(length, |mask| mask.shape()[1]);
    let mask_values = mask.map_or_else(|| vec![1.0; rows * length], TensorView::floats);
    let cached = mask_length - length;

    let mut places = Vec::with_capacity(rows * length);
    for row in mask_values.chunks(mask_length.max(1)) {
        let mut position = 0;
        for (column, &value) in row.iter().enumerate() {
            let is_padding = value == 0.0;
            if column >= cached {
                places.push(Place { position, is_padding });
            }
            position += i128::from(!is_padding);
        }
    }
    places
}
