//! Feeds a model from columns of text.

use whaam_data::text::{Layout, Recipe, Tokenizer};
use whaam_ir::{Port, bail, ensure, error};

use super::Data;
use super::table::Reading;
use crate::model::metadata::{Key, json};
use crate::{Model, Result};

/// The names that exporters give to the tokens, the mask and the type ids.
const ROLES: [&[&str]; 3] = [
    &["input_ids", "tokens"],
    &["attention_mask", "input_mask"],
    &["token_type_ids", "segment_ids"],
];

/// The prefix that a custom loss gave the input, and the position of its role.
fn role(port: &Port, is_alone: bool) -> Result<(&str, usize)> {
    let found = (0..ROLES.len()).find_map(|role| {
        Some((ROLES[role].iter().find_map(|name| port.name.strip_suffix(name))?, role))
    });
    let found = found
        .or(is_alone.then_some(("", 0)))
        .filter(|own| own.0 != "decoder_" && port.ty.rank() == 2);
    found.ok_or_else(|| error!(Data, "a tokenizer cannot feed the input '{}' of {}; give it a fixed value, or use an .npz archive", port.name, port.ty))
}

impl Reading<'_> {
    fn text_columns(&self, groups: usize) -> Result<Vec<usize>> {
        let usual: &[&[&str]] = match self.examples.is_language {
            true => &[&["messages"], &["prompt", "completion"], &["text"]],
            false => &[&["text", "text_pair"], &["text"], &["sentence"]],
        };
        match usual.iter().find(|names| {
            self.chosen.is_none() && groups == 1 && names.iter().all(|name| self.table.has(name))
        }) {
            Some(names) => names.iter().map(|name| self.table.column(name)).collect(),
            None => self.wordy_columns(),
        }
    }

    fn layout(&self, columns: &[usize]) -> Result<Layout> {
        let holds_messages = |column: usize| {
            self.table.with_row(0, |_, cells| Ok(cells[column].trim_start().starts_with("[{")))
        };
        Ok(match (columns, self.examples.is_language) {
            (&[only], true)
                if self.table.name(only).eq_ignore_ascii_case("messages")
                    || holds_messages(only)? =>
            {
                Layout::Chat(only)
            }
            (&[only], true) => Layout::Document(only),
            (&[prompt, completion], true) => Layout::Completion { prompt, completion },
            (&[only], false) => Layout::Single(only),
            (&[first, second], false) => Layout::Pair { first, second },
            _ => {
                let names: Vec<_> = columns.iter().map(|&column| self.table.name(column)).collect();
                bail!(
                    Data,
                    "expected one or two columns of text, found {names:?}. Name the columns to use"
                )
            }
        })
    }

    /// Returns the columns that it reads.
    pub(super) fn text(&mut self, data: &Data, model: &Model) -> Result<Vec<usize>> {
        let recipe = data
            .tokenizer
            .as_deref()
            .map_or_else(|| model.recorded(Key::Tokenizer), |path| Recipe::open(path).map(Some))?;
        let mut recipe = recipe.ok_or_else(|| error!(Options, "text needs a tokenizer"))?;
        let ports = self.ports.clone();
        let roles =
            ports.iter().map(|port| role(port, ports.len() == 1)).collect::<Result<Vec<_>>>()?;
        let fixed = ports.iter().find_map(|port| port.ty.shape[1].size());
        recipe.max_length =
            data.max_length.or(fixed).unwrap_or(recipe.max_length).min(fixed.unwrap_or(usize::MAX));
        ensure!(recipe.max_length > 0, Options, "the largest length must be at least 1");

        // Each call of a model in a custom loss takes its own column, if there are as many.
        let prefixes: Vec<_> = roles.iter().filter(|own| own.1 == 0).map(|own| own.0).collect();
        let (columns, tokenizer) = (self.text_columns(prefixes.len())?, Tokenizer::new(&recipe)?);
        let is_dealt =
            prefixes.len() > 1 && prefixes.len() == columns.len() && !self.examples.is_language;
        let parts = columns
            .chunks(if is_dealt { 1 } else { columns.len().max(1) })
            .chain(columns.is_empty().then_some(&[][..]));
        let encoded = parts
            .map(|part| tokenizer.tokens(&self.table, self.layout(part)?))
            .collect::<Result<Vec<_>>>()?;
        for (port, (prefix, role)) in ports.into_iter().zip(roles) {
            let own =
                &encoded[prefixes.iter().position(|own| is_dealt && *own == prefix).unwrap_or(0)];
            self.examples.add(port, [&own.ids, &own.mask, &own.type_ids][role].clone(), None)?;
        }
        self.examples.labels = self.examples.is_language.then(|| encoded[0].labels.clone());
        self.examples.notes.extend(encoded.into_iter().flat_map(|own| own.notes));
        self.examples.recipe.push((Key::Tokenizer, json(&recipe).into()));
        Ok(columns)
    }
}
