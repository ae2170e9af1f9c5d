//! Turns a model, a loss, an optimiser and options into a trainer.

use std::collections::HashMap;

use whaam_ir::{Port, Program, ensure};
use whaam_onnx::Parameter;
use whaam_train::{EntryPoint, LabelKind, StepSettings, TrainableWeight};

use crate::model::metadata::json;
use crate::session::default_inputs::Filler;
use crate::tensor::Optionals;
use crate::trainer::distributed::{CompiledStep, Ranks};
use crate::trainer::labels::LabelInput;
use crate::trainer::loss::custom::Labelled;
use crate::trainer::position::Clock;
use crate::trainer::selection::parameters_matching;
use crate::trainer::training_model::TrainingModel;
use crate::{Loss, Model, Optimizer, Options, Result, Trainer};

/// The parameters that training gives new values, each with its slot.
fn changing(parameters: &[Parameter], program: &Program) -> Vec<(Parameter, usize)> {
    let slots: HashMap<_, _> =
        program.state.iter().enumerate().rev().map(|(at, slot)| (&slot.port.name, at)).collect();
    let changing = parameters.iter().filter(|parameter| parameter.changes());
    changing
        .filter_map(|parameter| Some((parameter.clone(), *slots.get(&parameter.name)?)))
        .collect()
}

/// The slot and the group of each weight that trains. Those that no pattern matches are the last group.
fn grouped(
    optimizer: &Optimizer,
    parameters: &[Parameter],
    weights: &[(Parameter, usize)],
) -> Result<Vec<TrainableWeight>> {
    let mut groups = HashMap::new();
    for (group, pattern) in optimizer.group_patterns().into_iter().enumerate().rev() {
        let matched = parameters_matching(pattern, parameters)?;
        groups.extend(matched.into_iter().map(|at| (&parameters[at].name, group)));
    }
    let group = |own: &Parameter| {
        groups.get(&own.name).copied().unwrap_or(optimizer.group_patterns().len())
    };
    Ok(weights
        .iter()
        .filter(|own| own.0.trainable)
        .map(|own| TrainableWeight { slot: own.1, group: group(&own.0) })
        .collect())
}

fn label_input(ports: &[Port], (loss, class_count): Labelled) -> Option<LabelInput> {
    let port = ports
        .iter()
        .find(|port| port.name == loss.labels && loss.kind.labels() != LabelKind::None)?;
    let are_tokens = loss.kind.labels() == LabelKind::Tokens;
    Some(LabelInput { port: port.clone(), class_count, are_tokens })
}

fn unreached_warning(weights: &[(Parameter, usize)], trained: &[usize]) -> Option<String> {
    let unreached =
        weights.iter().filter(|own| own.0.trainable && trained.binary_search(&own.1).is_err());
    let names = Vec::from_iter(unreached.map(|own| own.0.name.as_str()));
    (!names.is_empty())
        .then(|| format!("no gradient reaches {}, so they stay as they are", names.join(", ")))
}

impl Trainer {
    /// Compiles `model` with the default options.
    pub fn new(
        model: &Model,
        loss: impl Into<Loss>,
        optimizer: impl Into<Optimizer>,
    ) -> Result<Self> {
        Self::with_options(model, loss, optimizer, &Options::new())
    }

    /// Compiles `model`.
    pub fn with_options(
        model: &Model,
        loss: impl Into<Loss>,
        optimizer: impl Into<Optimizer>,
        options: &Options,
    ) -> Result<Self> {
        let loss = loss.into();
        let trainer = Self::for_evaluation(model, &loss, &optimizer.into(), options)?;
        let judged =
            if loss.1.is_some() { "the loss".into() } else { format!("'{}'", loss.0.output) };
        let hint = match model.document.op_counts().keys().any(|op| op.starts_with("TreeEnsemble"))
        {
            true => ". Trees have no weights that gradients can change",
            false => "",
        };
        ensure!(
            !trainer.trained.is_empty(),
            Options,
            "there is nothing to train: no trainable parameter affects {judged}{hint}"
        );
        Ok(trainer)
    }

