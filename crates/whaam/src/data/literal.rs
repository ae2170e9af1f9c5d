//! Reads lists and dicts of names, as JSON or as Python prints them.
//!
//! pandas writes a list into a CSV cell as `['joy', 'fear']`, and NumPy as `['joy' 'fear']`.
//! Ultralytics stores its classes as `{0: 'person', 1: 'bicycle'}`.

use std::collections::BTreeMap;

/// The names in `text`, if it is a list of them.
pub(crate) fn names(text: &str) -> Option<Vec<String>> {
    let mut rest = text.trim().strip_prefix('[')?.strip_suffix(']')?.trim_start();
    if let Ok(names) = serde_json::from_str(text) {
        return Some(names);
    }
    let mut names = Vec::new();
    while !rest.is_empty() {
        names.push(take_string(&mut rest)?);
        skip_separator(&mut rest);
    }
    Some(names)
}

/// The entries of `text`, if it is a dict from numbers to names.
pub(crate) fn numbered_names(text: &str) -> Option<BTreeMap<usize, String>> {
    let mut rest = text.trim().strip_prefix('{')?.strip_suffix('}')?.trim_start();
    if let Ok(names) = serde_json::from_str(text) {
        return Some(names);
    }
    let mut names = BTreeMap::new();
    while !rest.is_empty() {
        let (number, after_colon) = rest.split_once(':')?;
        rest = after_colon.trim_start();
        names.insert(number.trim().parse().ok()?, take_string(&mut rest)?);
        skip_separator(&mut rest);
    }
    Some(names)
}

fn skip_separator(rest: &mut &str) {
    let next = rest.trim_start();
    *rest = next.strip_prefix(',').unwrap_or(next).trim_start();
}

/// Takes a Python string off the front of `rest`. It knows the escapes that `repr` writes.
fn take_string(rest: &mut &str) -> Option<String> {
    // This is how NumPy 2 prints its own strings inside a plain list.
    let wrapped = rest.strip_prefix("np.str_(");
    let mut characters = wrapped.unwrap_or(rest).chars();
    let quote = characters.next().filter(|quote| matches!(quote, '\'' | '"'))?;
    let mut string = String::new();
    loop {
        match characters.next()? {
            '\\' => string.push(take_escape(&mut characters)?),
            end if end == quote => break,
            character => string.push(character),
        }
    }
    let after = characters.as_str();
    *rest = if wrapped.is_some() { after.strip_prefix(')')? } else { after };
    Some(string)
}

/// The character that the escape after a backslash stands for.
fn take_escape(characters: &mut std::str::Chars<'_>) -> Option<char> {
    let digit_count = match characters.next()? {
        'n' => return Some('\n'),
        'r' => return Some('\r'),
        't' => return Some('\t'),
        itself @ ('\\' | '\'' | '"') => return Some(itself),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => return None,
    };
    let digits: String = characters.take(digit_count).collect();
    char::from_u32(u32::from_str_radix(&digits, 16).ok()?)
}
