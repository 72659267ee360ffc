//! Reads files of lines whose end may be torn.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::ops::{ControlFlow, Range};
use std::path::Path;

/// Longer than any line that is written. What runs on for longer is damage, and is read in pieces of this size.
const MAX_LINE_BYTES: u64 = 1 << 18;

/// Hands over each whole line within `bytes`, with where it starts.
pub fn read_lines(
    mut file: File,
    bytes: Range<u64>,
    mut each: impl FnMut(&[u8], u64) -> ControlFlow<()>,
) -> io::Result<ControlFlow<()>> {
    let mut at = file.seek(SeekFrom::Start(bytes.start))?;
    let mut reader = BufReader::with_capacity(1 << 16, file.take(bytes.end.saturating_sub(at)));
    let mut line = Vec::new();
    loop {
        line.clear();
        let length = (&mut reader).take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
        if !line.ends_with(b"\n") && length < MAX_LINE_BYTES {
            return Ok(ControlFlow::Continue(()));
        }
        if each(&line, at).is_break() {
            return Ok(ControlFlow::Break(()));
        }
        at += length;
    }
}

/// A file's last whole line and where it ends: nothing and 0 if there is none, or no file.
pub(super) fn last_whole_line(path: &Path) -> io::Result<(Vec<u8>, u64)> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Vec::new(), 0)),
        file => file?,
    };
    let length = file.metadata()?.len();
    // A power cut may leave any length of zeros at the end.
    let mut reach = 1 << 12;
    loop {
        let start = length.saturating_sub(reach);
        let mut found = None;
        let _ = read_lines(file.try_clone()?, start..length, |line, at| {
            if line.ends_with(b"\n") && (at > start || start == 0) {
                found = Some((line.to_vec(), at + line.len() as u64));
            }
            ControlFlow::Continue(())
        })?;
        if found.is_some() || start == 0 {
            return Ok(found.unwrap_or_default());
        }
        reach *= 8;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_is_found_behind_any_damage() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let long = format!("{}\n", "a".repeat(5000));
        for zeros in [0, 1, 4095, 4096, 600_000] {
            std::fs::write(&file, format!("first\n{long}{}", "\0".repeat(zeros))).unwrap();
            assert_eq!(last_whole_line(file.path()).unwrap(), (long.clone().into_bytes(), 5007));
        }
        std::fs::write(&file, "torn").unwrap();
        assert_eq!(last_whole_line(file.path()).unwrap(), (Vec::new(), 0));
    }
}
