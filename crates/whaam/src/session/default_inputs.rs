//! Supplies the inputs that a batch lacks: fixed values, an empty cache, positions and labels.

use whaam_ir::{
    Bindings, DType, Dim, IGNORED_LABEL, Port, Tensor, TensorType, TensorView, ensure, error,
};

use crate::Result;
use crate::tensor::InnerFeed;

/// The input that picks the branch of a decoder that Optimum has merged.
pub(crate) const CACHE_SWITCH: &str = "use_cache_branch";

#[derive(Clone)]
enum Fill {
    Fixed(Tensor),
    EmptyCache,
    Positions,
    /// The tokens, with padding ignored.
    Labels,
}

#[derive(Clone)]
struct Input {
    port: Port,
    fill: Fill,
    /// What the names of the tokens and the mask that go with it start with.
    prefix: String,
}

/// Knows how to make some of a program's inputs.
#[derive(Clone, Default)]
pub struct Filler {
    ports: Vec<Port>,
    inputs: Vec<Input>,
}

/// `value` as `dtype`, if that keeps it but for the rounding of floats.
pub(crate) fn converted(name: &str, value: &Tensor, dtype: DType) -> Result<Tensor> {
    let result = value.view().cast(dtype)?;
    let is_kept = dtype.is_float()
        || !dtype.is_plain()
        || !value.dtype().is_plain()
        || result.floats() == value.floats();
    ensure!(is_kept, Options, "the fixed value of '{name}' does not fit {dtype}");
    Ok(result)
}

/// `value` repeated along the leading axes of `ty`. An axis that nothing decides keeps its length.
pub(crate) fn repeated(
    name: &str,
    value: &Tensor,
    ty: &TensorType,
    bindings: &mut Bindings,
) -> Result<Tensor> {
    let own: Vec<_> = value.shape().iter().copied().skip_while(|&len| len == 1).collect();
    let leading = ty.rank().saturating_sub(own.len());
    let len = |(axis, &dim): (usize, &Dim)| {
        let decided = bindings.eval(dim).ok().and_then(Dim::size);
        decided.unwrap_or_else(|| axis.checked_sub(leading).map_or(1, |axis| own[axis]))
    };
    let shape: Vec<_> = ty.shape.iter().enumerate().map(len).collect();
    ensure!(
        shape.ends_with(&own),
        Input,
        "input '{name}': expected {ty}, found the fixed value {}",
        value.ty()
    );
    let rows = vec![0; shape[..leading].iter().product()];
    whaam_data::Column::take(&value.reshaped(&[1, value.count()])?, &rows, Default::default())?
        .reshaped(&shape)
}

impl Filler {
    /// For the inputs `ports`, of which some are `fixed`.
    pub fn new(ports: &[Port], fixed: &[(String, Tensor)]) -> Result<Self> {
        let names: Vec<_> = ports.iter().map(|port| &port.name).collect();
        let mut inputs = Vec::new();
        for (name, value) in fixed.iter().rev() {
            let port = ports.iter().find(|port| port.name == *name);
            let port = port.ok_or_else(|| {
                error!(Options, "there is no input '{name}' to fix; the inputs are {names:?}")
            })?;
            inputs.push(Input {
                port: port.clone(),
                fill: Fill::Fixed(converted(name, value, port.ty.dtype)?),
                prefix: String::new(),
            });
        }
        let prefixes: Vec<_> =
            names.iter().filter_map(|name| name.strip_suffix("input_ids")).collect();
        for (prefix, port) in
            prefixes.into_iter().flat_map(|prefix| ports.iter().map(move |port| (prefix, port)))
        {
            let fill = match port.name.strip_prefix(prefix) {
                Some(CACHE_SWITCH) => Fill::Fixed(Tensor::zeros(port.ty.dtype, &[])?),
                Some("position_ids") => Fill::Positions,
                Some(name) if name.starts_with("past") && port.ty.rank() >= 3 => Fill::EmptyCache,
                _ => continue,
            };
            inputs.push(Input { port: port.clone(), fill, prefix: prefix.into() });
        }
        Ok(Self { ports: ports.into(), inputs })
    }

