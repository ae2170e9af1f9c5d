//! The names of a table's columns, and finding a column by a name that may be spelled otherwise.

use std::collections::{HashMap, HashSet};

use whaam_ir::{Result, bail};

use super::Table;
use crate::composed;

/// The names, with indices that keep a look-up quick in a table of many columns.
#[derive(Clone, Default)]
pub(super) struct Header {
    pub names: Vec<String>,
    by_name: HashMap<String, Vec<usize>>,
    by_folded_name: HashMap<String, Vec<usize>>,
    /// The columns that the file declares to be a frame's index.
    declared_index: HashSet<usize>,
}

impl Header {
    pub fn new(names: Vec<String>) -> Self {
        let mut header = Self::default();
        for (column, name) in names.iter().enumerate() {
            header.by_name.entry(name.clone()).or_default().push(column);
            header.by_folded_name.entry(folded(name)).or_default().push(column);
        }
        Self { names, ..header }
    }

    pub fn declare_index(&mut self, name: &str) {
        self.declared_index.extend(self.by_name.get(name.trim()).into_iter().flatten());
    }
}

impl Table {
    /// The name of the column at `position`.
    pub fn name(&self, position: usize) -> &str {
        &self.header.names[position]
    }

    /// The positions of the columns. One without a name, such as a row number, is left out.
    pub fn named_columns(&self) -> Vec<usize> {
        (0..self.header.names.len()).filter(|&column| !self.name(column).is_empty()).collect()
    }

    /// Whether a column only identifies the rows, as the index of a pandas frame does.
    pub fn is_index(&self, column: usize) -> bool {
        let name = self.name(column);
        // pandas and R's readr make these names up when they read a file that has an index. One
        // more such round gives `Unnamed: 0.1`.
        self.header.declared_index.contains(&column)
            || name == "Unnamed: 0"
            || name.starts_with("Unnamed: 0.")
            || name.starts_with("__index_level_")
            || name == "...1"
    }

    /// Whether a column has this name, whatever its letter case and spacing.
    pub fn has(&self, name: &str) -> bool {
        self.header.by_folded_name.contains_key(&folded(name))
    }

    /// Whether it [has](Self::has) each of `names`.
    pub fn has_all(&self, names: &[impl AsRef<str>]) -> bool {
        names.iter().all(|name| self.has(name.as_ref()))
    }

    /// The position of the first of `names` that it [has](Self::has).
    pub fn first_of<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<Option<usize>> {
        names.into_iter().find(|name| self.has(name)).map(|name| self.column(name)).transpose()
    }

    /// The position of the column called `name`. If none is spelled just so, letter case and spacing
    /// do not count.
    pub fn column(&self, name: &str) -> Result<usize> {
        let Header { by_name, by_folded_name, .. } = &self.header;
        match by_name.get(name).or_else(|| by_folded_name.get(&folded(name))).map(Vec::as_slice) {
            Some(&[column]) => Ok(column),
            Some(_) => bail!(Data, "more than one column is called '{name}'"),
            None => {
                let found = self.list_names(&self.named_columns());
                bail!(Data, "there is no column '{name}'; found {found}")
            }
        }
    }

    /// The names of `columns` for a message. Of a long list, only the start and the end are shown.
    pub fn list_names(&self, columns: &[usize]) -> String {
        const FIRST_SHOWN: usize = 8;
        const LAST_SHOWN: usize = 3;
        let names: Vec<_> = columns.iter().map(|&column| self.name(column)).collect();
        if names.len() <= FIRST_SHOWN + 1 + LAST_SHOWN {
            return names.join(", ");
        }
        [&names[..FIRST_SHOWN], &["..."], &names[names.len() - LAST_SHOWN..]].concat().join(", ")
    }
}

/// `name` without what letter case, spacing and the encoding of accents add to it.
fn folded(name: &str) -> String {
    Vec::from_iter(composed(name).split_whitespace()).join(" ").to_lowercase()
}
