//! Turns a model, a loss, an optimiser and options into a trainer.
//!
//! That takes two stages. [`TrainingImport`] repairs the model, adds adapters and the loss to a copy,
//! and imports that. [`TrainingImport::compile`] then differentiates and compiles it. A job reads its
//! data between the two, since it needs the inputs' types for that, and the data decides the rest.

use std::collections::{HashMap, HashSet};

use whaam_edit::Reach;
use whaam_ir::{Port, Program, TensorType, bail, ensure, error};
use whaam_onnx::Parameter;
use whaam_train::{
    EntryPoint, HYPERPARAMETERS, LabelKind, LossKind, REFERENCE_INPUT, StepSettings,
    TrainableWeight,
};

use crate::data::labels::LabelInput;
use crate::model::metadata::to_json;
use crate::model::output::Output;
use crate::model::{Repaired, trainable_count};
use crate::session::default_inputs::DefaultInputs;
use crate::session::optionals::OptionalInputs;
use crate::task;
use crate::tensor::NamedTensor;
use crate::trainer::About;
use crate::trainer::choice::{self, OtherChoice};
use crate::trainer::distributed::{self, Ranks};
use crate::trainer::divergence::Exempt;
use crate::trainer::feeds::Feeds;
use crate::trainer::loss::replay::LabelledLoss;
use crate::trainer::parts::splits_batches;
use crate::trainer::quantized::{self, trains_rounded, value_count};
use crate::trainer::selection::{ChosenConstants, parameters_matching};
use crate::trainer::training_model::TrainingModel;
use crate::trainer::untrainable;
use crate::trainer::updates::Updates;
use crate::trainer::weights::{AdapterFactor, Weight, Weights};
use crate::{LoRA, Loss, Model, Optimizer, Options, Result, Trainer};

/// A trainer for `model`, which must have something to train.
pub(super) fn trainer(
    model: &Model,
    loss: &Loss,
    optimizer: &Optimizer,
    options: &Options,
) -> Result<Trainer> {
    // Ranks first make sure that they were given the same, so that any later error is the same too.
    let ranks = Ranks::join(model, options, loss, optimizer)?;
    let mut trainer =
        TrainingImport::new(model, loss, options)?.compile(ranks, optimizer, options)?;
    check_something_trains(&trainer, loss)?;
    if options.distributed.is_some()
        && let Some(binding) = trainer.ranks.binding()
        && binding.slows(options.threads)
    {
        trainer.warnings.push(binding.to_string());
    }
    Ok(trainer)
}

pub(crate) fn check_something_trains(trainer: &Trainer, loss: &Loss) -> Result<()> {
    let Some(reason) = &trainer.about.why_nothing_trains else { return Ok(()) };
    let is_custom = loss.1.as_ref().is_some_and(|builder| !builder.has_teacher());
    let objective = if is_custom { "the loss".into() } else { format!("'{}'", loss.0.output) };
    bail!(
        Options,
        "there is nothing to train: no trainable parameter affects {objective}. {reason}"
    )
}

/// A model that has been imported for training, and not yet differentiated.
pub(crate) struct TrainingImport {
    /// The model as the user gave it.
    pub original: Model,
    /// What an export starts from.
    pub repaired: Repaired,
    training_model: TrainingModel,
    /// It gives the outputs that the options ask for, and then the tensors that the loss reads.
    program: Program,
    loss: Loss,
    reach: Reach,
    /// The Constant nodes that have become initializers.
    constants: HashSet<String>,
    warning: Option<String>,
}

impl TrainingImport {
    pub fn new(model: &Model, loss: &Loss, options: &Options) -> Result<Self> {
        Self::reaching(Reach::All, model, loss, options)
    }

    /// Like [`new`](Self::new), where the options choose only among the weights within `reach`.
    pub fn reaching(reach: Reach, model: &Model, loss: &Loss, options: &Options) -> Result<Self> {
        let ChosenConstants { repaired, names, warning } =
            ChosenConstants::new(model, options, reach)?;
        let training_model = TrainingModel::new(model, &repaired.model, loss, options, reach)?;
        let program = import(model, &training_model, options)?;
        Ok(Self {
            original: model.clone(),
            repaired,
            training_model,
            program,
            loss: loss.clone(),
            reach,
            constants: names,
            warning,
        })
    }

