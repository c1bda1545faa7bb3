//! Answers a request. None changes anything.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use hyper::{Method, Request, StatusCode};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::access::Access;
use super::metrics;
use super::query::{Offer, Product, Query, Span};
use super::render::Order;
use super::reply::{Reply, TEXT};
use crate::host::clock::Clock;
use crate::output::window::{Mark, Start, Window};

/// That are asked for and not yet made.
pub const MAX_PROFILES: usize = 128;
/// A request that comes this soon after a mark starts there, so that one client's profiles join up.
const JOINING_NS: u64 = 100_000_000;
const TIME_TO_MARK: Duration = Duration::from_secs(10);

const INDEX: &str = "\
/debug/pprof/profile   where the time runs, for pprof
/debug/pprof/offcpu    where threads wait, for pprof
/flamegraph            a page to look at
/metrics               the ledger and recorder's own cost, for Prometheus

The first three take seconds=N or last=TIME, and filter=EXPR.
";

pub struct Site {
    window: Window,
    access: Access,
    orders: Sender<Order>,
    places: Semaphore,
    /// By status.
    replies: RefCell<BTreeMap<u16, u64>>,
}

impl Site {
    pub fn new(window: Window, access: Access, orders: Sender<Order>) -> Self {
        Self {
            window,
            access,
            orders,
            places: Semaphore::new(MAX_PROFILES),
            replies: RefCell::default(),
        }
    }

    pub async fn answer<B>(&self, request: &Request<B>) -> Reply {
        let reply = self.route(request).await.unwrap_or_else(|refusal| refusal);
        *self.replies.borrow_mut().entry(reply.status.as_u16()).or_default() += 1;
        reply
    }

    async fn route<B>(&self, request: &Request<B>) -> Result<Reply, Reply> {
        self.access.check(request)?;
        if request.method() != Method::GET {
            return Err(Reply::refusal(
                StatusCode::METHOD_NOT_ALLOWED,
                "nothing can be changed from here; use GET",
            ));
        }
        let product = match request.uri().path() {
            "/debug/pprof/profile" => Product::Running,
            "/debug/pprof/offcpu" => Product::Waiting,
            "/flamegraph" => Product::Page,
            "/metrics" => {
                let text = metrics::text(&self.window.contents(), &self.replies.borrow());
                return Ok(Reply::new(metrics::CONTENT_TYPE, text));
            }
            "/" | "/debug/pprof" | "/debug/pprof/" => return Ok(Reply::new(TEXT, INDEX)),
            _ => {
                return Err(Reply::refusal(
                    StatusCode::NOT_FOUND,
                    format!("there is no such path; these are:\n{INDEX}"),
                ));
            }
        };
        let (header, longest) =
            (&Arc::clone(self.window.contents().header()), self.window.size().length);
        let offer =
            Offer { header, longest, shows_addresses: matches!(self.access, Access::Token(_)) };
        let query = Query::parse(product, request.uri().query().unwrap_or_default(), &offer);
        self.profile(query.map_err(Reply::bad_request)?).await
    }

    async fn profile(&self, query: Query) -> Result<Reply, Reply> {
        let _place = self.places.try_acquire().map_err(|_| {
            let message =
                format!("{MAX_PROFILES} profiles are being taken already; try again later");
            Reply::refusal(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        let now = || Clock::MONOTONIC.now_ns();
        let (start, end) = match query.span {
            Span::Next(length) => {
                let start = self.mark_from(now().saturating_sub(JOINING_NS)).await?;
                let due = start.time + length.as_nanos() as u64;
                sleep(Duration::from_nanos(due.saturating_sub(now()))).await;
                (Start::After(start), self.mark_from(due).await?)
            }
            Span::Last(length) => {
                let end = self.mark_from(now()).await?;
                (Start::At(end.time.saturating_sub(length.as_nanos() as u64)), end)
            }
        };
        let (client, made) = oneshot::channel();
        let _ = self.orders.send(Order { query, start, end, client });
        made.await
            .map_err(|_| Reply::unavailable("profiles can no longer be made; see recorder's log"))
    }

    async fn mark_from(&self, time: u64) -> Result<Mark, Reply> {
        let mark = timeout(TIME_TO_MARK, self.window.mark_from(time)).await;
        mark.map_err(|_| {
            Reply::unavailable("sampling has stopped or is far behind; see recorder's log")
        })
    }
}
