//! Reads PEFT's `adapter_config.json`.
//!
//! An option that could change the result is either followed or refused by name. That includes those
//! that PEFT adds later, unless they are switched off.

use serde_json::Value;
use whaam_ir::{bail, ensure, error};
use whaam_onnx::Pattern;

use crate::Result;

/// What PEFT takes for a rank or an alpha that is not given.
const DEFAULT_RANK_AND_ALPHA: f64 = 8.0;

/// The options that this file reads.
const FOLLOWED: [&str; 12] = [
    "peft_type",
    "r",
    "lora_alpha",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "init_lora_weights",
];

/// The options that do not change what a finished adapter computes.
const IGNORED: [&str; 12] = [
    "task_type",
    "auto_mapping",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "lora_dropout",
    "fan_in_fan_out",
    "megatron_core",
    "qalora_group_size",
    "runtime_config",
    "eva_config",
];

/// The named ways to start an adapter that leave the model's own weights as they are.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub(super) struct Config {
    rank: PerModule,
    alpha: PerModule,
    /// Whether alpha is divided by the root of the rank.
    is_rank_stabilised: bool,
    /// Every module whose name ends in one of these has an adapter. It is empty if that is not known.
    complete_targets: Vec<String>,
}

/// A number that some modules have another value of.
struct PerModule {
    default: f64,
    /// The first that matches counts.
    exceptions: Vec<(Pattern, f64)>,
}

impl PerModule {
    fn read(config: &Value, name: &str, exceptions_name: &str) -> Result<Self> {
        let positive = |name: &str, value: &Value| {
            let number = value.as_f64().filter(|&number| number > 0.0);
            number.ok_or_else(|| error!(Data, "{name} is {value}; expected a number above 0"))
        };
        let default = config.get(name).map(|value| positive(name, value)).transpose()?;

        let mut exceptions = Vec::new();
        if !is_off(&config[exceptions_name]) {
            let Some(patterns) = config[exceptions_name].as_object() else {
                bail!(Data, "{exceptions_name} is no object");
            };
            for (pattern, value) in patterns {
                let regex = Pattern::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                    error!(
                        Unsupported,
                        "{exceptions_name} has '{pattern}', which whaam cannot read"
                    )
                })?;
                exceptions.push((regex, positive(exceptions_name, value)?));
            }
        }
        Ok(Self { default: default.unwrap_or(DEFAULT_RANK_AND_ALPHA), exceptions })
    }

    fn of(&self, module: &str) -> f64 {
        let exception = self.exceptions.iter().find(|(regex, _)| regex.is_match(module));
        exception.map_or(self.default, |&(_, value)| value)
    }
}

impl Config {
    pub fn new(config: &Value) -> Result<Self> {
        let Some(options) = config.as_object() else { bail!(Data, "it is no JSON object") };
        let kind = &config["peft_type"];
        ensure!(kind == "LORA", Unsupported, "peft_type is {kind}, and whaam reads only \"LORA\"");
        for (name, value) in options {
            let is_supported = match name.as_str() {
                "bias" => value == "none",
                "init_lora_weights" => {
                    value.as_str().is_none_or(|start| PLAIN_STARTS.contains(&start))
                }
                name => FOLLOWED.contains(&name) || IGNORED.contains(&name) || is_off(value),
            };
            ensure!(is_supported, Unsupported, "{name} is {value}, which whaam does not support");
        }

        let mut complete_targets = Vec::new();
        if is_off(&config["exclude_modules"])
            && is_off(&config["layers_to_transform"])
            && let Some(targets) = config["target_modules"].as_array()
        {
            complete_targets.extend(targets.iter().filter_map(Value::as_str).map(String::from));
        }
        Ok(Self {
            rank: PerModule::read(config, "r", "rank_pattern")?,
            alpha: PerModule::read(config, "lora_alpha", "alpha_pattern")?,
            is_rank_stabilised: !is_off(&config["use_rslora"]),
            complete_targets,
        })
    }

    /// What the adapter of `module` is multiplied by. Its tensors have this `rank`.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f64> {
        let stated = self.rank.of(module);
        ensure!(
            stated == rank as f64,
            Data,
            "'{module}' has the rank {rank}, but its settings say {stated}"
        );
        let divisor = if self.is_rank_stabilised { stated.sqrt() } else { stated };
        Ok(self.alpha.of(module) / divisor)
    }

    /// Whether PEFT would be sure to give an adapter to a module of this name.
    pub fn targets(&self, module: &str) -> bool {
        self.complete_targets.iter().any(|target| ends_with_path(module, target))
    }
}

/// Whether `ending` is the last parts of the dotted `name`, or all of it.
pub(super) fn ends_with_path(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}

fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}