    /// The number of values in the model's own weights, by which a job chooses its defaults. The first
    /// release did not count quantised ones, so a run that it began must not either.
    pub fn weight_count(&self, counts_quantized: bool) -> usize {
        let mut weights = self.original.stored_parameters();
        // Constant nodes count only where they are all there is, so a stored run keeps its rate.
        if trainable_count(&weights) == 0 && !self.constants.is_empty() {
            weights = self.repaired.model.stored_parameters();
        }
        let mut count = trainable_count(&weights);
        if counts_quantized && self.constants.is_empty() {
            count += self.rounded_weights().map(value_count).sum::<usize>();
        }
        count
    }

    /// The quantised weights that train.
    fn rounded_weights(&self) -> impl Iterator<Item = &Parameter> {
        self.training_model.model.table.parameters.iter().filter(|weight| trains_rounded(weight))
    }

    /// The type of the last tensor that the loss reads.
    pub fn loss_operand_type(&self) -> Result<&TensorType> {
        let operand = self.program.entries[0].outputs.last();
        Ok(self.program.graph.ty(*operand.ok_or_else(|| error!(Internal, "a loss reads nothing"))?))
    }

    /// Whether the same options chose other weights in the first release.
    fn has_other_choice(&self, options: &Options) -> bool {
        let names_quantized = !options.train.is_empty() && self.rounded_weights().next().is_some();
        let mut parameters = self.original.table.parameters.iter();
        let decodes_boxes =
            parameters.any(|parameter| parameter.reason == whaam_edit::DETECTOR_DECODING);
        if self.original.with_earlier_head.is_some() || names_quantized || decodes_boxes {
            true
        } else if self.constants.is_empty() {
            choice::had_other_layers(&self.repaired.model, &self.training_model.adapters, options)
        } else {
            choice::had_weights(&self.original, options)
        }
    }

    fn choice(&self, reach: Reach, optimizer: &Optimizer, options: Options) -> OtherChoice {
        let model = self.original.clone();
        OtherChoice { reach, model, loss: self.loss.clone(), optimizer: optimizer.clone(), options }
    }

    /// Replaces the loss by another built-in one on the same output.
    ///
    /// The import is kept unless the new loss is taken on another tensor, as a cross-entropy is on
    /// a softmax before it is quantised.
    pub fn set_loss(&mut self, loss: &Loss, options: &Options) -> Result<()> {
        let training_model =
            TrainingModel::new(&self.original, &self.repaired.model, loss, options, self.reach)?;
        self.loss = loss.clone();
        if training_model.loss.tensors() == self.training_model.loss.tensors() {
            self.training_model.loss = training_model.loss;
        } else {
            self.program = import(&self.original, &training_model, options)?;
            self.training_model = training_model;
        }
        Ok(())
    }

    /// Gives the loss, which must be a built-in one with labels, an input for weights.
    pub fn add_weights(&mut self) {
        for kind in [&mut self.loss.0.kind, &mut self.training_model.loss.kind] {
            *kind = LossKind::Weighted(Box::new(kind.clone()));
        }
    }

    /// The inputs that have not become constants.
    pub fn inputs(&self) -> &[Port] {
        &self.program.feeds
    }

    /// What the first output that the options ask for holds. It is called `name`.
    pub fn first_output(&self, name: &str) -> Output {
        Output::read(&self.original, name, &self.program, 0)
    }

    /// Makes those of the [`inputs`](Self::inputs) that data may lack.
    pub fn default_inputs(&self, options: &Options) -> Result<DefaultInputs> {
        default_inputs(self.inputs(), &self.training_model.baked, options)
    }

