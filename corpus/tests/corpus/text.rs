//! Encodings, line ends and compression.

use super::*;

const SCRIPTS: [&str; 4] = [
    "It was the best of times,\nit was the worst of times. Café 🙂\n\nThe end.\n",
    "Все счастливые семьи похожи друг на друга,\nкаждая несчастливая семья несчастлива по-своему.\n",
    "道可道，非常道。名可名，非常名。\n无名天地之始；有名万物之母。道生一。\n故常无欲，以观其妙。\n",
    "　吾輩は猫である。名前はまだ無い。\n　どこで生れたか、一向に見当がつかぬ。\n",
];

#[test]
fn every_encoding_and_line_end_gives_the_clean_text() {
    for clean in SCRIPTS {
        for (bom, line_end) in [("", "\n"), ("", "\r\n"), ("\u{feff}", "\r\n"), ("\u{feff}", "\r")] {
            let text = format!("{bom}{}", clean.replace('\n', line_end));
            let utf32 = text.chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
            for bytes in [utf16(&text, u16::to_le_bytes), utf16(&text, u16::to_be_bytes), utf32, text.into_bytes()] {
                assert_eq!(read("a.txt", &bytes), clean, "{bytes:x?}");
            }
        }
    }
}

#[test]
fn line_ends_and_surrogates_may_straddle_buffers() {
    // The period is odd in bytes and in units, so buffers end at every place in it.
    let text = "a🙂\r\n".repeat(150_000);
    let clean = text.replace('\r', "");
    assert!(read("a.txt", &text) == clean);
    assert!(read("a.txt", utf16(&text, u16::to_le_bytes)) == clean);
}

#[test]
fn raw_keeps_the_bytes_but_still_unpacks() {
    let sandbox = Sandbox::new();
    let bytes = utf16("\u{feff}one\r\ntwo", u16::to_le_bytes);
    sandbox.write("a.txt", &bytes);
    sandbox.write("a.txt.gz", gzip(&bytes));
    for name in ["a.txt", "a.txt.gz"] {
        assert_eq!(sandbox.text(&[name]), "one\ntwo");
        assert_eq!(sandbox.cache().build(&Sources { raw: true, ..sandbox.sources(&[name]) }).unwrap().as_ref(), bytes);
    }
}

#[test]
fn bytes_of_no_known_encoding_are_kept() {
    let sandbox = Sandbox::new();
    for bytes in [&b"caf\xe9 au lait"[..], b"\x01\0\x02\0\0\0\r\n"] {
        sandbox.write("a.txt", bytes);
        assert_eq!(sandbox.build(&["a.txt"]).as_ref(), bytes);
    }
}

#[test]
fn a_stray_nul_does_not_make_a_file_binary() {
    assert_eq!(read("a.txt", "a stray \0 in a sentence\r\n"), "a stray \0 in a sentence\n");
}

#[test]
fn broken_utf16_is_refused_with_its_line() {
    let whole = utf16("\u{feff}one\ntwo 🙂", u16::to_le_bytes);
    for cut in [1, 2] {
        assert_refused("a.txt", &whole[..whole.len() - cut], "a.txt: line 2 is not valid UTF-16");
    }
}

#[test]
fn compressed_files_are_read_to_their_last_member() {
    let packers = [("gz", gzip as fn(_) -> _), ("zst", zstd), ("xz", xz)];
    for (extension, pack) in packers {
        let packed = [pack("one\r"), pack("\ntwo")].concat();
        for name in [format!("a.txt.{extension}"), format!("A.TXT.{}", extension.to_uppercase()), "a".into()] {
            assert_eq!(read(&name, &packed), "one\ntwo");
        }
        let name = format!("a.{extension}");
        assert_refused(&name, &packed[..packed.len() - 3], &format!("{name}: broken"));
        assert_refused(&name, "<html>404</html>", &format!("{name}: broken"));
    }
    assert_eq!(read("a.txt.gz", gzip(gzip("twice"))), "twice");
    assert_refused("a.gz", gzip(gzip(gzip(gzip("deep")))), "a.gz: compressed more than 3 times");
}

#[test]
fn other_formats_are_named() {
    assert_refused("a.tar.gz", gzip([&[0; 257][..], b"ustar\0"].concat()), "a.tar.gz: this is a tar archive");
    assert_refused("a.zip", b"PK\x03\x04", "a.zip: this is a zip archive");
    assert_refused("a.bz2", b"BZh91AY&SY", "a.bz2: this is a bzip2 file");
    assert_refused("a.jsonl.gz", "version https://git-lfs.github.com/spec/v1\n", "a.jsonl.gz: a Git LFS pointer");
}

#[test]
fn no_text_is_refused() {
    assert_refused("a.txt", "", "a.txt: the corpus is empty");
    assert_refused("a.txt", "\u{feff}", "a.txt: the corpus is empty");
    assert!(Sandbox::new().refusal(&["absent"]).starts_with("absent: No such file"));
}
