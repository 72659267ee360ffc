//! Reads a file of lines that another thread or process appends to, and now and then cuts back.

use std::fs::File;
use std::io;
use std::ops::{ControlFlow, Range};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Instant;

use brood_coordinator::folder::{cannot_read, read_lines};
use brood_proto::Error;

/// What is made of a file's lines.
pub(crate) trait LineSink: Clone {
    /// Takes the line that starts at byte `at`, and returns whether it made sense.
    fn add(&mut self, line: &[u8], at: u64) -> bool;
}

pub(crate) struct Tail<L> {
    path: PathBuf,
    /// Where the next line starts.
    end: u64,
    /// The line before. While it is still in its place, the file has not been cut.
    last: Vec<u8>,
    /// What `lines` is before it has taken any.
    empty: L,
    pub lines: L,
    /// The lines that made no sense.
    pub damaged: u64,
}

impl<L: LineSink> Tail<L> {
    pub fn new(path: PathBuf, empty: L) -> Self {
        Self { path, end: 0, last: Vec::new(), lines: empty.clone(), empty, damaged: 0 }
    }

    fn start_over(&mut self) {
        *self = Self::new(self.path.clone(), self.empty.clone());
    }

    /// Reads new lines until `deadline`, but at least some. Returns the share of the file that is read by now.
    pub fn catch_up(&mut self, deadline: Instant) -> Result<f64, Error> {
        match File::open(&self.path).and_then(|file| self.read_on(file, deadline)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.start_over();
                Ok(1.0)
            }
            share => share.map_err(cannot_read(&self.path)),
        }
    }

    /// Changes whenever the lines do.
    pub fn revision(&self) -> String {
        format!("{}-{:08x}", self.end, crc32c::crc32c(&self.last))
    }

    /// Reads once more the lines that start within `bytes`.
    pub fn reread(&self, bytes: Range<u64>, mut each: impl FnMut(&[u8])) -> Result<(), Error> {
        let each = |line: &[u8], _| {
            each(line);
            ControlFlow::Continue(())
        };
        let read = File::open(&self.path).and_then(|file| read_lines(file, bytes.start..bytes.end.min(self.end), each));
        read.map(drop).map_err(cannot_read(&self.path))
    }

    fn read_on(&mut self, file: File, deadline: Instant) -> io::Result<f64> {
        let mut there = vec![0; self.last.len()];
        if file.read_exact_at(&mut there, self.end - self.last.len() as u64).is_err() || there != self.last {
            self.start_over();
        }
        let length = file.metadata()?.len();
        let mut count = 0u32;
        let flow = read_lines(file, self.end..length, |line, at| {
            self.damaged += u64::from(!self.lines.add(line, at));
            self.end = at + line.len() as u64;
            line.clone_into(&mut self.last);
            count += 1;
            let late = count.is_multiple_of(1024) && Instant::now() >= deadline;
            if late { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(if flow.is_break() { self.end as f64 / length as f64 } else { 1.0 })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    impl LineSink for Vec<u32> {
        fn add(&mut self, line: &[u8], _: u64) -> bool {
            String::from_utf8_lossy(line).trim().parse().map(|number| self.push(number)).is_ok()
        }
    }

    #[test]
    fn it_follows_a_file_that_grows_is_cut_and_goes() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("numbers");
        let later = Instant::now() + Duration::from_secs(600);
        let mut tail = Tail::<Vec<u32>>::new(path.clone(), Vec::new());
        let stages: [(&str, &[u32], u64); 5] = [
            ("1\n2\n3", &[1, 2], 0),
            ("1\n2\n34\nx\n5\n", &[1, 2, 34, 5], 1),
            ("1\n2\n66\n7\n8\n9\n", &[1, 2, 66, 7, 8, 9], 0),
            ("1\n", &[1], 0),
            ("", &[], 0),
        ];
        for (text, numbers, damaged) in stages {
            let before = tail.revision();
            if text.is_empty() { std::fs::remove_file(&path) } else { std::fs::write(&path, text) }.unwrap();
            assert_eq!(tail.catch_up(later).unwrap(), 1.0);
            assert_eq!((&tail.lines[..], tail.damaged), (numbers, damaged));
            assert_ne!(tail.revision(), before);
        }
    }

    #[test]
    fn a_long_file_is_read_in_turns() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "7\n".repeat(2560)).unwrap();
        let mut tail = Tail::<Vec<u32>>::new(file.path().into(), Vec::new());
        assert_eq!([(); 3].map(|()| tail.catch_up(Instant::now()).unwrap()), [0.4, 0.8, 1.0]);
        assert_eq!(tail.lines.len(), 2560);
    }
}
