//! Turns tokens' bytes into text that is safe to show: whole characters, and no part of a stop string.

pub(crate) struct TextStream {
    stops: Vec<String>,
    /// The start of a character; at most three bytes.
    partial: Vec<u8>,
    /// Text that may begin a stop string.
    held: String,
}

impl TextStream {
    pub(crate) fn new(stops: Vec<String>) -> Self {
        Self { stops, partial: Vec::new(), held: String::new() }
    }

    /// From now on these end the text too.
    pub(crate) fn watch_for(&mut self, stops: Vec<String>) {
        self.stops.extend(stops);
    }

    /// The text that `bytes` make certain, and whether a stop string follows it. The `last` bytes release all.
    pub(crate) fn push(&mut self, bytes: &[u8], last: bool) -> (String, bool) {
        self.partial.extend(bytes);
        let whole = self.partial.len() - if last { 0 } else { unfinished(&self.partial) };
        self.held += &String::from_utf8_lossy(self.partial.drain(..whole).as_slice());

        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let mut starts = self.held.char_indices().map(|(start, _)| start);
        let may_stop = |&start: &usize| !last && self.stops.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = stop.or_else(|| starts.find(may_stop)).unwrap_or(self.held.len());
        (self.held.drain(..certain).collect(), stop.is_some())
    }
}

/// How many bytes at the end begin a character that more bytes could finish.
fn unfinished(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(bytes: &[u8], token_len: usize, stops: &[&str]) -> (Vec<String>, bool) {
        let mut stream = TextStream::new(stops.iter().map(|&stop| stop.into()).collect());
        let mut pieces = Vec::new();
        for (index, token) in bytes.chunks(token_len).enumerate() {
            let (text, stopped) = stream.push(token, (index + 1) * token_len >= bytes.len());
            pieces.push(text);
            if stopped {
                return (pieces, true);
            }
        }
        (pieces, false)
    }

    #[test]
    fn a_character_comes_whole_and_at_once() {
        assert_eq!(pieces("a€é!".as_bytes(), 1, &[]).0, ["a", "", "", "€", "", "é", "!"]);
        assert_eq!(pieces(b"\xff\xe2a\xe2\x82", 1, &[]).0, ["\u{fffd}", "", "\u{fffd}a", "", "\u{fffd}"]);
    }

    #[test]
    fn any_bytes_in_any_tokens_give_their_lossy_text() {
        let alphabet = [b'a', 0x80, 0x9f, 0xa0, 0xc3, 0xe0, 0xed, 0xf0, 0xff];
        let random = |i| alphabet[brood_es::noise::split_mix(0, i) as usize % alphabet.len()];
        let bytes: Vec<u8> = (0..5000).map(random).collect();
        for token_len in 1..6 {
            assert_eq!(pieces(&bytes, token_len, &[]).0.concat(), String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn no_part_of_a_stop_string_is_shown() {
        for token_len in 1..12 {
            let shown = |text: &str, stops| {
                let (pieces, stopped) = pieces(text.as_bytes(), token_len, stops);
                (pieces.concat(), stopped)
            };
            assert_eq!(shown("xaaab!", &["aab"]), ("xa".into(), true));
            assert_eq!(shown("é€é€!?", &["?", "€!"]), ("é€é".into(), true));
            assert_eq!(shown("the en", &["end"]), ("the en".into(), false));
        }
    }

    #[test]
    fn text_is_held_no_longer_than_it_must_be() {
        assert_eq!(pieces(b"ababx.", 1, &["abc"]).0, ["", "", "ab", "", "abx", "."]);
    }
}
