//! Makes text from users' files safe to show, since a terminal obeys the control codes in it.

use std::fmt::Write;

/// `text` with each control code but a line feed or a tab spelled as JSON does, such as `\u001b`.
/// So JSON stays valid, and keeps its meaning.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders_text = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if (character.is_control() && !matches!(character, '\n' | '\t')) || reorders_text {
            // Writing to a string cannot fail.
            let _ = write!(shown, "\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}
