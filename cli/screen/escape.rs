//! Text from models, files and peers, kept from steering the terminal.

/// Control codes, and the marks that reorder or break a line.
fn steers(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, kept: &[char]) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match steers(character) && !kept.contains(&character) {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// `text` on one line.
pub fn line(text: &str) -> String {
    escape(text, &[])
}

/// `text` with its line feeds and tabs.
pub fn lines(text: &str) -> String {
    escape(text, &['\n', '\t'])
}

/// The same JSON value. JSON itself lets some control codes stand in a string.
pub fn json(json: &str) -> String {
    json.chars().map(|c| if steers(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_codes_become_text() {
        let text = "é\u{1b}[2J\u{9b}\r\n\t\u{202e}";
        assert_eq!(line(text), r"é\u{1b}[2J\u{9b}\r\n\t\u{202e}");
        assert_eq!(json("\"é\u{7f}\u{9b}\""), r#""é\u007f\u009b""#);
        assert_eq!(lines(text), "é\\u{1b}[2J\\u{9b}\\r\n\t\\u{202e}");
    }
}
