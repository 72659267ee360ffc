//! A hub on loopback with one model, `owner/tiny`. As on the real one, a small file is redirected within the hub, and a
//! large one to a store at another address.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What goes wrong with one request for a large file's bytes.
#[derive(Clone, Copy)]
pub enum Fault {
    Status(u16),
    /// The connection ends after half of the bytes.
    Cut,
    /// Nothing comes after half of them.
    Stall,
    FlipBit,
    IgnoreRange,
    /// A 429 that asks for a wait of so many seconds.
    RetryAfter(u64),
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    pub token: Option<&'static str>,
    pub faults: Vec<Fault>,
    /// Every connection ends without a reply.
    pub down: bool,
    /// It answers everything with a page, as a captive portal does.
    pub portal: bool,
    /// So many of the next connections end without a reply.
    pub drops: usize,
    /// From the next request on, it answers 429 for a while, with this `Retry-After`.
    pub busy_for: Option<u64>,
    busy_since: Option<Instant>,
    /// The requests that it answered so.
    pub refused: usize,
    pub requests: usize,
    /// The name and first byte of each file that was sent.
    pub sent: Vec<(String, usize)>,
    pub store_saw_token: bool,
    stalled: Vec<TcpStream>,
}

pub struct MockHub {
    pub endpoint: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    pub fn start(files: Vec<(&str, Vec<u8>)>) -> Self {
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [endpoint, store] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        for listener in listeners {
            let (state, store) = (state.clone(), store.clone());
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| state.lock().unwrap().serve(stream, &store));
            });
        }
        Self { endpoint, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

pub fn etag(name: &str, bytes: &[u8]) -> String {
    let hash = ring::digest::digest(&ring::digest::SHA256, bytes);
    let len = if name.ends_with(".safetensors") { 32 } else { 20 };
    hash.as_ref()[..len].iter().map(|byte| format!("{byte:02x}")).collect()
}

fn reply(mut stream: &TcpStream, status: u16, headers: &str, len: usize, body: &[u8]) {
    let head = format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {len}\r\n{headers}\r\n");
    let _ = stream.write_all(&[head.as_bytes(), body].concat());
}

impl State {
    fn serve(&mut self, stream: TcpStream, store: &str) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |prefix: &str| lines.iter().find_map(|line| line.strip_prefix(prefix));
        let words: Vec<_> = lines.iter().take(1).flat_map(|line| line.split(' ')).collect();
        let [method, path, _] = words[..] else { return };
        let (folder, name) = path.rsplit_once('/').unwrap();
        let token = header("authorization: Bearer ");
        let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        self.requests += 1;
        let busy_for =
            self.busy_for.filter(|&it| self.busy_since.get_or_insert_with(Instant::now).elapsed().as_secs() < it);
        if let Some(seconds) = busy_for {
            self.refused += 1;
            return reply(&stream, 429, &format!("retry-after: {seconds}\r\n"), 0, b"");
        }
        match self.files.get(name).cloned() {
            _ if self.down => {}
            _ if self.drops > 0 => self.drops -= 1,
            _ if self.portal => reply(&stream, 200, "", 0, b""),
            Some(bytes) if folder == "/store" => {
                self.store_saw_token |= token.is_some();
                self.send(stream, name, bytes, start);
            }
            _ if self.token.is_some() && token != self.token => reply(&stream, 401, "", 0, b""),
            Some(bytes) if folder == "/small" => {
                let headers = format!("x-repo-commit: {COMMIT}\r\netag: W/\"{}\"\r\n", etag(name, &bytes));
                self.sent.extend((method == "GET").then(|| (name.into(), 0)));
                reply(&stream, 200, &headers, bytes.len(), if method == "GET" { &bytes } else { b"" });
            }
            Some(bytes) if [Some("main"), Some(COMMIT)].contains(&folder.strip_prefix("/owner/tiny/resolve/")) => {
                let large = format!(
                    "x-repo-commit: {COMMIT}\r\nx-linked-etag: \"{}\"\r\nx-linked-size: {}\r\n",
                    etag(name, &bytes),
                    bytes.len()
                );
                match name.ends_with(".safetensors") {
                    true => reply(&stream, 302, &format!("{large}location: {store}/store/{name}\r\n"), 0, b""),
                    false => reply(&stream, 307, &format!("location: /small/{name}\r\n"), 0, b""),
                }
            }
            _ => reply(&stream, 404, "", 0, b""),
        }
    }

    fn send(&mut self, stream: TcpStream, name: &str, mut bytes: Vec<u8>, mut start: usize) {
        let (fault, len) = ((!self.faults.is_empty()).then(|| self.faults.remove(0)), bytes.len());
        match fault {
            Some(Fault::Status(status)) => return reply(&stream, status, "", 0, b""),
            Some(Fault::RetryAfter(seconds)) => {
                return reply(&stream, 429, &format!("retry-after: {seconds}\r\n"), 0, b"");
            }
            Some(Fault::Cut | Fault::Stall) => bytes.truncate(start.midpoint(len)),
            Some(Fault::FlipBit) => bytes[len - 1] ^= 1,
            Some(Fault::IgnoreRange) => start = 0,
            None => {}
        }
        self.sent.push((name.into(), start));
        match start {
            0 => reply(&stream, 200, "", len, &bytes),
            _ => reply(
                &stream,
                206,
                &format!("content-range: bytes {start}-{}/{len}\r\n", len - 1),
                len - start,
                &bytes[start..],
            ),
        }
        self.stalled.extend(matches!(fault, Some(Fault::Stall)).then_some(stream));
    }
}
