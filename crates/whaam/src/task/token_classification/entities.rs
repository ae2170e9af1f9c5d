//! Finds the entities that a text's tags mark, by the rules of the CoNLL shared tasks.
//!
//! Those cover IOB1, IOB2, IOE and IOBES, and forgive a tag such as `I-PER` that follows no `B-PER`.

use std::ops::Range;

/// The tag of a word that is part of no entity.
const OUTSIDE: &str = "O";

/// What each of a model's tags means.
pub(super) struct Scheme {
    /// The kinds of entities, such as `PER`.
    pub kinds: Vec<String>,
    /// There is none for the tag `O`.
    meanings: Vec<Option<Meaning>>,
}

#[derive(Clone, Copy)]
struct Meaning {
    /// A position in [`Scheme::kinds`].
    kind: usize,
    starts_entity: bool,
    ends_entity: bool,
}

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Entity {
    /// A position in [`Scheme::kinds`].
    pub kind: usize,
    pub words: Range<usize>,
}

impl Scheme {
    pub fn new(tags: &[String]) -> Self {
        let has_outside = tags.iter().any(|tag| tag == OUTSIDE);
        let mut kinds: Vec<String> = Vec::new();
        let mut meanings = Vec::new();
        for tag in tags {
            if tag == OUTSIDE {
                meanings.push(None);
                continue;
            }
            let (prefix, name) = match tag.split_once('-').unwrap_or((tag, "entity")) {
                parts @ ("B" | "I" | "E" | "S" | "L" | "U", _) => parts,
                // Beside `O`, a run of a bare tag such as `PER` is one entity. Otherwise the tags are
                // such as parts of speech, and each word stands alone.
                _ if has_outside => ("I", tag.as_str()),
                _ => ("S", tag.as_str()),
            };
            let kind = kinds.iter().position(|kind| kind == name).unwrap_or(kinds.len());
            if kind == kinds.len() {
                kinds.push(name.into());
            }
            meanings.push(Some(Meaning {
                kind,
                starts_entity: matches!(prefix, "B" | "S" | "U"),
                ends_entity: matches!(prefix, "E" | "L" | "S" | "U"),
            }));
        }
        Self { kinds, meanings }
    }

    /// The entities in a text whose words have these `tags`, in order.
    pub fn entities(&self, tags: impl Iterator<Item = usize>) -> Vec<Entity> {
        let mut entities: Vec<Entity> = Vec::new();
        let mut is_open = false;
        for (word, tag) in tags.enumerate() {
            let Some(Meaning { kind, starts_entity, ends_entity }) = self.meanings[tag] else {
                is_open = false;
                continue;
            };
            match entities.last_mut() {
                Some(last) if is_open && !starts_entity && last.kind == kind => last.words.end += 1,
                _ => entities.push(Entity { kind, words: word..word + 1 }),
            }
            is_open = !ends_entity;
        }
        entities
    }
}
