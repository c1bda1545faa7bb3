//! Takes connections, one request each. When room runs out, those that have stalled longest make way.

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
use super::site::{MAX_PROFILES, Site};
use crate::host::sockets::SocketTable;

/// Of the connections that wait for their client, and not for a profile.
const MAX_STALLED: usize = 256;
pub const MAX_OPEN: usize = MAX_PROFILES + MAX_STALLED;
/// A collector with `params` repeats `seconds=` once for every target that it has.
const MAX_REQUEST_BYTES: usize = 64 << 10;
const TIME_TO_ASK: Duration = Duration::from_secs(10);
const TIME_TO_READ: Duration = Duration::from_secs(30);
/// Of all replies but the latest.
const MAX_UNREAD_BYTES: usize = 16 << 20;
/// After a failure to accept, as for lack of descriptors.
const PAUSE: Duration = Duration::from_millis(100);
/// A client whose machine has gone closes nothing. It is probed this often, and so many times.
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
const PROBES: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Asking,
    /// For its profile.
    Waiting,
    Reading {
        bytes: usize,
    },
}

/// From the oldest on.
#[derive(Default)]
struct Pool(RefCell<BTreeMap<u64, (AbortHandle, Phase)>>);

impl Pool {
    /// Returns whether there was one.
    fn close_oldest(&self, is_eligible: impl Fn(Phase) -> bool) -> bool {
        let oldest = self.0.borrow_mut().extract_if(.., |_, (_, phase)| is_eligible(*phase)).next();
        oldest.inspect(|(_, (task, _))| task.abort()).is_some()
    }

    fn stalled(&self) -> usize {
        self.0.borrow().values().filter(|(_, phase)| *phase != Phase::Waiting).count()
    }

    fn unread_bytes(&self) -> usize {
        let unread =
            |(_, phase): &(_, Phase)| if let Phase::Reading { bytes } = phase { *bytes } else { 0 };
        self.0.borrow().values().map(unread).sum()
    }
}

/// A connection's place in the pool.
struct Seat {
    pool: Rc<Pool>,
    number: u64,
}

impl Seat {
    fn enter(&self, phase: Phase) {
        self.pool.0.borrow_mut().entry(self.number).and_modify(|entry| entry.1 = phase);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.pool.0.borrow_mut().remove(&self.number);
    }
}

/// Has the kernel end the connections of clients that have vanished. They inherit the settings.
pub fn probe_idle_clients(listener: &std::net::TcpListener) -> rustix::io::Result<()> {
    sockopt::set_socket_keepalive(listener, true)?;
    sockopt::set_tcp_keepidle(listener, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(listener, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepcnt(listener, PROBES)
}

pub async fn accept_all(listener: TcpListener, sockets: SocketTable, site: Site) {
    let (pool, site) = (Rc::<Pool>::default(), Rc::new(site));
    for number in 0.. {
        let accepted = listener.accept().await;
        if accepted.is_err() || pool.stalled() >= MAX_STALLED {
            pool.close_oldest(|phase| phase != Phase::Waiting);
        }
        let Ok((stream, client)) = accepted else {
            sleep(PAUSE).await;
            continue;
        };
        let Ok(server) = stream.local_addr() else { continue };
        let connection = Connection { client, server, sockets };
        let seat = Seat { pool: Rc::clone(&pool), number };
        let task = spawn_local(converse(stream, connection, seat, Rc::clone(&site)));
        pool.0.borrow_mut().insert(number, (task.abort_handle(), Phase::Asking));
        // A request that has come is read before its connection can count as stalled.
        yield_now().await;
    }
}

/// A filter may be typed into a URL with `<`, `>` and quotes as they are, and curl sends it so.
/// hyper would refuse the request line without saying why.
fn escape_comparisons(request_line: &[u8]) -> Vec<u8> {
    let escape = |&byte: &u8| match byte {
        b'"' | b'<' | b'>' => format!("%{byte:02X}").into_bytes(),
        _ => vec![byte],
    };
    request_line.iter().flat_map(escape).collect()
}

/// Reads a request up to the empty line after its headers, or as much of it as is allowed.
async fn read_head(reader: impl AsyncBufRead + Unpin) -> std::io::Result<Vec<u8>> {
    let (mut head, mut reader) = (Vec::new(), reader.take(MAX_REQUEST_BYTES as u64));
    while head.trim_ascii_start().is_empty() && reader.read_until(b'\n', &mut head).await? > 0 {}
    let mut head = escape_comparisons(&head);
    while !head.ends_with(b"\n\r\n")
        && !head.ends_with(b"\n\n")
        && reader.read_until(b'\n', &mut head).await? > 0
    {}
    Ok(head)
}

/// hyper gets only the request's head. It would stop reading at any byte after that, and so not see
/// the client leave.
async fn converse(mut stream: TcpStream, connection: Connection, seat: Seat, site: Rc<Site>) {
    let (reader, writer) = stream.split();
    let mut reader = BufReader::with_capacity(1024, reader);
    let Ok(Ok(head)) = timeout(TIME_TO_ASK, read_head(&mut reader)).await else { return };
    let (seat, site, left, replied) = (&seat, &site, &Notify::new(), &Notify::new());
    let service = service_fn(|request| async move {
        let reply = tokio::select! {
            biased;
            reply = site.answer(&request, connection, || seat.enter(Phase::Waiting)) => reply,
            () = left.notified() => return Err("the client has left"),
        };
        while seat.pool.unread_bytes() > MAX_UNREAD_BYTES
            && seat.pool.close_oldest(|phase| matches!(phase, Phase::Reading { .. }))
        {}
        seat.enter(Phase::Reading { bytes: reply.body.len() });
        replied.notify_one();
        Ok(reply.into_response())
    });
    // A client that sends on and on counts as having left too.
    let watch_client = async {
        let mut rest = reader.take(MAX_REQUEST_BYTES as u64);
        let _ = tokio::io::copy_buf(&mut rest, &mut tokio::io::sink()).await;
        left.notify_one();
        std::future::pending::<()>().await;
    };
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    let stream = TokioIo::new(tokio::io::join(head.as_slice(), writer));
    tokio::select! {
        biased;
        () = watch_client => {}
        _ = builder.serve_connection(stream, service) => {}
        () = async { replied.notified().await; sleep(TIME_TO_READ).await } => {}
    }
}