    /// Builds and compiles the training step. The model may have nothing to train.
    pub fn compile(
        self,
        ranks: Ranks,
        optimizer: &Optimizer,
        options: &Options,
    ) -> Result<Trainer> {
        let other_choice = self
            .has_other_choice(options)
            .then(|| self.choice(Reach::FirstRelease, optimizer, options.clone()));
        let mut layers = self.training_model.adapters.iter().map(|adapter| &adapter.layer);
        let split_choice = layers.any(|layer| !layer.parts().is_empty()).then(|| {
            let mut options = options.clone();
            options.lora = options.lora.map(LoRA::splitting_merged_layers);
            self.choice(self.reach, optimizer, options)
        });
        let calls_only_others =
            self.loss.1.as_ref().is_some_and(|builder| builder.calls_only_others(&self.original));
        let Self { original, repaired, training_model, program, warning, .. } = self;
        let quantized_warning = quantized::warning(&training_model.model, options)?;
        // Ranks would part the two rows of a pair.
        let is_paired = training_model.loss.kind == LossKind::Dpo;
        ensure!(
            !is_paired || !ranks.are_many(),
            Unsupported,
            "preference tuning runs in one process only"
        );
        let steps_per_update = options.accumulate.unwrap_or(1);
        ensure!(steps_per_update > 0, Options, "accumulate must be at least 1");
        let schedule = options.schedule.map(|schedule| schedule.0);
        if let Some(schedule) = &schedule {
            schedule.validate()?;
        }
        let groups = optimizer.resolved()?;

        let program = options.passes()?.prepare(ranks.adapt(program)?)?;
        let parameters = &training_model.model.table.parameters;
        let changing = changing_weights(parameters, &repaired.model, &program)?;
        let baked = training_model.baked;
        let is_fed = |name: &str| baked.iter().all(|input| input.name != name);
        // A BatchNorm's statistics are those of the whole batch.
        let splits_batches = splits_batches(&training_model.loss.kind, options)?
            && !training_model.tracks_statistics;
        let settings = StepSettings {
            loss: training_model.loss,
            model_inputs: original.inputs().iter().filter(|input| is_fed(&input.name)).count(),
            replaced_inputs: training_model.replaced_inputs,
            has_teacher: training_model.divergences.is_some(),
            groups: groups.clone(),
            trainable: assign_groups(optimizer, parameters, &changing)?,
            accumulates: steps_per_update > 1 || splits_batches,
            clip_norm: options.clip_norm,
        };
        let model_feeds: HashSet<_> = program.feeds.iter().map(|port| port.name.clone()).collect();
        let ranks_warning = ranks.warning(&program);
        let step = ranks.compile_step(program, &settings, options)?;
        let mut why_nothing_trains = step
            .trained
            .is_empty()
            .then(|| untrainable::explain(&training_model.model, &settings.loss.output, options));
        if calls_only_others && let Some(reason) = &mut why_nothing_trains {
            reason.push_str(
                ". The loss calls only frozen models; it must call the very model that the trainer was given",
            );
        }

        // The engine now has the weights that change, so the graph lets go of its copies.
        let mut model = repaired.model;
        for weight in changing.iter().filter(|weight| weight.factor.is_none()) {
            model.document.release(&weight.parameter);
        }
        let weights = Weights {
            model,
            changing,
            trained_slots: step.trained,
            adapters: training_model.adapters,
            best: Vec::new(),
        };

        let loss = settings.loss;
        let has_no_label_input = matches!(loss.kind.labels(), LabelKind::None | LabelKind::Targets);
        let labelled = match training_model.labelled {
            Some(part) if has_no_label_input => part,
            _ => LabelledLoss { loss: loss.clone(), class_count: step.class_count },
        };
        let mut feeds = feeds(step.engine.program(), &labelled, baked, &original, options)?;
        if matches!(loss.kind, LossKind::Formula(_) | LossKind::Weighted(_)) {
            feeds.inputs.retain(|port| model_feeds.contains(&port.name));
        }
        feeds.frozen_prefix = step.frozen_prefix;
        feeds.splits_batches = splits_batches;
        feeds.needs = step.needs;
        let mut inference_options = options.for_inference();
        inference_options.threads = step.threads;

        let mut warnings = Vec::from_iter(weights.unreached_warning());
        warnings.extend(warning);
        warnings.extend(quantized_warning);
        warnings.extend(ranks_warning);
        Ok(Trainer {
            engine: step.engine,
            feeds,
            updates: Updates::new(groups, steps_per_update, schedule, options.seed),
            weights,
            ranks,
            about: About {
                task: task::with_loss(&loss.kind),
                loss: loss.kind,
                data_task: task::with_loss(&labelled.loss.kind),
                outputs: options.output_names(&original),
                op_counts: to_json(&whaam_edit::fingerprinted_ops(&original.document)),
                repairs: repaired.repairs,
                why_nothing_trains,
                other_choice,
                inference_options,
                split_choice,
            },
            is_resuming: false,
            warnings,
            reading: std::sync::Mutex::default(),
        })
    }
}

