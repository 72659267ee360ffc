//! Compressed files, of one member or of many end to end.

use std::io::{self, Read};

use super::stream::{Stream, buffered};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
    Xz,
}

impl Compression {
    /// `extension` is in lower case.
    pub(crate) fn from_extension(extension: &str) -> Option<Self> {
        match extension {
            "gz" | "gzip" => Some(Self::Gzip),
            "zst" | "zstd" => Some(Self::Zstd),
            "xz" => Some(Self::Xz),
            _ => None,
        }
    }

    pub(crate) fn from_head(head: &[u8]) -> Option<Self> {
        match head {
            [0x1f, 0x8b, 8, ..] => Some(Self::Gzip),
            // pzstd starts with a frame that decoders skip.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            _ => None,
        }
    }

    pub(crate) fn open(self, stream: Stream) -> io::Result<Stream> {
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(stream)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(stream)?;
                // Large dumps are often packed with `--long=31`.
                decoder.window_log_max(31)?;
                Box::new(decoder)
            }
        };
        Ok(buffered(BlameFile { decoder, compression: self }))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
        }
    }
}

/// Says of a decoder's errors that the file is at fault.
struct BlameFile {
    decoder: Box<dyn Read>,
    compression: Compression,
}

impl Read for BlameFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|cause| match cause.raw_os_error() {
            Some(_) => cause,
            None => io::Error::other(format!(
                "broken {} file ({cause}); download or compress it again",
                self.compression.name()
            )),
        })
    }
}
