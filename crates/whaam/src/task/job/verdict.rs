//! Tells the user what a model's scores hide: how each class does, and whether training has helped.

use crate::data::labels::SHOWN_CLASSES;
use crate::task::job::event::Listener;
use crate::{ClassScores, Scores};

/// A longer name is cut short in the table, so that its lines fit a terminal.
const LONGEST_NAME: usize = 40;

/// Notes a table of the classes. Of many, it has those with the lowest recall.
pub(super) fn list_classes(scores: &Scores, listener: &Listener) {
    let mut classes: Vec<&ClassScores> = scores.classes().iter().collect();
    let class_count = classes.len();
    if class_count > SHOWN_CLASSES {
        classes.retain(|class| class.count > 0);
        classes.sort_by(|first, second| first.recall.total_cmp(&second.recall));
        classes.truncate(SHOWN_CLASSES);
    }
    let Some(longest) = classes.iter().map(|class| class.name.chars().count()).max() else {
        return;
    };
    let width = longest.clamp("class".len(), LONGEST_NAME);

    let mut table = format!("{:width$}  precision   recall     count", "class");
    for ClassScores { name, precision, recall, count, .. } in &classes {
        let precision = 100.0 * precision;
        let recall = 100.0 * recall;
        table += &format!("\n{name:width$.width$}  {precision:8.1}%  {recall:6.1}%  {count:8}");
    }
    if classes.len() < class_count {
        table += &format!("\nThese have the lowest recall of {class_count} classes");
    }
    listener.note(table);
}

/// The warning about classes that occur among the labels, and in no prediction.
pub(super) fn unpredicted_classes(scores: &Scores, could_balance: bool) -> Option<String> {
    const NAMED: usize = 5;

    let is_missed = |class: &&ClassScores| class.count > 0 && class.predicted == 0;
    let missed: Vec<_> = scores.classes().iter().filter(is_missed).collect();
    if missed.is_empty() {
        return None;
    }
    let names: Vec<_> =
        missed.iter().take(NAMED).map(|class| format!("'{}'", class.name)).collect();
    let mut names = names.join(", ");
    if missed.len() > NAMED {
        names += &format!(" and {} more", missed.len() - NAMED);
    }
    let subject = if missed.len() == 1 { "class" } else { "classes" };
    let balance = if could_balance { ", or --class-weight balanced" } else { "" };
    Some(format!("the model never predicts the {subject} {names}; try more --epochs{balance}"))
}

/// The warning about a run in which the metric that it was to make `best`, or else every one, has not improved.
pub(super) fn no_progress(before: &Scores, after: &Scores, best: Option<&str>) -> Option<String> {
    let has_improved = match best {
        Some(metric) => after.is_better_than(before, metric),
        None => after.iter().any(|(metric, _)| after.is_better_than(before, metric)),
    };
    if has_improved {
        return None;
    }
    Some(format!(
        "the result is no better than before training ({before}); try another --lr or number of --epochs"
    ))
}
