//! Escapes control characters in text from models, files and peers, so that it cannot steer a terminal or forge a log.
//!
//! This crate is internal to brood: its API may change in any release.

/// The most characters that [`excerpt`] keeps.
const EXCERPT_CHARACTERS: usize = 400;

/// Control codes, and the marks that reorder or break a line.
fn is_unsafe(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(characters: impl Iterator<Item = char>, kept: &[char]) -> String {
    let mut escaped = String::new();
    for character in characters {
        if is_unsafe(character) && !kept.contains(&character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// The start of what a peer has sent, on one line, for quoting in a message.
pub fn excerpt(text: &str) -> String {
    escape(text.chars().take(EXCERPT_CHARACTERS), &[])
}

/// `text` on one line.
pub fn line(text: &str) -> String {
    escape(text.chars(), &[])
}

/// `text` with its line feeds and tabs.
pub fn lines(text: &str) -> String {
    escape(text.chars(), &['\n', '\t'])
}

/// The same JSON value. JSON itself lets some control codes stand in a string.
pub fn json(json: &str) -> String {
    json.chars().map(|c| if is_unsafe(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_become_text() {
        let text = "é\u{1b}[2J\u{9b}\r\n\t\u{202e}";
        assert_eq!(line(text), r"é\u{1b}[2J\u{9b}\r\n\t\u{202e}");
        assert_eq!(excerpt(&"\n".repeat(500)), r"\n".repeat(EXCERPT_CHARACTERS));
        assert_eq!(json("\"é\u{7f}\u{9b}\""), r#""é\u007f\u009b""#);
        assert_eq!(lines(text), "é\\u{1b}[2J\\u{9b}\\r\n\t\\u{202e}");
    }
}
