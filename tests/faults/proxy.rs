//! A TCP proxy in front of a test's own coordinator, which can slow a link down or cut it without a reset.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

/// Each way, while the proxy is slow.
const DELAY: Duration = Duration::from_millis(15);

#[derive(Default)]
struct Switches {
    fast: AtomicBool,
    cut: AtomicBool,
    closed: AtomicBool,
}

/// It starts slow, so that a run lasts until the test has struck, whatever the machine's speed.
pub struct Proxy {
    pub address: String,
    switches: Arc<Switches>,
}

impl Proxy {
    /// Forwards to the address that the file holds when a connection is made.
    pub fn new(address_file: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap().to_string(), switches: Arc::default() };
        let switches = proxy.switches.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten().take_while(|_| !switches.closed.load(SeqCst)) {
                let Ok(server) =
                    std::fs::read_to_string(&address_file).and_then(|text| TcpStream::connect(text.trim()))
                else {
                    continue;
                };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (from, to, switches) = (from.try_clone().unwrap(), to.try_clone().unwrap(), switches.clone());
                    thread::spawn(move || pump(from, to, &switches));
                }
            }
        });
        proxy
    }

    pub fn speed_up(&self) {
        self.switches.fast.store(true, SeqCst);
    }

    /// While the link is cut nothing passes, not even that a side has closed.
    pub fn set_cut(&self, cut: bool) {
        self.switches.cut.store(cut, SeqCst);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.switches.closed.store(true, SeqCst);
        self.set_cut(false);
        let _ = TcpStream::connect(&self.address);
    }
}

fn pump(mut from: TcpStream, mut to: TcpStream, switches: &Switches) {
    let _ = to.set_nodelay(true);
    let mut buffer = vec![0; 1 << 18];
    loop {
        let length = from.read(&mut buffer).unwrap_or(0);
        if !switches.fast.load(SeqCst) {
            thread::sleep(DELAY);
        }
        while switches.cut.load(SeqCst) {
            thread::sleep(DELAY);
        }
        if length == 0 || to.write_all(&buffer[..length]).is_err() {
            let _ = to.shutdown(Shutdown::Both);
            return;
        }
    }
}
