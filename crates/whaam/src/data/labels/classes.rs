//! Decides which output each of a data set's class names stands for.
//!
//! The model's own names come first. Those that another tool has declared for it come next, as far
//! as the labels agree with them: a classifier may also be trained on other classes than it had.
//! Only what is left is numbered in sorted order.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use whaam_data::composed;
use whaam_ir::{DType, IGNORED_LABEL, ensure, error};

use super::{LabelSummary, MOST_CLASSES, as_numbers, has_name_lists, names_in, shown};
use crate::data::checks::for_each_chunk;
use crate::data::examples::Examples;
use crate::model::classes::{ClassSource, Classes, Declared, ProblemType};
use crate::{Data, Model, Result};

impl Data {
    /// The folders of the tokenizer and the preprocessing, which may hold the model's `config.json`.
    pub(crate) fn model_folders(&self) -> Vec<&Path> {
        let paths = self.tokenizer.iter().chain(&self.preprocess);
        paths.filter_map(|path| if path.is_dir() { Some(&**path) } else { path.parent() }).collect()
    }
}

impl Examples {
    /// Finds the classes that the labels, which were read from `data`, stand for in `model`.
    pub(in crate::data) fn find_classes(&mut self, model: &Model, data: &Data) -> Result<()> {
        if let Some(classes) = model.fixed_classes()? {
            self.note_numbering(&classes)?;
            self.classes = Some(classes);
            return Ok(());
        }
        let names = self.class_names()?;
        // Release 0.1 ignored other tools' names, so its exports may have learnt other classes.
        if self.labels.is_none() && model.was_trained() {
            return Ok(());
        }
        let declared = match model.declared(&data.model_folders()) {
            Ok(declared) => declared,
            // Only names need it.
            Err(why) if names.is_none() => {
                self.warnings.push(format!("{why}; going on without it"));
                Declared::default()
            }
            Err(why) => {
                let renaming = format!("{why}, so the labels are numbered in sorted order");
                self.warnings.push(renaming.clone());
                self.renaming = Some(renaming);
                Declared::default()
            }
        };
        self.problem_type = declared.problem_type;
        self.classes = match (declared.classes, names) {
            (Some(declared), Some(names)) => Some(self.match_names(declared, names)),
            (Some(declared), None) => self.are_numbers_for(&declared)?.then_some(declared),
            (None, Some(names)) => {
                self.notes.push(format!(
                    "The model has no class names, so taking them to be the labels in sorted order: {:?}",
                    shown(&names)
                ));
                Some(Classes { names, source: ClassSource::Sorted })
            }
            // The data itself may have named them.
            (None, None) => self.classes.take(),
        };
        if let Some(classes) = self.classes.clone()
            && classes.source != ClassSource::Sorted
        {
            self.notes.push(format!("The class names are those of {}", classes.source));
            self.note_numbering(&classes)?;
        }
        Ok(())
    }

    /// Says so if the labels are class numbers, though the `classes` have other names.
    fn note_numbering(&mut self, classes: &Classes) -> Result<()> {
        let Some(labels) = &self.labels else { return Ok(()) };
        let are_single_numbers =
            labels.dtype() != DType::String && labels.shape().iter().skip(1).all(|&len| len == 1);
        if are_single_numbers
            && as_numbers(&classes.names).is_none()
            && let Some(first) = classes.names.first()
            && LabelSummary::of(self)?.are_whole
        {
            self.notes.push(format!(
                "The labels are numbers, so they count the model's classes from 0, which is '{first}'"
            ));
        }
        Ok(())
    }

    /// Whether labels that are numbers, if there are any, can stand for the `declared` classes.
    fn are_numbers_for(&self, declared: &Classes) -> Result<bool> {
        if self.labels.is_none() {
            return Ok(true);
        }
        let labels = LabelSummary::of(self)?;
        // Numbers are positions, as in Transformers. If the classes are called 1 to 5, then an export
        // with those names would read the same labels differently.
        let positions = 0..declared.names.len() as i128;
        let are_positions = labels.class_numbers().iter().all(|label| positions.contains(label));
        if are_positions && as_numbers(&declared.names).is_some() {
            return Ok(false);
        }
        let is_multi_label = self.problem_type == Some(ProblemType::MultiLabel);
        Ok(labels.are_whole || (labels.are_shares && is_multi_label))
    }