    /// Also makes the labels of a language model, which go to `port`.
    pub(crate) fn add_labels(&mut self, port: &Port) {
        self.inputs.push(Input { port: port.clone(), fill: Fill::Labels, prefix: String::new() });
    }

    /// Whether it can make the input called `name`.
    pub fn fills(&self, name: &str) -> bool {
        self.inputs.iter().any(|input| input.port.name == name)
    }

    /// Calls `run` with the `given` inputs and all that it can add to them.
    pub fn complete<R>(
        &self,
        given: &[(String, Tensor)],
        run: impl FnOnce(&crate::Feed<'_>) -> Result<R>,
    ) -> Result<R> {
        let given = Vec::from_iter(given.iter().map(|(name, own)| (name.as_str(), own.view())));
        let added = self.missing(&given, |_| true)?;
        let all = given.into_iter().chain(added.iter().map(|(name, own)| (*name, own.view())));
        run(&Vec::from_iter(all.map(|(name, view)| (name, crate::TensorView(view)))))
    }

    /// Those of the inputs that `is_wanted` and `feed` lacks.
    pub(crate) fn missing(
        &self,
        feed: &InnerFeed<'_>,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<Vec<(&str, Tensor)>> {
        let find = |name: &str| feed.iter().find(|input| input.0 == name).map(|input| &input.1);
        let mut made: Vec<(&str, Tensor)> = Vec::new();
        for Input { port: Port { name, ty, .. }, fill, prefix } in &self.inputs {
            if find(name).is_some() || !is_wanted(name) || made.iter().any(|own| own.0 == name) {
                continue;
            }
            let [tokens, mask] = ["input_ids", "attention_mask"]
                .map(|own| find(&format!("{prefix}{own}")).filter(|own| own.shape().len() == 2));
            let value = match (fill, tokens) {
                (Fill::Fixed(value), _) => {
                    let mut bindings = Bindings::default();
                    self.ports.iter().for_each(|port| {
                        find(&port.name).into_iter().for_each(|given| bindings.observe(port, given))
                    });
                    repeated(name, value, ty, &mut bindings)?
                }
                // Running names the input that is missing.
                (_, None) => continue,
                (Fill::EmptyCache, Some(tokens)) => {
                    let mut open = [tokens.shape()[0]]
                        .into_iter()
                        .filter(|_| ty.shape.iter().filter(|dim| dim.size().is_none()).count() > 1);
                    let shape: Vec<_> = ty
                        .shape
                        .iter()
                        .map(|dim| dim.size().or_else(|| open.next()).unwrap_or(0))
                        .collect();
                    Tensor::zeros(ty.dtype, &shape)?
                }
                (Fill::Positions, Some(tokens)) => {
                    let positions = marks(tokens, mask).map(|(before, _)| before);
                    Tensor::from_integers(ty.dtype, tokens.shape(), positions)?
                }
                (Fill::Labels, Some(tokens)) => {
                    // The first token is predicted from nothing, or from padding.
                    let label = |((before, is_kept), token)| {
                        if is_kept && before > 0 { token } else { IGNORED_LABEL.into() }
                    };
                    Tensor::from_integers(
                        ty.dtype,
                        tokens.shape(),
                        marks(tokens, mask).zip(tokens.integers()).map(label),
                    )?
                }
            };
            made.push((name, value));
        }
        Ok(made)
    }
}

/// For each token, how many before it the mask keeps, and whether it keeps this one. A longer mask
/// starts with the cache.
fn marks(
    tokens: &TensorView<'_>,
    mask: Option<&TensorView<'_>>,
) -> impl Iterator<Item = (i128, bool)> + use<> {
    let (rows, len) = (tokens.shape()[0], tokens.shape()[1]);
    let mask = mask.filter(|mask| mask.shape()[0] == rows && mask.shape()[1] >= len);
    let (kept, width) =
        mask.map_or_else(|| (vec![1.0; rows * len], len), |mask| (mask.floats(), mask.shape()[1]));
    let row = |row: &[f64]| {
        let counted = row.iter().scan(0, |count, &kept| {
            Some((std::mem::replace(count, *count + i128::from(kept != 0.0)), kept != 0.0))
        });
        counted.skip(width - len).collect::<Vec<_>>()
    };
    kept.chunks(width.max(1)).flat_map(row).collect::<Vec<_>>().into_iter()
}
