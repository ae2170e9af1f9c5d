//! Turns a model, a loss, an optimiser and options into a trainer.

use std::collections::HashMap;

use whaam_compile::Engine;
use whaam_ir::{Bindings, Port, Program, Tensor, ensure};
use whaam_onnx::{Editor, Parameter};
use whaam_train::distributed::{Link, on_a_share};
use whaam_train::{EntryPoint, LossKind, Updating, training_step};

use crate::distributed::Ranks;
use crate::filler::{CACHE_SWITCH, Filler, converted, repeated};
use crate::labels::LabelInput;
use crate::position::Clock;
use crate::recipe::json;
use crate::selection::parameters_matching;
use crate::tensor::Optionals;
use crate::{DType, Distributed, Loss, Model, Optimizer, Options, Result, Trainer};

/// Makes constants of the fixed inputs that pick a branch, so that only that one is compiled.
fn bake_switches(editor: &mut Editor, fixed: &[(String, Tensor)]) -> Result<Vec<(String, Tensor)>> {
    let mut baked = Vec::new();
    for input in editor.document.inputs() {
        let given = fixed.iter().rfind(|own| own.0 == input.name).map(|own| own.1.clone());
        let value = given.or(input
            .name
            .ends_with(CACHE_SWITCH)
            .then(|| Tensor::new(&[false], &[]))
            .transpose()?);
        if let Some((value, ty)) =
            value.zip(input.ty().filter(|ty| ty.dtype == DType::Bool && ty.sizes().is_ok()))
        {
            let value = repeated(
                &input.name,
                &converted(&input.name, &value, ty.dtype)?,
                &ty,
                &mut Bindings::default(),
            )?;
            editor.store(&input.name, value.clone());
            baked.push((input.name, value));
        }
    }
    Ok(baked)
}

/// The parameters that training gives new values, each with its slot.
fn changing(parameters: &[Parameter], program: &Program) -> Vec<(Parameter, usize)> {
    let slots: HashMap<_, _> =
        program.state.iter().enumerate().rev().map(|(at, slot)| (&slot.port.name, at)).collect();
    let changing = parameters.iter().filter(|parameter| parameter.changes());
    changing
        .filter_map(|parameter| Some((parameter.clone(), *slots.get(&parameter.name)?)))
        .collect()
}