    /// The `declared` classes, spelled as the data's `names` are. Names that they lack take the places
    /// of classes that the data lacks.
    fn match_names(&mut self, declared: Classes, names: Vec<String>) -> Classes {
        let Classes { names: mut classes, source } = declared;
        let in_data: HashSet<_> = names.iter().collect();
        let in_model: HashSet<_> = classes.iter().map(|class| composed(class)).collect();
        let mut unused: HashMap<String, Vec<usize>> = HashMap::new();
        for (position, class) in classes.iter().map(|class| composed(class)).enumerate() {
            if !in_data.contains(&class) {
                unused.entry(class.trim().to_lowercase()).or_default().push(position);
            }
        }

        let mut unknown = Vec::new();
        for name in names.iter().filter(|name| !in_model.contains(*name)) {
            // `positive` is `POSITIVE`, unless the model or the data has both.
            let lower_case = name.to_lowercase();
            if let Some(&[position]) = unused.get(&lower_case).map(Vec::as_slice) {
                classes[position].clone_from(name);
                unused.remove(&lower_case);
            } else {
                unknown.push(name.clone());
            }
        }
        let free: BTreeSet<_> = unused.into_values().flatten().collect();
        if unknown.len() == names.len() {
            self.warnings.push(format!(
                "{}: no label is among the classes {:?} of {source}, so the labels are numbered in sorted order",
                self.name,
                shown(&classes)
            ));
            return Classes { names, source: ClassSource::Sorted };
        }
        // Where there is no room for all, the first unknown label is reported with its row.
        if unknown.is_empty() || unknown.len() > free.len() {
            return Classes { names: classes, source };
        }

        let replaced: Vec<_> =
            free.iter().take(unknown.len()).map(|&at| classes[at].clone()).collect();
        let renaming = format!(
            "{}: the labels {:?} are none of the classes of {source}, and so replace its {:?}",
            self.name,
            shown(&unknown),
            shown(&replaced)
        );
        self.warnings.push(renaming.clone());
        self.renaming = Some(renaming);
        for (position, name) in free.into_iter().zip(unknown) {
            classes[position] = name;
        }
        Classes { names: classes, source }
    }

    /// The names of the classes for a trainer's `model`, which has recorded them if it was fitted to
    /// any. A guess is no ground to judge a model on.
    pub fn known_classes(&self, model: &Model) -> Result<Vec<String>> {
        if let Some(classes) = model.fixed_classes()? {
            return Ok(classes.names);
        }
        self.check_no_renaming()?;
        Ok(match &self.classes {
            Some(classes) if classes.source != ClassSource::Sorted => classes.names.clone(),
            _ => Vec::new(),
        })
    }

    /// Fails if some labels could become classes only by training.
    pub fn check_no_renaming(&self) -> Result<()> {
        match &self.renaming {
            Some(renaming) => Err(error!(Data, "{renaming}; only training can do that")),
            None => Ok(()),
        }
    }

    /// The names among the labels, unless those are numbers. They are sorted: as numbers, if all are.
    pub fn class_names(&self) -> Result<Option<Vec<String>>> {
        let Some(labels) = self.labels.as_ref().filter(|labels| labels.dtype() == DType::String)
        else {
            return Ok(None);
        };
        let has_lists = has_name_lists(labels)?;
        let mut distinct = BTreeSet::new();
        for_each_chunk(labels, &mut |chunk| {
            if has_lists {
                distinct.extend(chunk.values.texts().flat_map(names_in));
            } else {
                distinct.extend(chunk.values.texts().map(composed));
            }
            let data = &self.name;
            ensure!(
                distinct.len() <= MOST_CLASSES,
                Data,
                "{data}: there are over {MOST_CLASSES} different labels"
            );
            Ok(())
        })?;

        let are_numbers = distinct.iter().all(|name| name.parse::<i128>().is_ok());
        if !are_numbers && distinct.len() > 2 {
            distinct.remove(&IGNORED_LABEL.to_string());
        }
        let mut names: Vec<String> = distinct.into_iter().collect();
        if are_numbers {
            names.sort_by_key(|name| name.parse::<i128>().ok());
        }
        Ok(Some(names))
    }
}
