//! Turns a bound port into a stream of connections, with their TLS handshakes done.

use std::io;
use std::time::Duration;

use brood_proto::wire::MAX_WORKERS;
use futures_util::{Stream, StreamExt, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const MAX_HANDSHAKES: usize = 1024;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A peer that takes none of what was sent to it for this long is cut off, which frees what was kept for it.
#[cfg(target_os = "linux")]
const UNREAD_TIMEOUT: Duration = Duration::from_secs(300);

/// A connection takes a file descriptor, and the usual soft limit is 1,024.
pub fn allow_many_connections() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// A whole fleet may dial at once, and the standard library's backlog is 128.
pub(crate) fn prepare(socket: std::net::TcpListener) -> io::Result<TcpListener> {
    rustix::net::listen(&socket, MAX_WORKERS as i32)?;
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket)
}

fn tune(socket: &TcpStream) -> io::Result<()> {
    // Some sandboxes lack the option, and only lose this protection.
    #[cfg(target_os = "linux")]
    let _ = rustix::net::sockopt::set_tcp_user_timeout(socket, UNREAD_TIMEOUT.as_millis() as u32);
    socket.set_nodelay(true)
}

pub(crate) fn plain(listener: TcpListener) -> impl Stream<Item = TcpStream> {
    stream::unfold(listener, |listener| async {
        loop {
            match listener.accept().await.and_then(|(socket, _)| tune(&socket).map(|()| socket)) {
                Ok(socket) => return Some((socket, listener)),
                // Most likely no descriptor is free until some connection closes.
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    })
}

pub(crate) fn encrypted(listener: TcpListener, tls: TlsAcceptor) -> impl Stream<Item = TlsStream<TcpStream>> {
    let handshakes = plain(listener).map(move |socket| tokio::time::timeout(HANDSHAKE_TIMEOUT, tls.accept(socket)));
    handshakes.buffer_unordered(MAX_HANDSHAKES).filter_map(|done| async { done.ok().and_then(io::Result::ok) })
}
