//! Answers a request. None changes anything.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use hyper::{Method, Request, StatusCode};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::{sleep, timeout};

use super::access::{Access, Connection};
use super::query::{Offer, Product, Query, Span};
use super::render::Order;
use super::reply::{Reply, TEXT};
use super::{metrics, targets};
use crate::host::clock::Clock;
use crate::output::window::{MAX_SERVICES, Mark, Start, Window};

/// That are asked for and not yet made. A collector has two at a time of each target.
pub const MAX_PROFILES: usize = 512;
const _: () = assert!(MAX_PROFILES > 2 * (MAX_SERVICES + 1));
/// A request that comes this soon after another has ended starts there, so that profiles join up.
const JOINING_NS: u64 = 100_000_000;
const TIME_TO_MARK: Duration = Duration::from_secs(10);

const INDEX: &str = "\
/debug/pprof/profile   where the time runs, for pprof
/debug/pprof/offcpu    where threads wait, for pprof
/flamegraph            a page to look at
/targets               each service and container, for HTTP service discovery
/metrics               the ledger and recorder's own cost, for Prometheus

The first three take seconds=N or last=TIME, filter=EXPR and service=NAME.
";

pub struct Site {
    window: Window,
    access: Access,
    orders: Sender<Order>,
    places: Semaphore,
    /// By status.
    replies: RefCell<BTreeMap<u16, u64>>,
    /// Of the profiles that were sent just now.
    endings: RefCell<Vec<Ending>>,
}

/// Where a profile ended. The latest mark will not do for the next one of its series, since that
/// may be the end of another target's profile.
struct Ending {
    query: Query,
    mark: Mark,
    sent_at: u64,
}

fn now() -> u64 {
    Clock::MONOTONIC.now_ns()
}

impl Site {
    pub fn new(window: Window, access: Access, orders: Sender<Order>) -> Self {
        Self {
            window,
            access,
            orders,
            places: Semaphore::new(MAX_PROFILES),
            replies: RefCell::default(),
            endings: RefCell::default(),
        }
    }

    /// `starts_waiting` is called if the request is for a profile, and has got a place.
    pub async fn answer<B>(
        &self,
        request: &Request<B>,
        connection: Connection,
        starts_waiting: impl FnOnce(),
    ) -> Reply {
        let reply = self.route(request, connection, starts_waiting).await;
        let reply = reply.unwrap_or_else(|refusal| refusal);
        *self.replies.borrow_mut().entry(reply.status.as_u16()).or_default() += 1;
        reply
    }

    async fn route<B>(
        &self,
        request: &Request<B>,
        connection: Connection,
        starts_waiting: impl FnOnce(),
    ) -> Result<Reply, Reply> {
        self.access.check_request(request)?;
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
            "/targets" => {
                self.access.check_client(connection).await?;
                if request.uri().query().is_some_and(|query| !query.is_empty()) {
                    return Err(Reply::bad_request("/targets takes no parameter; drop the query"));
                }
                let services = self.window.contents().services.announce_all();
                return Ok(targets::reply(request, connection, &services));
            }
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
        self.access.check_client(connection).await?;
        let (header, longest) =
            (&Arc::clone(self.window.contents().header()), self.window.size().length);
        let offer =
            Offer { header, longest, shows_addresses: matches!(self.access, Access::Token(_)) };
        let query = Query::parse(product, request.uri().query().unwrap_or_default(), &offer);
        let query = query.map_err(Reply::bad_request)?;
        let _place = self.places.try_acquire().map_err(|_| {
            let message =
                format!("{MAX_PROFILES} profiles are being taken already; try again later");
            Reply::refusal(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        starts_waiting();
        self.profile(query).await
    }

    async fn profile(&self, query: Query) -> Result<Reply, Reply> {
        let (start, end) = match query.span {
            Span::Next(length) => {
                let start = match self.take_ending(&query) {
                    Some(mark) => mark,
                    None => self.mark_from(now().saturating_sub(JOINING_NS)).await?,
                };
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
        let _ = self.orders.send(Order { query: query.clone(), start, end, client });
        let reply = made.await.map_err(|_| {
            Reply::unavailable("profiles can no longer be made; see recorder's log")
        })?;
        self.recent_endings().push(Ending { query, mark: end, sent_at: now() });
        Ok(reply)
    }

    fn recent_endings(&self) -> RefMut<'_, Vec<Ending>> {
        let (mut endings, now) = (self.endings.borrow_mut(), now());
        endings.retain(|ending| now - ending.sent_at <= JOINING_NS);
        endings
    }

    fn take_ending(&self, query: &Query) -> Option<Mark> {
        let mut endings = self.recent_endings();
        let index = endings.iter().position(|ending| ending.query == *query)?;
        Some(endings.swap_remove(index).mark)
    }

    async fn mark_from(&self, time: u64) -> Result<Mark, Reply> {
        let mark = timeout(TIME_TO_MARK, self.window.mark_from(time)).await;
        mark.map_err(|_| {
            Reply::unavailable("sampling has stopped or is far behind; see recorder's log")
        })
    }
}
