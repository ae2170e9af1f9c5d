//! The tensor in which a model gives its answer: which one that is, and what it holds.

use whaam_edit::{Channels, Ending, Tail};
use whaam_ir::{Activation, Composite, Dim, Op, Program, TensorType, bail};
use whaam_train::LossKind;

use crate::model::metadata::Key;
use crate::{Model, Result};

/// What Transformers and scikit-learn call the scores, among a model's several outputs.
pub(super) const USUAL_OUTPUTS: [&str; 3] = ["logits", "probabilities", "output_probability"];

/// The tensor that a loss is applied to, or that predictions are made from.
pub(crate) struct Output {
    pub name: String,
    pub ty: TensorType,
    pub ending: Ending,
    /// Where the graph puts a classifier's classes, if it has a choice and shows it.
    pub channels: Option<Channels>,
}

impl Output {
    /// Reads the tensor of `model` called `name`, which is the output of `program` at `position`.
    pub fn read(model: &Model, name: &str, program: &Program, position: usize) -> Self {
        let graph = &program.graph;
        let value = program.entries[0].outputs[position];
        let ty = graph.ty(value).clone();

        let mut ending = Tail::read(&model.document, name).ending;
        // Only an import sees into functions, and knows which branch of an If is taken.
        let inlined = [
            (Op::from(Composite::Softmax), Ending::Softmax),
            (Op::from(Composite::LogSoftmax), Ending::LogSoftmax),
            (Op::from(Activation::Sigmoid), Ending::Sigmoid),
        ];
        for (op, inlined_ending) in inlined {
            if ending == Ending::Logits && graph.comes_from(value, &op) {
                ending = inlined_ending;
            }
        }
        let channels = if ty.rank() > 2 { whaam_edit::channels(graph, value) } else { None };
        Self { name: name.into(), ty, ending, channels }
    }

    /// The axis that classes are on, unless labels show otherwise.
    pub fn class_axis(&self) -> usize {
        self.channels.map_or(self.last_axis(), |channels| channels.axis)
    }

    pub fn last_axis(&self) -> usize {
        self.ty.rank().saturating_sub(1)
    }

    /// The number of values for each example, if they make a single row of fixed length.
    pub fn row_length(&self) -> Option<usize> {
        let mut long_axes = self.ty.shape.get(1..)?.iter().filter(|&&len| len != Dim::ONE);
        match [long_axes.next(), long_axes.next()] {
            [None, _] => Some(1),
            [Some(len), None] => len.size(),
            [Some(_), Some(_)] => None,
        }
    }
}

/// The loss that `train` recorded in a model.
pub(crate) struct RecordedLoss {
    pub kind: LossKind,
    /// The tensor that it was taken on.
    pub output: String,
}

/// A tensor that was chosen for the user.
pub(crate) struct DefaultOutput {
    pub name: String,
    /// Why, if there was a choice.
    pub reason: Option<&'static str>,
}

impl Model {
    /// The type of the tensor called `name`. Only an import finds it, since the file need not say.
    pub(crate) fn type_of(&self, name: &str) -> Result<TensorType> {
        let program = self.import(&[name.into()])?;
        Ok(program.graph.ty(program.entries[0].outputs[0]).clone())
    }

    /// A loss that only a later release knows counts as none.
    pub(crate) fn recorded_loss(&self) -> Result<Option<RecordedLoss>> {
        let Some([name, output]): Option<[String; 2]> = self.recorded(Key::Loss)? else {
            return Ok(None);
        };
        Ok(name.parse().ok().map(|kind| RecordedLoss { kind, output }))
    }

    /// The tensor that a loss is taken on, unless the user names another.
    pub(crate) fn default_output(&self) -> Result<DefaultOutput> {
        let names = self.output_names();
        let chosen = |output: &str, reason| DefaultOutput {
            name: Tail::read(&self.document, output).scores,
            reason: (names.len() > 1).then_some(reason),
        };
        if let Some(recorded) = self.recorded_loss()? {
            return Ok(chosen(&recorded.output, "the model was trained on it"));
        }
        let is_default =
            |name: &&String| names.len() == 1 || USUAL_OUTPUTS.contains(&name.as_str());
        match names.iter().find(is_default) {
            Some(output) => Ok(chosen(output, "a classifier's scores usually have that name")),
            None => bail!(
                Options,
                "the model has the outputs {names:?}; choose one with --output, or add one with --head. To train several, repeat --output"
            ),
        }
    }
}