fn import(original: &Model, training_model: &TrainingModel, options: &Options) -> Result<Program> {
    let mut outputs = options.output_names(original);
    outputs.extend(training_model.loss.tensors().into_iter().map(String::from));
    outputs.extend(training_model.divergences.clone());
    options.import_to_train(&training_model.model, &outputs, distributed::replica_count(options)?)
}

/// Those of `parameters` that training gives new values. The ones beyond the `exported` model's own
/// are the adapters' factors, two for each.
fn changing_weights(
    parameters: &[Parameter],
    exported: &Model,
    program: &Program,
) -> Result<Vec<Weight>> {
    let mut slots = HashMap::new();
    for (slot, state) in program.state.iter().enumerate() {
        slots.entry(&state.port.name).or_insert(slot);
    }

    let mut weights = Vec::new();
    for (position, parameter) in parameters.iter().enumerate() {
        // A parameter that no output depends on has no slot.
        if parameter.changes()
            && let Some(&slot) = slots.get(&parameter.name)
        {
            let added = position.checked_sub(exported.table.parameters.len());
            let factor = added.map(|added| AdapterFactor { adapter: added / 2, side: added % 2 });
            let exempt = match exported.table.parameters.get(position) {
                // Running statistics are variables only in the copy that trains.
                Some(stored) if stored.is_variable => Exempt::All,
                Some(stored) => Exempt::of(&exported.document.read(stored)?),
                None => Exempt::NONE,
            };
            weights.push(Weight { parameter: parameter.clone(), slot, factor, exempt });
        }
    }
    Ok(weights)
}

/// Puts each weight that trains into the first group whose pattern matches it, or else the last.
fn assign_groups(
    optimizer: &Optimizer,
    parameters: &[Parameter],
    weights: &[Weight],
) -> Result<Vec<TrainableWeight>> {
    let patterns = optimizer.group_patterns();
    let mut groups = HashMap::new();
    for (group, pattern) in patterns.iter().enumerate() {
        for position in parameters_matching(pattern, parameters)? {
            groups.entry(&parameters[position].name).or_insert(group);
        }
    }

    let mut trainable = Vec::new();
    for weight in weights.iter().filter(|weight| weight.parameter.trainable) {
        let group = groups.get(&weight.parameter.name).copied().unwrap_or(patterns.len());
        trainable.push(TrainableWeight { slot: weight.slot, group });
    }
    Ok(trainable)
}

/// Sorts the inputs of the compiled `step` by who gives them.
fn feeds(
    step: &Program,
    labelled: &LabelledLoss,
    baked: Vec<NamedTensor>,
    original: &Model,
    options: &Options,
) -> Result<Feeds> {
    // The inputs from the hyperparameters on are not the user's to give.
    let users_count = step.feeds.iter().take_while(|port| port.name != HYPERPARAMETERS).count();
    let ports = &step.feeds[..users_count];
    let label_kind = labelled.loss.kind.labels();
    let has_label_input = !matches!(label_kind, LabelKind::None | LabelKind::Targets);
    let is_label = |port: &Port| has_label_input && port.name == labelled.loss.labels;
    let is_reference =
        |port: &Port| labelled.loss.kind == LossKind::Dpo && port.name == REFERENCE_INPUT;
    let label_port = ports.iter().find(|port| is_label(port));

    let mut defaults = default_inputs(ports, &baked, options)?;
    if let Some(port) = label_port
        && label_kind == LabelKind::Tokens
    {
        defaults.add_token_labels(port);
    }

    let needed = step.entries[EntryPoint::Evaluate as usize].feeds.iter().map(|&feed| &ports[feed]);
    Ok(Feeds {
        inputs: needed.filter(|port| !is_label(port) && !is_reference(port)).cloned().collect(),
        labels: label_port.map(|port| LabelInput {
            port: port.clone(),
            kind: label_kind,
            class_count: labelled.class_count,
        }),
        optionals: OptionalInputs::of(original),
        defaults,
        baked,
        frozen_prefix: None,
        splits_batches: false,
        needs: None,
    })
}

/// The fixed inputs that were `baked` into the program are not among its `ports`.
fn default_inputs(
    ports: &[Port],
    baked: &[NamedTensor],
    options: &Options,
) -> Result<DefaultInputs> {
    let mut fixed = options.fixed.clone();
    fixed.retain(|input| baked.iter().all(|constant| constant.name != input.name));
    Ok(DefaultInputs::new(ports, &fixed)?.with_constants(baked))
}
