//! Losses, optimisers, schedules and adapters. Each is an object with the arguments of its Python
//! class, whose name is under the key `type`.

use serde::Deserialize;
use serde_json::{Map, Value};
use whaam::{LoRA, Loss, LossArgument, Optimizer, Result, Schedule};
use whaam_ir::{bail, error};

use super::Keywords;

const DEFAULT_LORA_RANK: usize = 8;
const DEFAULT_GAMMA: f64 = 0.1;

/// Reads the object `value` of the option `key`, which `read` must use up.
fn object<T>(key: &str, value: Value, read: impl FnOnce(&mut Keywords) -> Result<T>) -> Result<T> {
    let mut keywords = Keywords::deserialize(&value)
        .map_err(|_| error!(Options, "{key} cannot be {value}; expected an object"))?;
    let result = read(&mut keywords).map_err(|error| error.within(key))?;
    keywords.finish().map_err(|error| error.within(key))?;
    Ok(result)
}

/// Overwrites `default` if `key` is given.
fn replace<T: for<'de> Deserialize<'de>>(
    keywords: &mut Keywords,
    key: &str,
    default: &mut T,
) -> Result<()> {
    if let Some(value) = keywords.take(key)? {
        *default = value;
    }
    Ok(())
}

/// The option `key`, which is the name of a tensor to sum, or a loss.
pub(crate) fn loss(key: &str, value: Value) -> Result<Loss> {
    if let Some(tensor) = value.as_str() {
        return Ok(tensor.into());
    }
    object(key, value, |keywords| {
        let name: String = keywords.require("type")?;
        let mut loss = Loss::from_name(&name, keywords.require::<String>("output")?)?;
        if let Some(labels) = keywords.take::<String>("labels")? {
            loss = loss.labels(labels);
        }
        for (key, argument) in loss.arguments_mut() {
            match argument {
                LossArgument::Axis(default) => replace(keywords, key, default)?,
                LossArgument::Class(default) => replace(keywords, key, default)?,
                LossArgument::Number(default) => replace(keywords, key, default)?,
                LossArgument::Numbers(default) => replace(keywords, key, default)?,
                LossArgument::Input(default) => replace(keywords, key, default)?,
                _ => {}
            }
        }
        Ok(loss)
    })
}

pub(crate) fn optimizer(value: Value) -> Result<Optimizer> {
    object("optimizer", value, |keywords| {
        let defaults = Optimizer::from_name(&keywords.require::<String>("type")?)?;
        let groups: Map<String, Value> = keywords.take("groups")?.unwrap_or_default();
        let mut optimizer = with_arguments(defaults.clone(), keywords)?;
        for (pattern, arguments) in groups {
            let group =
                object(&pattern, arguments, |keywords| with_arguments(defaults.clone(), keywords))?;
            optimizer = optimizer.group(pattern, group);
        }
        Ok(optimizer)
    })
}

/// Takes all that is left of `keywords`. A trainer checks their names and ranges.
fn with_arguments(mut optimizer: Optimizer, keywords: &mut Keywords) -> Result<Optimizer> {
    if let Some([first, second]) = keywords.take::<[f64; 2]>("betas")? {
        optimizer = optimizer.argument("beta1", first).argument("beta2", second);
    }
    for (name, value) in std::mem::take(&mut keywords.0) {
        let Some(number) = value.as_f64().or(value.as_bool().map(f64::from)) else {
            bail!(Options, "{name} cannot be {value}; expected a number");
        };
        optimizer = optimizer.argument(name, number);
    }
    Ok(optimizer)
}

pub(crate) fn schedule(value: Value) -> Result<Schedule> {
    object("schedule", value, |keywords| {
        let name: String = keywords.require("type")?;
        let mut schedule;
        if name.eq_ignore_ascii_case("step") {
            let gamma = keywords.take("gamma")?.unwrap_or(DEFAULT_GAMMA);
            schedule = Schedule::step(keywords.require("every")?, gamma);
        } else {
            schedule = Schedule::from_name(&name, 1, 1.0)?;
            if let Some(steps) = keywords.take("steps")? {
                schedule = schedule.steps(steps);
            }
        }
        Ok(schedule.warmup(keywords.take("warmup")?.unwrap_or(0)))
    })
}

pub(crate) fn lora(value: Value) -> Result<LoRA> {
    object("lora", value, |keywords| {
        let mut lora = LoRA::new(keywords.take("rank")?.unwrap_or(DEFAULT_LORA_RANK));
        if let Some(alpha) = keywords.take("alpha")? {
            lora = lora.alpha(alpha);
        }
        for pattern in keywords.take_texts("targets")? {
            lora = lora.target(pattern);
        }
        Ok(lora)
    })
}