/// The group of each parameter that is in one.
fn grouped<'p>(
    optimizer: &Optimizer,
    parameters: &'p [Parameter],
) -> Result<HashMap<&'p str, usize>> {
    let mut groups = HashMap::new();
    for (group, (pattern, _)) in optimizer.groups.iter().enumerate().rev() {
        groups.extend(
            parameters_matching(pattern, parameters)?
                .into_iter()
                .map(|at| (parameters[at].name.as_str(), group)),
        );
    }
    Ok(groups)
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

        let facts = [("loss", format!("{:?}", loss.0)), ("optimiser", format!("#{groups:?}"))];
        let link = options.job(model, &facts)?.map(|job| Link::new(job, options.target.join(job)));

        // Training adds to a working copy, and the export starts from the repaired graph.
        let (mut skeleton, repairs) = model.repaired(options.repair)?;
        let mut working = skeleton.clone();
        working.identity = model.identity.clone();
        let adapters = options
            .lora
            .as_ref()
            .map_or(Ok(Vec::new()), |lora| lora.adapters(&skeleton, options.seed))?;
        let (mut editor, own_count) =
            (Editor::new(working.document), skeleton.table.parameters.len());
        let factors = editor.adapt(&adapters)?;
        working.document = editor.document;
        working.select(options, factors)?;
        let (loss, labelled) = loss.added_to(&mut working, options)?;
        let mut editor = Editor::new(working.document);
        let statistics = editor.track_statistics(options.batch_norm, &loss.output)?;
        let baked = bake_switches(&mut editor, &options.fixed)?;
        working.document = editor.document;
        for parameter in
            working.table.parameters.iter_mut().filter(|own| statistics.contains(&own.name))
        {
            (parameter.is_variable, parameter.trainable) = (true, false);
        }

        let (outputs, parameters) = (options.output_names(model), &working.table.parameters);
        let program = options.import_to_train(
            &working,
            &[&outputs[..], std::slice::from_ref(&loss.output)].concat(),
            link.as_ref()
                .filter(|_| options.distributed != Some(Distributed::Pipeline))
                .map_or(1, |link| link.job.size()),
        )?;
        let is_baked = |name: &str| baked.iter().any(|own| own.0 == name);
        let own_feeds = model.inputs().iter().filter(|input| !is_baked(&input.name)).count();
        let (group_of, is_factor) = (grouped(optimizer, parameters)?, |name: &str| {
            parameters[own_count..].iter().position(|own| own.name == name)
        });
        let program = link.iter().try_fold(program, on_a_share)?;
        let program = options.passes()?.prepare(program)?;
        let weights = changing(parameters, &program);
        let group = |own: &Parameter| {
            group_of.get(own.name.as_str()).copied().unwrap_or(optimizer.groups.len())
        };
        let trainable = weights
            .iter()
            .filter(|own| own.0.trainable)
            .map(|own| (own.1, group(&own.0)))
            .collect();
        let updating = Updating {
            groups: groups.clone(),
            trainable,
            accumulates: accumulate > 1,
            clip_norm: options.clip_norm,
        };
        let shared = link.as_ref().map(|link| (link, program.clone()));
        let step = training_step(program, own_feeds, &loss, &updating)?;
        let (trained, class_count) = (step.trained.clone(), step.class_count);
        let engine: Box<dyn Engine> = match shared {
            Some((link, model)) => {
                Box::new(Ranks::new(link, options, (model, own_feeds), (&loss, &updating), step)?)
            }
            None => options.compile(step.program)?,
        };
        let factors: HashMap<_, _> =
            weights.iter().filter_map(|own| Some((own.1, is_factor(&own.0.name)?))).collect();
        weights
            .iter()
            .filter(|own| !factors.contains_key(&own.1))
            .for_each(|own| skeleton.document.release(&own.0));

        let program = engine.program();
        let ports: Vec<Port> = program.feeds[..program.feeds.len() - 1].into();
        let fixed: Vec<_> = options.fixed.iter().filter(|own| !is_baked(&own.0)).cloned().collect();
        let (judging, class_count) = if loss.kind == LossKind::Sum {
            labelled.unwrap_or((loss.clone(), None))
        } else {
            (loss.clone(), class_count)
        };
        let port =
            ports.iter().find(|port| port.name == judging.labels && judging.kind != LossKind::Sum);
        let labels = port.map(|port| LabelInput {
            port: port.clone(),
            class_count,
            are_tokens: judging.kind == LossKind::NextToken,
        });
        let mut filler = Filler::new(&ports, &fixed)?;
        labels
            .iter()
            .filter(|labels| labels.are_tokens)
            .for_each(|labels| filler.add_labels(&labels.port));
        let needed =
            program.entries[EntryPoint::Evaluate as usize].feeds.iter().map(|&at| &ports[at]);
        let inputs =
            needed.filter(|own| port.is_none_or(|port| port.name != own.name)).cloned().collect();

        let unreached =
            weights.iter().filter(|own| own.0.trainable && trained.binary_search(&own.1).is_err());
        let unreached: Vec<_> = unreached.map(|own| own.0.name.as_str()).collect();
        let warning =
            format!("no gradient reaches {}, so they stay as they are", unreached.join(", "));
        let mut warnings = Vec::from_iter((!unreached.is_empty()).then_some(warning));
        if link.is_some() && !statistics.is_empty() {
            let warning = "BatchNorm sees only a part of each batch, so results depend on the number of ranks";
            warnings.push(warning.into());
        }
        Ok(Self {
            warnings,
            job: link.map(|link| link.job),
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
