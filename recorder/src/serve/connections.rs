//! Accepts connections, and serves one request on each.
//!
//! A connection is "stalled" while it waits for its client to send the request or to read the
//! reply. When there are too many, the oldest stalled connection is closed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use super::access::Connection;
use super::handler::{Handler, MAX_PROFILES};
use crate::host::sockets::SocketTable;

/// The most connections that may wait for their client, as opposed to waiting for a profile.
const MAX_STALLED: usize = 256;
pub const MAX_OPEN: usize = MAX_PROFILES + MAX_STALLED;
/// This is large because a collector that is configured with `params` repeats `seconds=` once for
/// each of its targets.
const MAX_REQUEST_BYTES: usize = 64 << 10;
/// How long a client may take to send its request.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client may take to read its reply.
const REPLY_TIMEOUT: Duration = Duration::from_secs(30);
/// The limit on the total size of the replies that are being sent, not counting the latest.
const MAX_UNREAD_BYTES: usize = 16 << 20;
/// How long to wait after `accept` fails, as it does when descriptors run out.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);
/// TCP keepalive settings. A client whose machine has gone down never closes its connection.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const KEEPALIVE_PROBES: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    ReadingRequest,
    AwaitingProfile,
    SendingReply { bytes: usize },
}

/// The task and phase of each open connection, by its sequence number, so oldest first.
#[derive(Default)]
struct Pool(RefCell<BTreeMap<u64, (AbortHandle, Phase)>>);

impl Pool {
    /// Closes the oldest connection in an eligible phase. Returns false if there is none.
    fn close_oldest(&self, is_eligible: impl Fn(Phase) -> bool) -> bool {
        let oldest = self.0.borrow_mut().extract_if(.., |_, (_, phase)| is_eligible(*phase)).next();
        let Some((_, (task, _))) = oldest else { return false };
        task.abort();
        true
    }

    fn stalled(&self) -> usize {
        self.0.borrow().values().filter(|(_, phase)| *phase != Phase::AwaitingProfile).count()
    }

    fn unread_bytes(&self) -> usize {
        let unread = |(_, phase): &(_, Phase)| {
            if let Phase::SendingReply { bytes } = phase { *bytes } else { 0 }
        };
        self.0.borrow().values().map(unread).sum()
    }
}

/// A connection's entry in the pool, which is removed when this is dropped.
struct PoolEntry {
    pool: Rc<Pool>,
    number: u64,
}

impl PoolEntry {
    fn set_phase(&self, phase: Phase) {
        self.pool.0.borrow_mut().entry(self.number).and_modify(|entry| entry.1 = phase);
    }
}

impl Drop for PoolEntry {
    fn drop(&mut self) {
        self.pool.0.borrow_mut().remove(&self.number);
    }
}

/// Turns on TCP keepalive, so that the kernel ends the connections of clients that have vanished.
/// Accepted sockets inherit the listener's settings.
pub fn enable_keepalive(listener: &std::net::TcpListener) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(listener, true)?;
    sockopt::set_tcp_keepidle(listener, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(listener, KEEPALIVE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(listener, KEEPALIVE_PROBES)
}

pub async fn accept_all(listener: TcpListener, sockets: SocketTable, handler: Handler) {
    let pool = Rc::<Pool>::default();
    let handler = Rc::new(handler);
    for number in 0.. {
        let accepted = listener.accept().await;
        if accepted.is_err() || pool.stalled() >= MAX_STALLED {
            pool.close_oldest(|phase| phase != Phase::AwaitingProfile);
        }
        let Ok((stream, client)) = accepted else {
            sleep(ACCEPT_RETRY_DELAY).await;
            continue;
        };
        let Ok(server) = stream.local_addr() else { continue };
        let connection = Connection { client, server, sockets };
        let pool_entry = PoolEntry { pool: Rc::clone(&pool), number };
        let task =
            spawn_local(handle_connection(stream, connection, pool_entry, Rc::clone(&handler)));
        pool.0.borrow_mut().insert(number, (task.abort_handle(), Phase::ReadingRequest));
        // Let the task read a request that has already arrived, so that its connection is not
        // closed as stalled.
        yield_now().await;
    }
}

/// Percent-encodes `<`, `>` and `"`. A filter in a URL may have them unescaped, and curl sends them
/// as they are. hyper would reject such a request line without saying why.
fn escape_comparisons(request_line: &[u8]) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'"' | b'<' | b'>' => format!("%{byte:02X}").into_bytes(),
        _ => vec![byte],
    };
    request_line.iter().flat_map(escape).collect()
}

/// Reads a request up to the empty line after its headers, but at most [`MAX_REQUEST_BYTES`].
async fn read_head(reader: impl AsyncBufRead + Unpin) -> std::io::Result<Vec<u8>> {
    let mut head = Vec::new();
    let mut reader = reader.take(MAX_REQUEST_BYTES as u64);
    while head.trim_ascii_start().is_empty() && reader.read_until(b'\n', &mut head).await? > 0 {}
    let mut head = escape_comparisons(&head);
    while !head.ends_with(b"\n\r\n")
        && !head.ends_with(b"\n\n")
        && reader.read_until(b'\n', &mut head).await? > 0
    {}
    Ok(head)
}

/// Serves one request. hyper is given only the request's head: it would stop reading at any byte
/// after that, and so would not notice the client disconnecting.
async fn handle_connection(
    mut stream: TcpStream,
    connection: Connection,
    pool_entry: PoolEntry,
    handler: Rc<Handler>,
) {
    let (reader, writer) = stream.split();
    let mut reader = BufReader::with_capacity(1024, reader);
    let Ok(Ok(head)) = timeout(REQUEST_TIMEOUT, read_head(&mut reader)).await else { return };
    // References, so that the `async move` block below does not take the values.
    let pool_entry = &pool_entry;
    let handler = &handler;
    let disconnected = &Notify::new();
    let replied = &Notify::new();
    let service = service_fn(|request| async move {
        let starts_waiting = || pool_entry.set_phase(Phase::AwaitingProfile);
        let reply = tokio::select! {
            biased;
            reply = handler.answer(&request, connection, starts_waiting) => reply,
            () = disconnected.notified() => return Err("the client has left"),
        };
        while pool_entry.pool.unread_bytes() > MAX_UNREAD_BYTES
            && pool_entry.pool.close_oldest(|phase| matches!(phase, Phase::SendingReply { .. }))
        {
        }
        pool_entry.set_phase(Phase::SendingReply { bytes: reply.body.len() });
        replied.notify_one();
        Ok(reply.into_response())
    });
    // A client that keeps sending is treated as having disconnected too.
    let watch_client = async {
        let mut rest = reader.take(MAX_REQUEST_BYTES as u64);
        let _ = tokio::io::copy_buf(&mut rest, &mut tokio::io::sink()).await;
        disconnected.notify_one();
        std::future::pending::<()>().await;
    };
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    let stream = TokioIo::new(tokio::io::join(head.as_slice(), writer));
    tokio::select! {
        biased;
        () = watch_client => {}
        _ = builder.serve_connection(stream, service) => {}
        () = async { replied.notified().await; sleep(REPLY_TIMEOUT).await } => {}
    }
}