    /// Like [`with_options`](Self::with_options), but the model may have nothing to train.
    #[doc(hidden)]
    pub fn for_evaluation(
        model: &Model,
        loss: &Loss,
        optimizer: &Optimizer,
        options: &Options,
    ) -> Result<Self> {
        let (accumulate, groups) = (options.accumulate.unwrap_or(1), optimizer.resolved()?);
        ensure!(accumulate > 0, Options, "accumulate must be at least 1");
        let schedule = options
            .schedule
            .map(|schedule| schedule.0.validate().map(|()| schedule.0))
            .transpose()?;

        let ranks = Ranks::join(model, options, &loss.0, &groups)?;

        // Training adds to a working copy, and the export starts from the repaired graph.
        let (mut skeleton, repairs) = model.repaired(options.repair)?;
        let TrainingModel { model: working, loss, labelled, adapters, baked, tracks_statistics } =
            TrainingModel::new(model, &skeleton, loss, options)?;
        let (outputs, parameters) = (options.output_names(model), &working.table.parameters);
        let wanted = [&outputs[..], std::slice::from_ref(&loss.output)].concat();
        let program = options.import_to_train(&working, &wanted, ranks.replicas())?;
        let program = options.passes()?.prepare(ranks.adapt(program)?)?;

        let weights = changing(parameters, &program);
        let is_baked = |name: &str| baked.iter().any(|own| own.0 == name);
        let settings = StepSettings {
            loss: loss.clone(),
            model_inputs: model.inputs().iter().filter(|input| !is_baked(&input.name)).count(),
            groups: groups.clone(),
            trainable: grouped(optimizer, parameters, &weights)?,
            accumulates: accumulate > 1,
            clip_norm: options.clip_norm,
        };
        let CompiledStep { engine, trained, class_count } =
            ranks.compile_step(program, &settings, options)?;

        let (added, mut factors) = (&parameters[skeleton.table.parameters.len()..], HashMap::new());
        for (weight, slot) in &weights {
            match added.iter().position(|own| own.name == weight.name) {
                Some(factor) => factors.extend([(*slot, factor)]),
                None => skeleton.document.release(weight),
            }
        }

        let Program { feeds, entries, .. } = engine.program();
        let ports = &feeds[..feeds.len() - 1];
        let labelled = labelled.filter(|_| loss.kind.labels() == LabelKind::None);
        let labels = label_input(ports, labelled.unwrap_or((loss.clone(), class_count)));
        let fixed: Vec<_> = options.fixed.iter().filter(|own| !is_baked(&own.0)).cloned().collect();
        let mut filler = Filler::new(ports, &fixed)?;
        if let Some(labels) = labels.as_ref().filter(|labels| labels.are_tokens) {
            filler.add_labels(&labels.port);
        }
        let needed = entries[EntryPoint::Evaluate as usize].feeds.iter().map(|&at| &ports[at]);
        let is_label =
            |own: &Port| labels.as_ref().is_some_and(|labels| labels.port.name == own.name);
        let inputs = needed.filter(|own| !is_label(own)).cloned().collect();

        let mut warnings = Vec::from_iter(unreached_warning(&weights, &trained));
        if ranks.are_many() && tracks_statistics {
            let warning = "BatchNorm sees only a part of each batch, so results depend on the number of ranks";
            warnings.push(warning.into());
        }
        Ok(Self {
            warnings,
            ranks,
            clock: Clock {
                lr: groups[groups.len() - 1].get("lr"),
                schedule,
                seed: options.seed,
                ..Clock::default()
            },
            op_counts: json(&model.document.op_counts()),
            optionals: Optionals::of(model),
            model: skeleton,
            kind: loss.kind,
            best: Vec::new(),
            resumes: false,
            engine,
            groups,
            inputs,
            labels,
            filler,
            baked,
            outputs,
            weights,
            trained,
            adapters,
            factors,
            accumulate,
            repairs,
        })
    }
}
