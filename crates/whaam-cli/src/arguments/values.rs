//! Parses the arguments whose values have a form of their own. Clap prints the errors as wrong usage.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use whaam::{JobOptions, Loss, Optimizer, Tensor};

/// The value of `--validation`.
#[derive(Clone)]
pub(crate) enum Validation {
    Path(PathBuf),
    Share(f64),
}

/// The value of `--set`.
#[derive(Clone)]
pub(super) struct FixedInput {
    pub name: String,
    pub value: Tensor,
}

/// The value of `--loss-weight`.
#[derive(Clone)]
pub(super) struct LossWeight {
    pub output: String,
    pub weight: f64,
}

pub(super) fn loss_weight(text: &str) -> Result<LossWeight, &'static str> {
    let (output, weight) = text.rsplit_once('=').ok_or("expected OUTPUT=X")?;
    Ok(LossWeight { output: output.into(), weight: non_negative(weight)? })
}

pub(super) fn validation(text: &str) -> Result<Validation, &'static str> {
    match text.parse::<f64>() {
        Ok(share) if share > 0.0 && share < 1.0 => Ok(Validation::Share(share)),
        // A folder of images may well be called 2024.
        Ok(_) if !Path::new(text).exists() => Err("a fraction must be above 0 and below 1"),
        Err(_) if text.ends_with('%') && !Path::new(text).exists() => {
            Err("write a share as a fraction, such as 0.2")
        }
        _ => Ok(Validation::Path(text.into())),
    }
}

/// Reads `INPUT=VALUE`. The library converts the numbers to the input's type.
pub(super) fn fixed_input(text: &str) -> Result<FixedInput, &'static str> {
    const EXPECTED: &str = "expected a number, true, false, or a list such as 0.5,1";

    let (name, list) = text.rsplit_once('=').ok_or("expected INPUT=VALUE")?;
    let items: Vec<_> = list.trim_matches(['[', ']']).split(',').map(str::trim).collect();
    let numbers: Option<Vec<_>> = items.iter().copied().map(number_or_bool).collect();
    let numbers = numbers.ok_or(EXPECTED)?;
    let shape = [items.len()];

    // A float64 would round a long integer, such as a seed.
    let has_long = numbers.iter().any(|number| number.abs() >= 2_f64.powi(53));
    let value = if has_long && let Some(integers) = parse_all::<i64>(&items) {
        Tensor::new(&integers, &shape)
    } else if has_long && let Some(integers) = parse_all::<u64>(&items) {
        Tensor::new(&integers, &shape)
    } else {
        Tensor::new(&numbers, &shape)
    };
    Ok(FixedInput { name: name.into(), value: value.map_err(|_| EXPECTED)? })
}

fn parse_all<T: FromStr>(items: &[&str]) -> Option<Vec<T>> {
    items.iter().map(|item| item.parse().ok()).collect()
}

fn number_or_bool(text: &str) -> Option<f64> {
    match text.to_lowercase().parse::<bool>() {
        Ok(truth) => Some(f64::from(truth)),
        Err(_) => text.parse().ok().filter(|number: &f64| !number.is_nan()),
    }
}

pub(super) fn non_negative(text: &str) -> Result<f64, &'static str> {
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() && number >= 0.0 => Ok(number),
        _ => Err("expected a number, at least 0"),
    }
}

/// `text`, if it is the name of a loss, alone or after `OUTPUT=`.
pub(super) fn loss_name(text: &str) -> whaam::Result<String> {
    let name = text.rsplit_once('=').map_or(text, |(_, name)| name);
    if !JobOptions::task_loss_names().contains(&name) {
        Loss::from_name(name, "")?;
    }
    Ok(text.into())
}

pub(super) fn loss_help() -> String {
    let names = [Loss::names(), JobOptions::task_loss_names()].concat();
    format!(
        "{}; or OUTPUT=NAME for each of several outputs [default: as trained, or what the labels call for]",
        one_of(&names)
    )
}

pub(super) fn task_help() -> String {
    let names = one_of(&JobOptions::task_names());
    format!("What the model is taught: {names} [default: as the model and the data show]")
}

pub(super) fn optimizer_help() -> String {
    one_of(&Optimizer::names()).to_lowercase()
}

/// The names as a choice: "a, b or c".
fn one_of(names: &[&str]) -> String {
    match names {
        [others @ .., last] if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}
