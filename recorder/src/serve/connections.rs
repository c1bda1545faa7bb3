//! Takes connections, one request each. When room runs out, those that have stalled longest make way.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use super::site::{MAX_PROFILES, Site};

pub const MAX_OPEN: usize = 2 * MAX_PROFILES;
const MAX_REQUEST_BYTES: usize = 8192;
/// For the first line, and again for the rest.
const TIME_TO_ASK: Duration = Duration::from_secs(5);
const TIME_TO_READ: Duration = Duration::from_secs(30);
/// Of all replies but the latest.
const MAX_UNREAD_BYTES: usize = 16 << 20;
/// After a failure to accept, as for lack of descriptors.
const PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Asking,
    /// For us.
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

pub async fn accept_all(listener: TcpListener, site: Site) {
    let (pool, site) = (Rc::<Pool>::default(), Rc::new(site));
    for number in 0.. {
        let accepted = listener.accept().await;
        if accepted.is_err() || pool.0.borrow().len() >= MAX_OPEN {
            pool.close_oldest(|phase| phase != Phase::Waiting);
        }
        let Ok((stream, _)) = accepted else {
            sleep(PAUSE).await;
            continue;
        };
        let task = spawn_local(converse(
            stream,
            Seat { pool: Rc::clone(&pool), number },
            Rc::clone(&site),
        ));
        pool.0.borrow_mut().insert(number, (task.abort_handle(), Phase::Asking));
        // A request that has come is read before its connection can count as stalled.
        yield_now().await;
    }
}

/// hyper refuses these in a URL without saying why, and a filter that is typed by hand has them.
async fn first_line_escaped(reader: impl AsyncBufRead + Unpin) -> Option<Vec<u8>> {
    let (mut line, mut reader) = (Vec::new(), reader.take(MAX_REQUEST_BYTES as u64));
    timeout(TIME_TO_ASK, reader.read_until(b'\n', &mut line)).await.ok()?.ok()?;
    let escaped = |byte| match byte {
        b'"' | b'<' | b'>' => format!("%{byte:02X}").into_bytes(),
        _ => vec![byte],
    };
    Some(line.into_iter().flat_map(escaped).collect())
}

/// hyper drops the work for a client that has gone.
async fn converse(mut stream: TcpStream, seat: Seat, site: Rc<Site>) {
    let (reader, writer) = stream.split();
    let mut reader = BufReader::with_capacity(1024, reader);
    let Some(line) = first_line_escaped(&mut reader).await else { return };
    let stream = tokio::io::join(line.as_slice().chain(reader), writer);
    let (seat, site, replied) = (&seat, &site, &Notify::new());
    let service = service_fn(|request| async move {
        seat.enter(Phase::Waiting);
        let reply = site.answer(&request).await;
        while seat.pool.unread_bytes() > MAX_UNREAD_BYTES
            && seat.pool.close_oldest(|phase| matches!(phase, Phase::Reading { .. }))
        {}
        seat.enter(Phase::Reading { bytes: reply.body.len() });
        replied.notify_one();
        Ok::<_, Infallible>(reply.into_response())
    });
    let mut builder = http1::Builder::new();
    builder.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    builder.timer(TokioTimer::new()).header_read_timeout(TIME_TO_ASK);
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(stream), service) => {}
        () = async { replied.notified().await; sleep(TIME_TO_READ).await } => {}
    }
}
